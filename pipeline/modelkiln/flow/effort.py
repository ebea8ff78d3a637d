"""`effort: auto`: measures the stock quantizer's file, and calibrates only if that is far off."""

from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from modelkiln.common.disks import free_bytes
from modelkiln.common.progress import duration
from modelkiln.flow.plan import Plan
from modelkiln.flow.weights import Weights, make_weights
from modelkiln.formats import BACKENDS
from modelkiln.gates.reuse import runtime_identity
from modelkiln.quantize.cost import Cost, cost_of
from modelkiln.quantize.inputs import BUILT_IN_TEXT, BUILT_IN_TOKENS
from modelkiln.quantize.kl import measure_kl
from modelkiln.recipe.accuracy import FULL_BITS
from modelkiln.recipe.gguf import computes_imatrix
from modelkiln.recipe.keys import AUTO, CalibrationOptions
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.stages.cache import cache_dir, pruning
from modelkiln.stages.run import Run
from modelkiln_serve.common.errors import KilnError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.manifest import Quantization

CLOSE_KL = 0.03
_METHODS: dict[str, tuple[str, dict[str, Any]]] = {
    "solver": ("modelkiln's solver", {"effort": "best"}),
    "imatrix": ("the stock quantizer with an importance matrix", {"imatrix": True}),
}


_MORE_BITS = "Use more bits, such as --quant int8 or Q8_0."
_REMEDIES = {
    "fast": "Export with --effort auto (the default) or best, or use more bits.",
    "auto": "Export with --effort best, or use more bits.",
    "best": _MORE_BITS,
    "nncf": "Remove awq and scale_estimation so that --effort auto applies, or use more bits.",
}


class Work(NamedTuple):
    """What will be done if the stock file is far from the source."""

    method: str
    cost: Cost = Cost(0)
    tokens: int = 0
    reason: str = ""
    """Why nothing will."""


class Chosen(NamedTuple):
    weights: Weights
    quantization: Quantization
    measured: dict[str, Any] | None = None
    """The figures of `quality` on the CPU, if the choice needed them."""


def _token_counts(target: Target) -> tuple[int, ...]:
    options = target.calibration
    return (options.tokens,) if "tokens" in options.model_fields_set else BUILT_IN_TOKENS


def _calibration(target: Target, tokens: int) -> CalibrationOptions:
    options = target.calibration
    return CalibrationOptions(text=options.text or BUILT_IN_TEXT, tokens=tokens, seed=options.seed)


def first_target(target: Target) -> Target:
    """What is made before anything is measured: at `auto`, the stock quantizer's file."""
    if target.effort != "auto":
        return target
    needs_text = target.format == "gguf" and computes_imatrix(target)
    calibration = (
        _calibration(target, _token_counts(target)[0]) if needs_text else CalibrationOptions()
    )
    return target.model_copy(update={"effort": "fast", "calibration": calibration})


def plan_work(plan: Plan, target: Target) -> Work:
    backend = BACKENDS[target.format]
    if target.effort == "best" and plan.info.is_decoder:
        return Work("solver", cost_of("solver", plan.info, target.calibration.tokens))
    if target.effort == "fast":
        return Work("stock", reason="the effort is `fast`")
    if not plan.info.is_decoder:
        return Work("stock", reason="only decoders are calibrated")
    if backend.quants[target.quant] >= FULL_BITS:
        return Work("stock", reason=f"{target.quant} needs no calibration")
    for (method, most_seconds), tokens in product(backend.brief_methods, _token_counts(target)):
        cost = cost_of(method, plan.info, tokens)
        # The calibrated file lies beside the stock one.
        cost = cost._replace(disk_bytes=cost.disk_bytes + plan.artifact_bytes(target))
        if cost.seconds > most_seconds:
            reason = f"calibrating would take about {duration(cost.seconds)} on this machine"
        elif plan.least_memory(target) + cost.memory_bytes > host_memory():
            reason = f"calibrating needs {format_size(cost.memory_bytes)} more memory"
        elif not _disk_has_room(cost.disk_bytes + plan.cache_bytes([target]) + plan.output_bytes):
            reason = f"calibrating needs {format_size(cost.disk_bytes)} more disk"
        else:
            return Work(method, cost, tokens)
    return Work("stock", reason=f"{reason}; --effort best does it anyway")


def _disk_has_room(size: int) -> bool:
    """Old results in the cache give way."""
    lacking = size - free_bytes(cache_dir())
    return lacking < 0 or lacking < sum(entry.size for entry in pruning.results())


def as_asked(plan: Plan, target: Target, work: Work, weights: Weights) -> Chosen:
    """For a target whose method no measurement decides."""
    if work.method == "solver":
        method, note = "solver", "modelkiln's solver, since the effort is `best`."
        if target.quant == AUTO:
            note = f"{note} {BACKENDS[target.format].speed_note(weights.model_path)}".strip()
    elif target.awq or target.scale_estimation:
        method, note = "nncf", "NNCF's calibrated methods, as the recipe asks."
    elif target.imatrix or (target.format == "gguf" and computes_imatrix(target)):
        method, note = "imatrix", f"{_METHODS['imatrix'][0]}."
    else:
        method, note = "stock", f"the stock quantizer, since {work.reason}."
    remedy = _REMEDIES["nncf" if method == "nncf" else target.effort]
    remedy = remedy if plan.info.is_decoder else _MORE_BITS
    return Chosen(weights, Quantization(method=method, note=note, remedy=remedy))


def _measure(weights: Weights, target: Target, scores: Path, run: Run) -> dict[str, Any]:
    """On the CPU, since the target's device may be on another machine."""
    backend, timeout = BACKENDS[target.format], target.gates.timeout * 4
    what, label = "the runtime, scoring the text,", f"Measuring {target.quant} against the source"
    measure = run.job(measure_kl, what, label, fresh=True, timeout=timeout)
    arguments = backend.runtime_jobs.window_logits, weights.model_path, "CPU", scores
    inputs = weights.digests, scores, runtime_identity(target.format, "CPU")
    return dict(run.cached_json(inputs, lambda: measure(*arguments)))


def improve(
    plan: Plan,
    source: Checkpoint,
    target: Target,
    work: Work,
    stock: Weights,
    scores: Path,
    run: Run,
) -> Chosen:
    """The better of the stock file and a calibrated one. No failure here stops the export."""
    first = as_asked(plan, first_target(target), Work("stock"), stock).quantization.method
    maker = _METHODS[first][0] if first in _METHODS else "the stock quantizer"
    record_of = partial(Quantization, remedy=_REMEDIES["auto"])
    try:
        before = _measure(stock, target, scores, run)
    except KilnError:  # The gates will name the fault.
        return Chosen(stock, record_of(method=first, note=f"{maker}, whose file did not run."))

    def keep_stock(why: str) -> Chosen:
        note = f"{maker}, since {why}."
        return Chosen(stock, record_of(method=first, note=note, stock_kl=before["kl"]), before)

    if (
        before["kl"] <= min(CLOSE_KL, target.gates.max_kl or CLOSE_KL)
        and not target.calibration.text
    ):
        return keep_stock(f"its file is already close to the source (KL {before['kl']:.3f})")
    (name, keys), calibration = _METHODS[work.method], _calibration(target, work.tokens)
    calibrated = first_target(target).model_copy(update=keys | {"calibration": calibration})
    try:
        better = make_weights(plan, source, calibrated, run)
        after = _measure(better, target, scores, run)
    except KilnError as error:
        run.progress.note(f"Calibrating failed, so the stock file stands: {error}")
        return keep_stock("calibrating failed on this model or machine")
    if after["kl"] >= before["kl"]:
        return keep_stock(f"calibrating brought no gain (KL {after['kl']:.3f})")
    text = "the recipe's" if target.calibration.text else "built-in"
    note = (
        f"{name}, calibrated briefly on up to {work.tokens} tokens of {text} text, since the "
        f"stock file was far from the source (KL {before['kl']:.3f}, now {after['kl']:.3f})."
    )
    # Nobody asked for the solver, so what it left undone is no warning.
    note = " ".join([note, *(f"{n[0].upper()}{n[1:]}." for n in better.record.notices)])
    record = better.record.model_copy(update={"notices": []})
    reused = better.reused if "weights" in stock.reused else stock.reused
    quantization = record_of(
        method=work.method, note=note, stock_kl=before["kl"], calibration_tokens=work.tokens
    )
    return Chosen(replace(better, record=record, reused=reused), quantization, after)
