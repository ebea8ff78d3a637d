"""Runs gates in order, and turns their findings into results."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from modelkiln.common.case_result import CaseResult
from modelkiln.common.findings import CannotRunError, Findings, NotApplicableError, UnusableError
from modelkiln.common.wording import truncated_list
from modelkiln.gates.context import GateContext
from modelkiln.gates.reuse import earlier_pass, keep_pass, result_key
from modelkiln.gates.table import GATES, GateName
from modelkiln_serve.common.errors import GateError, InputError
from modelkiln_serve.model.manifest import GateResult, GateStatus


class Verdict(NamedTuple):
    """A gate's result, with how it came about."""

    result: GateResult
    reused: bool = False
    blocked: bool = False
    """Whether an earlier gate's failure kept it from running."""
    unusable: bool = False
    """Whether it found that the model's files cannot be opened."""
    cases: Sequence[CaseResult] = ()


def run_gates(
    ctx: GateContext,
    names: Iterable[GateName],
    deferred: Collection[GateName] = (),
    *,
    reuse: bool = False,
    stop_on_failure: bool = False,
) -> list[Verdict]:
    """Runs the named gates that apply, in order.

    With `reuse`, a cached pass is taken instead. With `stop_on_failure`, no gate starts a server
    once any gate has failed.
    """
    verdicts: dict[GateName, Verdict] = {}

    def verdict_of(name: GateName) -> Verdict:
        if name in ctx.options.skip:
            by_recipe = "skip" not in ctx.given_keys or ctx.subject.recipe.skips(name)
            who = "the recipe" if by_recipe else "--set gates.skip"
            return _without_running(name, "skipped", f"switched off by {who}")
        for other, earlier in verdicts.items():
            needed = other in GATES[name].needs or (earlier.unusable and GATES[name].opens_model)
            needed |= stop_on_failure and GATES[name].serves
            if needed and earlier.result.status == "failed":
                verdict = _without_running(name, "skipped", f"not run, since {other} failed")
                return verdict._replace(blocked=True)
        if name in deferred:
            where = f"run modelkiln smoke on a machine that has the device {ctx.subject.device}"
            return _without_running(name, "deferred", where)
        key = result_key(name, ctx) if reuse else None
        if key and (result := earlier_pass(key, ctx.run)):
            return Verdict(result, reused=True)
        verdict = _run_gate(name, ctx)
        if key and verdict.result.status == "passed":
            keep_pass(key, verdict.result, ctx.run)
        return verdict

    with closing(ctx.server):
        for name in names:
            if GATES[name].applies(ctx):
                verdicts[name] = verdict_of(name)
    return list(verdicts.values())


def reused_gates(verdicts: list[Verdict]) -> list[str]:
    return [f"gate {verdict.result.gate}" for verdict in verdicts if verdict.reused]


def case_results(verdicts: list[Verdict]) -> list[CaseResult]:
    return [result for verdict in verdicts for result in verdict.cases]


def _without_running(name: GateName, status: GateStatus, message: str) -> Verdict:
    return Verdict(GateResult(gate=name, status=status, message=message))


def _run_gate(name: GateName, ctx: GateContext) -> Verdict:
    findings, unusable = Findings(), False
    try:
        with ctx.run.step(f"Gate {name}") as advance:
            GATES[name].check(replace(ctx, advance=advance), findings)
    except NotApplicableError as reason:
        return _without_running(name, "skipped", str(reason))
    except CannotRunError as error:
        if not _must_run(name, ctx):
            return _without_running(name, "skipped", error.reason)
        switch_off = f", or switch the gate off with gates.skip: {name}" * (name != "smoke")
        findings.fail(f"it could not run, since {error.reason}; {error.remedy}{switch_off}")
    except UnusableError:
        unusable = True
    except (GateError, InputError) as error:
        findings.fail(str(error))
    return Verdict(
        as_result(name, findings, ctx.options.strict), unusable=unusable, cases=findings.cases
    )


def _must_run(name: GateName, ctx: GateContext) -> bool:
    """Tells whether a proof, or a limit that this command sets, depends on the gate's result."""
    has_limit = not set(GATES[name].limits).isdisjoint(ctx.given_keys)
    return ctx.subject.is_being_proven or has_limit


def as_result(name: str, findings: Findings, strict: bool) -> GateResult:
    """Turns findings into the result to record. With `strict`, a warning is a failure."""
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


def refuse_unused_keys(asked: Collection[str], running: Collection[GateName], why: str) -> None:
    """Refuses a limit whose gate will not run, so that it cannot look as if it had been met."""
    for name, gate in GATES.items():
        if name not in running and (keys := sorted(set(gate.limits) & set(asked))):
            raise InputError(f"gates.{keys[0]} is for the {name} gate, which {why}")
