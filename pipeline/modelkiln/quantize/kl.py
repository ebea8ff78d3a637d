"""Measures how far the served next-token distributions are from the source's."""

import hashlib
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from modelkiln.source.outputs import UNSCORED_TOKENS, ReferenceLogprobs, ScoredWindow, kl_divergence
from modelkiln.stages.children import report_progress
from modelkiln_serve.common.errors import GateError
from modelkiln_serve.engines import load_scorer, served_logprobs
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.settings import Format, ServeOptions, Serving
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.split import Split, can_split

# Rounding leaves two attention paths far closer than this, in the median of so many places.
PATHS_AGREE, _COMPARED_PLACES = 0.2, 32


def scoring_spec(format: Format, path: Path, device: str, options: ServeOptions) -> ModelSpec:
    """Sizes a file as the server does. A machine that cannot hold that gets a smaller pool."""
    facts = read_facts(format, path)
    context = options.context and min(options.context, facts.shape.max_context)
    # The budget is the finished artifact's, and this may be a wider file.
    options = options.model_copy(update={"context": context, "memory": None})
    fit = fit_model(format, device, facts.shape, facts.weight_bytes, options)
    serving = Serving(
        context=min(fit.context, fit.estimate.largest_context(1) or fit.context),
        parallel=max(1, min(fit.parallel, fit.estimate.largest_parallel(fit.context))),
        kv_cache="q8" if fit.estimate.narrow else "f16",
        state=facts.shape.caches.state_kind,
        **fit.split_settings,
    )
    task = facts.task_config.task
    return ModelSpec(
        names=[path.name], format=format, path=path, device=device, serving=serving, task=task
    )


def settings_of(spec: ModelSpec) -> dict[str, Any]:
    """Returns the serving settings with which a score was taken."""
    keys = Split._fields if can_split(spec.format, spec.device) else ()
    return spec.serving.model_dump(include={"context", "parallel", "kv_cache", *keys})


def _log_softmax(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    shifted = logits - logits.max(axis=1, keepdims=True)
    total = np.exp(shifted).sum(axis=1, keepdims=True, dtype=np.float64)
    return shifted - np.log(total).astype(np.float32)  # type: ignore[no-any-return]


def _logprobs(
    device: str, scores: ReferenceLogprobs | ScoredWindow, logits: NDArray[np.float32]
) -> NDArray[np.float32]:
    if not np.isfinite(logits).all():
        raise GateError(f"the runtime gives NaN or infinite logits on {device}")
    if logits.shape[1] <= scores.top_ids.max():
        raise GateError(f"the artifact has only {logits.shape[1]} logits, fewer than the source")
    return _log_softmax(logits)


def _at(logprobs: NDArray[np.float32], ids: NDArray[Any]) -> NDArray[np.float32]:
    return np.take_along_axis(logprobs, ids, axis=1)


def with_path_errors(kl: NDArray[np.float64], gaps: NDArray[Any]) -> NDArray[np.float64]:
    """Raises the KL wherever the path of replies departs from the scorer's by more than rounding.

    `gaps` are differences in one token's log-probability. Half their square estimates the KL.
    """
    kl, gaps = kl.copy(), np.nan_to_num(np.abs(gaps), nan=50, posinf=50)
    for places in np.array_split(np.arange(len(gaps)), max(1, len(gaps) // _COMPARED_PLACES)):
        if np.median(gaps[places]) > PATHS_AGREE:
            kl[places] = np.maximum(kl[places], gaps[places] ** 2 / 2)
    return kl


def score_window(spec: ModelSpec, window: ScoredWindow) -> NDArray[np.float32]:
    """Returns the served logprobs of the source's likeliest tokens."""
    tokens, rows = window.tokens, window.rows.tolist()
    logits = load_scorer(spec).logits(tokens, rows, lambda at: report_progress(at, len(tokens)))
    return _at(_logprobs(spec.device, window, logits), window.top_ids)


def mean_kl(
    format: Format, device: str, options: ServeOptions, scores_file: Path, path: Path
) -> float:
    return float(measure_kl(scoring_spec(format, path, device, options), scores_file)["kl"])


def measure_kl(
    spec: ModelSpec, scores_file: Path, short_windows: int | None = None, most_kl: float = math.inf
) -> dict[str, Any]:
    """Returns the figures of `quality`, and under `deep` the KL at the long window's places.

    Nothing is scored beyond the served context. With `short_windows`, at most so many windows
    are scored, and the long one is not. Nor is it for a file whose KL is over `most_kl`.
    """
    scores, context = ReferenceLogprobs.load(scores_file), spec.serving.context
    spans = [slice(s.start, min(s.stop, s.start + context)) for s in scores.spans()[:short_windows]]
    deep = [] if short_windows else scores.deep_tokens[:context].tolist()
    scorer, total = load_scorer(spec), spans[-1].stop + len(deep)
    kl: dict[str, list[float]] = defaultdict(list)
    agrees: list[bool] = []
    extra_loss: list[float] = []
    for kind, span in zip(scores.kinds, spans, strict=False):
        window, rows = (
            scores.tokens[span].tolist(),
            slice(span.start + UNSCORED_TOKENS, span.stop - 1),
        )
        logits = scorer.logits(window, range(UNSCORED_TOKENS, len(window) - 1))
        logprobs, top_ids = _logprobs(spec.device, scores, logits), scores.top_ids[rows]
        kl[str(kind)] += kl_divergence(scores.top_logprobs[rows], _at(logprobs, top_ids)).tolist()
        agrees += (logprobs.argmax(axis=1) == top_ids[:, 0]).tolist()
        given = _at(logprobs, scores.tokens[rows.start + 1 : span.stop, None])[:, 0]
        extra_loss += (scores.next_logprobs[rows] - given).tolist()
        report_progress(span.stop, total)
    each_token = np.concatenate(list(kl.values()))
    scored = repr([scores.tokens[span].tolist() for span in spans])
    figures: dict[str, Any] = settings_of(spec) | {
        "deep": [],
        "kl": round(float(each_token.mean()), 5),
        "kl_p99": round(float(np.percentile(each_token, 99)), 5),
        "text_digest": hashlib.sha256(scored.encode()).hexdigest()[:12],
        "top1": round(float(np.mean(agrees)), 4),
        "perplexity_ratio": round(float(np.exp(min(float(np.mean(extra_loss)), 50))), 4),
        "tokens": len(agrees),
        "by_kind": {kind: round(float(np.mean(values)), 5) for kind, values in kl.items()},
    }
    if deep and figures["kl"] <= most_kl:
        places = scores.deep_rows[scores.deep_rows < len(deep)]
        done = total - len(deep)
        logits = scorer.logits(deep, places.tolist(), lambda at: report_progress(done + at, total))
        logprobs, count = _logprobs(spec.device, scores, logits), len(places)
        deep_kl = kl_divergence(
            scores.deep_top_logprobs[:count], _at(logprobs, scores.deep_top_ids[:count])
        )
        del scorer  # The device may not hold the model twice.
        if served := served_logprobs(spec, deep):
            followed = places[places < len(deep) - 1]
            given = logprobs[np.arange(len(followed)), scores.deep_tokens[followed + 1]]
            gaps = np.array(served)[followed] - given
            deep_kl = with_path_errors(deep_kl, gaps)
            figures["batching_gap"] = round(float(np.median(np.nan_to_num(abs(gaps), nan=50))), 4)
        figures["deep"] = list(zip(places.tolist(), deep_kl.round(5).tolist(), strict=True))
    return figures
