"""A job: what an embedding model or a reranker gives for some passages, in float32."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.source.describe_tokenizer import load_tokenizer
from modelkiln.source.outputs import EncoderOutputs
from modelkiln.source.precision import compute_in_float32
from modelkiln.source.reference import ModelInfo
from modelkiln.source.sentence_files import is_sentence_model
from modelkiln.source.sentence_model import load_sentence_model
from modelkiln.source.weights import load_model
from modelkiln_serve.common.errors import InputError

_MOST_PASSAGES, _FEWEST_PASSAGES = 32, 4
_QUERIES, _QUERY_WORDS = 4, 6
_LONGEST_PASSAGE = 192


def _passages(texts: list[tuple[str, str]], tokenizer: Any, longest: int) -> list[str]:
    """Sentences of unlike length, so that a batch of them needs padding."""
    pieces = (
        p.strip() for kind, t in texts if kind != "chat" for p in re.split(r"(?<=\.) |\n\n", t)
    )
    passages = list(dict.fromkeys(piece for piece in pieces if len(piece) > 10))
    passages = passages[:: -(-len(passages) // _MOST_PASSAGES) or 1]
    passages = [passage for passage in passages if len(tokenizer.encode(passage)) <= longest]
    if len(passages) < _FEWEST_PASSAGES:
        raise InputError(f"gates.text needs at least {_FEWEST_PASSAGES} sentences or paragraphs")
    return passages


class SourceEncoder:
    """sentence-transformers is the reference wherever it saved the model."""

    def __init__(self, folder: Path, info: ModelInfo, trust_remote_code: bool) -> None:
        self._tokenizer, self._sentences = load_tokenizer(folder, trust_remote_code), None
        if is_sentence_model(folder):
            self._sentences = load_sentence_model(folder, info, trust_remote_code)
        else:
            self._model = load_model(folder, trust_remote_code)
            compute_in_float32(self._model)

    def _run(self, *texts: str) -> Any:
        with torch.no_grad():
            return self._model(**self._tokenizer(*texts, truncation=True, return_tensors="pt"))[0][
                0
            ].float()

    def embed(self, texts: list[str]) -> Any:
        if self._sentences:
            return self._sentences.encode(texts, batch_size=1, convert_to_tensor=True).float()
        return torch.nn.functional.normalize(
            torch.stack([self._run(text).mean(0) for text in texts])
        )

    def score(self, query: str, documents: list[str]) -> Any:
        """Raw logits."""
        if self._sentences:
            options = {"activation_fn": torch.nn.Identity(), "convert_to_tensor": True}
            return self._sentences.predict(
                [(query, d) for d in documents], batch_size=1, **options
            ).float()
        return torch.cat([self._run(query, document) for document in documents])


def score(
    folder: Path,
    texts: list[tuple[str, str]],
    info: ModelInfo,
    trust_remote_code: bool,
    output: Path,
) -> None:
    tokenizer, encoder = (
        load_tokenizer(folder, trust_remote_code),
        SourceEncoder(folder, info, trust_remote_code),
    )
    # sentence-transformers cuts what is longer than it was tuned for, where the server refuses.
    longest = min(info.task_config.max_input or info.shape.max_context, info.shape.max_context)
    passages = _passages(
        texts, tokenizer, min(_LONGEST_PASSAGE, info.shape.max_context // 2, longest * 3 // 4)
    )
    queries = []

    if info.task_config.task == "rerank":
        asked = passages[:: len(passages) // _QUERIES][:_QUERIES]
        queries = [" ".join(passage.split()[-_QUERY_WORDS:]) for passage in asked]
        values = torch.stack([encoder.score(query, passages) for query in queries]).numpy()
    else:
        values = encoder.embed(passages).numpy()
    EncoderOutputs(np.array(passages), np.array(queries, dtype=np.str_), values).save(output)
