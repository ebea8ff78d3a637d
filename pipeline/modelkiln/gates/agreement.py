"""Measures, as a job, how closely an encoder on the server's engine agrees with its source."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelkiln.source.outputs import EncoderOutputs
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines import load_encoder
from modelkiln_serve.model.spec import ModelSpec

# Two documents count as tied if their source scores differ by less than this share of the range.
_CLEAR_GAP = 0.05


def _cosines(first: NDArray[Any], second: NDArray[Any]) -> Any:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    return np.nan_to_num((first * second).sum(axis=1) / np.maximum(lengths, 1e-30))


def _embedding_figures(encoder: Any, scores: EncoderOutputs) -> dict[str, float]:
    """Returns the lowest cosine with the source's vectors, and the mean ratio of their lengths."""
    passages = scores.passages.tolist()
    together = encoder.embed(passages)
    if together.shape != scores.values.shape:
        raise GateError(
            f"its vectors have {together.shape[-1]} values, not {scores.values.shape[1]}"
        )
    alone = np.concatenate([encoder.embed([passage]) for passage in passages])
    lengths = np.linalg.norm(together, axis=1) / np.linalg.norm(scores.values, axis=1)
    return {
        "cosine": _cosines(alone, scores.values).min(),
        "cosine_in_batch": _cosines(together, scores.values).min(),
        "length_ratio": np.nan_to_num(lengths).mean(),
    }


def _rank_figures(encoder: Any, scores: EncoderOutputs) -> dict[str, float]:
    """Measures how often the reranker orders two documents as the source does.

    Only pairs that the source separates clearly count.
    """
    source, passages = scores.values, scores.passages.tolist()
    given = np.stack([encoder.score(query, passages) for query in scores.queries.tolist()])
    if given.shape != source.shape:
        raise GateError("it gives no single score for a document: its head is missing")
    gaps, given_gaps = (rows[:, :, None] - rows[:, None, :] for rows in (source, given))
    clear = gaps > _CLEAR_GAP * np.ptp(source, axis=1)[:, None, None]
    return {
        "rank_agreement": (given_gaps[clear] > 0).mean() if clear.any() else 0,
        "top1": (given.argmax(axis=1) == source.argmax(axis=1)).mean(),
        "largest_score_error": np.nan_to_num(np.abs(given - source)).max(),
    }


def _figures(encoder: Any, spec: ModelSpec, scores: EncoderOutputs) -> dict[str, Any]:
    figures = (_rank_figures if spec.task == "rerank" else _embedding_figures)(encoder, scores)
    return {key: round(float(value), 4) for key, value in figures.items()}


def measure(spec: ModelSpec, scores_file: Path) -> dict[str, Any]:
    return _figures(load_encoder(spec), spec, EncoderOutputs.load(scores_file))


def measure_beside(
    load: Callable[[ModelSpec], Any], spec: ModelSpec, scores_file: Path
) -> dict[str, Any]:
    """Measures the bundled encoder and another server's, or records why that refuses the model."""
    scores = EncoderOutputs.load(scores_file)
    found = {"ours": measure(spec, scores_file), "source_range": float(np.ptp(scores.values))}
    try:
        return found | {"theirs": _figures(load(spec), spec, scores)}
    except GateError as error:
        return found | {"theirs": {}, "refusal": str(error)}
