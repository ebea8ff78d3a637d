"""A job: embeds or ranks some passages with the source, in float32."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from modelkiln.source.describe_tokenizer import load_tokenizer
from modelkiln.source.model import SourceModel
from modelkiln.source.outputs import EncoderOutputs
from modelkiln.source.sentence_files import is_sentence_model
from modelkiln.source.sentence_model import load_sentence_model
from modelkiln.source.spec import SourceSpec
from modelkiln_serve.common.errors import InputError

_MOST_PASSAGES, _FEWEST_PASSAGES = 32, 4
_QUERIES, _QUERY_WORDS = 4, 6
_LONGEST_PASSAGE = 192


def _passages(texts: list[tuple[str, str]], tokenizer: Any, longest: int) -> list[str]:
    """Picks passages from the texts. Their lengths differ, so that a batch of them is padded."""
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
    """Embeds or ranks with the source, through sentence-transformers if that saved it."""

    def __init__(self, spec: SourceSpec) -> None:
        self.tokenizer = load_tokenizer(spec.folder, spec.trust_remote_code)
        self._is_sentence_model = is_sentence_model(spec.folder)
        if self._is_sentence_model:
            module = load_sentence_model(spec)
            self._model = SourceModel(module, module[0].auto_model.config, spec.compute.device)
        else:
            self._model = SourceModel.open(spec)

    def embed(self, texts: list[str]) -> Any:
        return torch.stack(self._run([partial(self._vector, text) for text in texts]))

    def score(self, query: str, documents: list[str]) -> Any:
        """Returns each document's raw logit for the query."""
        return torch.cat(self._run([partial(self._logit, query, d) for d in documents]))

    def _run(self, calls: list[Callable[[], Any]]) -> list[Any]:
        # sentence-transformers enters inference mode in each call. The calls are interleaved, so
        # they do not leave it in nested order; enter it once around them all.
        with torch.inference_mode(self._is_sentence_model), torch.no_grad():
            return self._model.run(calls)

    def _output(self, *texts: str) -> Any:
        inputs = self.tokenizer(*texts, truncation=True, return_tensors="pt")
        return self._model.module(**inputs.to(self._model.device))[0][0].cpu()

    def _vector(self, text: str) -> Any:
        if self._is_sentence_model:
            return self._model.module.encode(text, convert_to_tensor=True).cpu()
        return torch.nn.functional.normalize(self._output(text).mean(0), dim=0)

    def _logit(self, query: str, document: str) -> Any:
        if self._is_sentence_model:
            options = {"activation_fn": torch.nn.Identity(), "convert_to_tensor": True}
            return self._model.module.predict([(query, document)], **options).cpu()
        return self._output(query, document)


@torch.no_grad()  # type: ignore[untyped-decorator]
def score(spec: SourceSpec, texts: list[tuple[str, str]], output: Path) -> None:
    encoder, info = SourceEncoder(spec), spec.info
    # Keep passages within the tuned length. Beyond it, sentence-transformers truncates an input,
    # whereas the server refuses it.
    longest = min(info.task_config.max_input or info.shape.max_context, info.shape.max_context)
    passages = _passages(
        texts,
        encoder.tokenizer,
        min(_LONGEST_PASSAGE, info.shape.max_context // 2, longest * 3 // 4),
    )
    queries = []

    if info.task_config.task == "rerank":
        asked = passages[:: len(passages) // _QUERIES][:_QUERIES]
        queries = [" ".join(passage.split()[-_QUERY_WORDS:]) for passage in asked]
        values = torch.stack([encoder.score(query, passages) for query in queries]).numpy()
    else:
        values = encoder.embed(passages).numpy()
    EncoderOutputs(np.array(passages), np.array(queries, dtype=np.str_), values).save(output)
