"""Compares artifacts by what their gates recorded. The first is the baseline."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from modelkiln.common.wording import shown, truncated_list
from modelkiln.reports.report import ArtifactReport, Comparison, Report
from modelkiln.repository.figures import date_of, measured_on, source_name
from modelkiln.repository.variants import largest_first
from modelkiln_serve.model.digest import short_digest

_SHOWN_REPLIES = 10


class _Row(NamedTuple):
    key: str
    label: str
    """The row's heading. It is empty for a figure that the table of variants shows already."""
    read: Callable[[Any], Any]
    show: Callable[[Any], str] = str


def _figure(gate: str, key: str, label: str = "", show: Callable[[Any], str] = str) -> _Row:
    return _Row(key, label, lambda artifact: artifact.figures(gate)[key], show)


_PERCENT, _SPEED = "{:.0%}".format, "{:,.1f}".format
_ROWS = [
    _Row("source", "Source", lambda a: source_name(a.source)),
    _Row("adapter", "Adapter", lambda a: a.source.adapter),
    _Row("source_fingerprint", "Source's files", lambda a: a.source.fingerprint, short_digest),
    _Row("created", "Exported", lambda a: a.created, date_of),
    _Row("digest", "Digest", lambda a: a.digest, short_digest),
    _Row("format", "Format", lambda a: a.format and f"{a.format} {a.quant}"),
    _Row("verified", "", lambda a: a.verified),
    _Row("bytes", "", lambda a: a.bytes or None),
    *(_figure("quality", key) for key in ("kl", "kl_p99", "cosine", "rank_agreement")),
    *(_figure("tasks", key) for key in ("recovery", "recovery_interval")),
    _figure("behaviour", "loop_rate", "Replies that loop", _PERCENT),
    _figure("behaviour", "unended_rate", "Replies that run on", _PERCENT),
    _figure("smoke", "tokens_per_second"),
    _figure("smoke", "prefill_tokens_per_second", "Tokens/s in prefill", _SPEED),
    _figure("smoke", "batch_tokens_per_second", "Tokens/s in a batch", _SPEED),
    _Row("measured_on", "", lambda a: measured_on(a.figures("smoke"))),
    _Row("memory_bytes", "", lambda a: a.figures("fit")["total_bytes"]),
]
# These tell two versions of a variant apart, and only widen a table of different variants.
_OF_VERSIONS = ("created", "digest")


def with_comparison(report: Report, columns: list[str]) -> Report:
    """Adds the artifacts' figures and the table of variants. `columns` names the artifacts."""
    artifacts = report.artifacts
    rows = [*_ROWS, *_case_rows(artifacts[0])]
    figures = {row.key: [_cell(row, artifact)[0] for artifact in artifacts] for row in rows}
    report.comparison = Comparison(columns=columns, figures=figures, differing=[])
    report.variants = largest_first(map(ArtifactReport.row, artifacts, columns))
    return report


def compared(artifacts: list[ArtifactReport], columns: list[str]) -> Report:
    """Makes the report of `compare`: both tables, and the replies that differ."""
    report = with_comparison(Report(artifacts=artifacts, brief=True), columns)
    report.variants = list(map(ArtifactReport.row, artifacts, columns))
    has_versions = len({artifact.served_name for artifact in artifacts}) < len(artifacts)
    rows = []
    for row in [*_ROWS, *_case_rows(artifacts[0])]:
        if not row.label or (row.key in _OF_VERSIONS and not has_versions):
            continue
        texts = [_cell(row, artifact)[1] for artifact in artifacts]
        if len(set(texts)) > 1:
            rows.append([row.label, *texts])
        elif texts[0] != "-":
            report.lines.append(f"{row.label}{', in each' * (len(texts) > 1)}: {texts[0]}")
    report.table = [["", *columns], *rows] if rows else []
    if report.comparison and (differing := _differing(artifacts)):
        report.comparison.differing = differing
        report.lines.append(f"Replies that differ: {len(differing)}")
        for item in differing[: max(1, _SHOWN_REPLIES // len(artifacts))]:
            pairs = zip(columns, item["replies"], strict=True)
            said = (f"  {who}: {shown(reply)}" for who, reply in pairs if reply is not None)
            report.lines += ["", shown(item["prompt"]), *said]
    return report


def _cell(row: _Row, artifact: ArtifactReport) -> tuple[Any, str]:
    """Returns a figure and its text, or None and a dash if the artifact's gates lack it."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        if (value := row.read(artifact)) is not None:
            return value, row.show(value)
    return None, "-"


def _verdicts(artifact: ArtifactReport) -> dict[str, dict[str, Any]]:
    if artifact.cases:
        return {c.id: {"line": c.line, "passed": not c.fault} for c in artifact.cases}
    return {case["id"]: case for case in artifact.figures("cases")["cases"]}


def _case_rows(baseline: ArtifactReport) -> list[_Row]:
    def changed(artifact: ArtifactReport, passes: bool) -> list[int] | None:
        """Lists the lines of the cases that both were asked, and that now go the other way."""
        before, now = _verdicts(baseline), _verdicts(artifact)
        both = (now[key] for key in now if key in before and before[key]["passed"] != passes)
        lines = [case["line"] for case in both if case["passed"] == passes]
        return None if artifact is baseline else lines

    def listed(lines: list[int]) -> str:
        return f"{len(lines)} (line {truncated_list(list(map(str, lines)), 6)})" if lines else "0"

    def tally(artifact: ArtifactReport) -> list[int]:
        verdicts = _verdicts(artifact).values()
        return [sum(case["passed"] for case in verdicts), len(verdicts)]

    return [
        _Row("cases_passed", "", tally),
        _Row("cases_won", "Cases won", lambda artifact: changed(artifact, True), listed),
        _Row("cases_lost", "Cases lost", lambda artifact: changed(artifact, False), listed),
    ]


def _replies(artifact: ArtifactReport) -> dict[str, str]:
    """Maps each prompt to its reply: the user's cases first, and of those the failures."""
    replies = {c.prompt: c.reply for c in sorted(artifact.cases, key=lambda c: not c.fault)}
    with suppress(LookupError, TypeError):
        replies |= {c["prompt"]: c["reply"] for c in artifact.figures("cases")["cases"]}
    with suppress(LookupError, TypeError):
        replies |= {s["prompt"]: s["reply"] for s in artifact.figures("smoke")["samples"]}
    with suppress(LookupError, TypeError, ValueError):
        replies |= artifact.figures("behaviour")["answers"]
    return {str(prompt): str(reply) for prompt, reply in replies.items()}


def _differing(artifacts: Sequence[ArtifactReport]) -> list[dict[str, Any]]:
    """Lists the prompts that got different replies. One that was not asked has None as its own."""
    each = list(map(_replies, artifacts))
    prompts = dict.fromkeys(prompt for replies in reversed(each) for prompt in replies)
    replies = {prompt: [one.get(prompt) for one in each] for prompt in prompts}
    return [{"prompt": p, "replies": r} for p, r in replies.items() if len(set(r) - {None}) > 1]
