"""`cases` checks that the served model gives the expected answers to the user's own prompts."""

import json
from typing import Any

from modelkiln.cases import jobs
from modelkiln.cases.model import Answer, Case, CaseSet
from modelkiln.common.case_result import CaseResult
from modelkiln.common.findings import Findings
from modelkiln.common.progress import Advance
from modelkiln.common.wording import truncated_list
from modelkiln.gates.context import GateContext
from modelkiln.gates.probes.cases import ask_case
from modelkiln.gates.probes.client import ProbeError, Server
from modelkiln.recipe.keys import GateOptions
from modelkiln.stages.run import Run
from modelkiln_serve.model.settings import Task

KEYS = ("cases", "min_pass_rate", "record_cases")
_RETRAIN = "Train it further, or mend the case."


def applies(ctx: GateContext) -> bool:
    return bool(ctx.cases or ctx.options.cases or ctx.subject.has_yet_to_pass("cases"))


def check(ctx: GateContext, findings: Findings) -> None:
    if not (asked := ctx.cases):
        findings.fail("the artifact does not hold its cases; give them with --set gates.cases=FILE")
        return
    name, task = ctx.subject.request_names[0], ctx.subject.served_spec().task
    findings.device, server = ctx.subject.device, ctx.start_server("repeatable=true")
    answers = ask_all(server, name, task, asked, ctx.advance)
    results, known = judged(asked.cases, answers, ctx.run), asked.source_answers
    answered = [case for case in asked.cases if case.id in known]
    originals = {r.id: r for r in judged(answered, [known[c.id] for c in answered], ctx.run)}
    for result in (result for result in results if result.id in originals):
        original = originals[result.id]
        result.source_reply, result.source_passes = original.reply, not original.fault
    conclude(results, ctx.options, findings, ctx.subject.remedy)


def ask_all(
    server: Server, name: str, task: Task, asked: CaseSet, advance: Advance
) -> list[Answer]:
    """Asks the cases one at a time, since in a batch a reply's rounding depends on the others."""
    answers = []
    for case in asked.cases:
        try:
            answers.append(ask_case(server, name, task, case))
        except ProbeError as error:
            # The server's words could quote the prompt, and this message is recorded.
            raise ProbeError(f"line {case.line}: {str(error).partition(': ')[0]}") from error
        advance(len(answers), len(asked.cases))
    return answers


def judged(cases: list[Case], answers: list[Answer], run: Run) -> list[CaseResult]:
    """Judges each answer in a child process, which can interrupt a slow regular expression."""
    pairs = list(zip(cases, answers, strict=True))
    faults = run.job(jobs.judging.judge, "judging the cases", fresh=True)(pairs) if pairs else []
    return [
        CaseResult(
            id=case.id,
            line=case.line,
            name=case.name,
            prompt=case.question,
            expectation=json.dumps(case.expect.kinds, ensure_ascii=False),
            reply=answer.in_words(case),
            fault=fault,
        )
        for (case, answer), fault in zip(pairs, faults, strict=True)
    ]


def conclude(
    results: list[CaseResult], options: GateOptions, findings: Findings, more_bits: str = ""
) -> None:
    """Counts the passed cases, and fails under `gates.min_pass_rate`.

    The message and the figures are recorded, so they hold none of the user's text unless
    `gates.record_cases` is set.
    """
    failed, total = [result for result in results if result.fault], len(results)
    passed, findings.cases = total - len(failed), results
    findings.figures = {"passed": passed, "total": total, "pass_rate": round(passed / total, 4)}
    findings.figures["cases"] = [_recorded(result, options.record_cases) for result in results]
    findings.summary = f"{passed} of {total} cases pass"
    if None not in (verdicts := [result.source_passes for result in results]):
        findings.figures["source_passed"] = of_source = verdicts.count(True)
        findings.figures["source_pass_rate"] = round(of_source / total, 4)
        findings.summary += f" (the source passes {of_source})"
    if passed / total >= options.min_pass_rate:
        return
    said = [f"{findings.summary}, under gates.min_pass_rate {options.min_pass_rate:g}."]
    for source_passes, words in (
        (False, f"The source fails too ({{}}), so quantizing is not the cause. {_RETRAIN}"),
        (True, f"The source passes ({{}}), so the conversion lost it. {more_bits}"),
        (None, "The source has not answered ({})."),
    ):
        if lines := [str(one.line) for one in failed if one.source_passes is source_passes]:
            said.append(words.format(f"line {truncated_list(lines, 8)}"))
    findings.fail(" ".join(said))


def _recorded(result: CaseResult, with_texts: bool) -> dict[str, Any]:
    texts = result.model_dump(include={"prompt", "expectation", "reply"}) if with_texts else {}
    verdicts = {"passed": not result.fault, "source_passed": result.source_passes}
    return {"id": result.id, "line": result.line} | verdicts | texts
