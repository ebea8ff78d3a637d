"""Runs gates in order, and turns their findings into results."""

from collections.abc import Callable, Collection, Iterable
from functools import partial

from modelkiln.common.findings import Findings, NotApplicableError, UnusableError
from modelkiln.common.wording import truncated_list
from modelkiln.gates import config, fit, layout, quality, smoke, source, tensors, tokenizer
from modelkiln.gates.context import GateContext
from modelkiln.gates.reuse import earlier_or_new
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.manifest import GateResult, GateStatus

GATES: dict[str, Callable[[GateContext, Findings], None]] = {
    "source": source.check,
    "layout": layout.check,
    "tensors": tensors.check,
    "tokenizer": tokenizer.check,
    "config": config.check,
    "fit": fit.check,
    "quality": quality.check,
    "smoke": smoke.check,
}
DEVICE_GATES = ("fit", "quality", "smoke")
NOT_RUN = "not run"

# Running a model is pointless, and can exhaust the machine, once one of these has failed.
_NEEDED_FIRST = {"quality": ("tensors",), "smoke": ("layout", "tensors", "fit")}
# These take one core each. `quality` beside `smoke` is slower than one after the other.
_AT_ONCE = ["tensors", "tokenizer"]


def run_gates(
    ctx: GateContext, names: Iterable[str], deferred: Collection[str] = ()
) -> list[GateResult]:
    results: list[GateResult] = []
    unusable: list[str] = []

    def result_of(name: str) -> GateResult:
        needed = (*_NEEDED_FIRST.get(name, ()), *(unusable if name != "config" else ()))
        blocker = next((r.gate for r in results if r.status == "failed" and r.gate in needed), None)
        if name in ctx.options.skip:
            return _bare(name, "skipped", "switched off by the recipe")
        if blocker:
            return _bare(name, "skipped", f"{NOT_RUN}, since {blocker} failed")
        if name in deferred:
            where = f"run `modelkiln smoke` on a machine that has the device {ctx.device}"
            return _bare(name, "deferred", where)
        return earlier_or_new(name, ctx, lambda: _run_gate(name, ctx, unusable))

    waiting = list(names)
    while waiting:
        if ctx.overlap and waiting[:2] == _AT_ONCE:
            first, second = (partial(result_of, waiting.pop(0)) for _ in _AT_ONCE)
            results += ctx.run.run_in_parallel(first, second)
        else:
            results.append(result_of(waiting.pop(0)))
    return results


def _bare(name: str, status: GateStatus, message: str) -> GateResult:
    return GateResult(gate=name, status=status, message=message)


def _run_gate(name: str, ctx: GateContext, unusable: list[str]) -> GateResult:
    findings = Findings()
    try:
        with ctx.run.progress.stage(f"Gate {name}"):
            GATES[name](ctx, findings)
    except NotApplicableError as reason:
        return _bare(name, "skipped", str(reason))
    except UnusableError:
        unusable.append(name)
    except (GateError, InputError) as error:
        findings.fail(str(error))
    return as_result(name, findings, ctx.options.strict)


def as_result(name: str, findings: Findings, strict: bool) -> GateResult:
    problems = findings.problems
    if strict and not problems:
        problems = [f"{warning} (a failure under gates.strict)" for warning in findings.warnings]
    return GateResult(
        gate=name,
        status="failed" if problems else "passed",
        message=truncated_list(problems, 8, "; ") if problems else findings.summary,
        warnings=findings.warnings,
        device=findings.device,
        figures=findings.figures,
    )
