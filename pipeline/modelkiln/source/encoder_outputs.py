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
from modelkiln.source.weights import load_model
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.task import TaskConfig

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


def pooled(states: Any, task_config: TaskConfig) -> Any:
    vector = {"cls": states[0], "last": states[-1]}.get(task_config.pooling or "", states.mean(0))
    return torch.nn.functional.normalize(vector, dim=0) if task_config.normalize else vector


def score(
    folder: Path,
    texts: list[tuple[str, str]],
    info: ModelInfo,
    trust_remote_code: bool,
    output: Path,
) -> None:
    tokenizer, model = (
        load_tokenizer(folder, trust_remote_code),
        load_model(folder, trust_remote_code),
    )
    compute_in_float32(model)
    passages = _passages(texts, tokenizer, min(_LONGEST_PASSAGE, info.shape.max_context // 2))
    queries = []

    def run(*pair: str) -> Any:
        return model(**tokenizer(*pair, return_tensors="pt"))[0][0].float()

    with torch.no_grad():
        if info.task_config.task == "rerank":
            asked = passages[:: len(passages) // _QUERIES][:_QUERIES]
            queries = [" ".join(passage.split()[-_QUERY_WORDS:]) for passage in asked]
            rows = [torch.cat([run(query, passage) for passage in passages]) for query in queries]
        else:
            rows = [pooled(run(passage), info.task_config) for passage in passages]
    values = torch.stack(rows).numpy()
    EncoderOutputs(np.array(passages), np.array(queries, dtype=np.str_), values).save(output)
