"""Artifacts side by side, from what their gates recorded. The first is the baseline."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from modelkiln.common.wording import shown, truncated_list
from modelkiln.reports.report import ArtifactReport, Comparison, Report
from modelkiln.repository.figures import date_of, measured_on, source_name
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.digest import short_digest

_SHOWN_REPLIES = 5


class _Row(NamedTuple):
    key: str
    label: str
    read: Callable[[Any], Any]
    show: Callable[[Any], str] = str


def _figure(gate: str, key: str, label: str, show: Callable[[Any], str]) -> _Row:
    return _Row(key, label, lambda artifact: artifact.figures(gate)[key], show)


_PERCENT, _SPEED = "{:.0%}".format, "{:,.1f}".format
_ROWS = [
    _Row("source", "Source", lambda a: source_name(a.source)),
    _Row("adapter", "Adapter", lambda a: a.source.adapter),
    _Row("source_fingerprint", "Source's files", lambda a: a.source.fingerprint, short_digest),
    _Row("created", "Exported", lambda a: a.created, date_of),
    _Row("digest", "Digest", lambda a: a.digest, short_digest),
    _Row("format", "Format", lambda a: f"{a.format} {a.quant}"),
    _Row("verified", "Proven", lambda a: a.verified, lambda proven: "yes" if proven else "no"),
    _Row("bytes", "Size", lambda a: a.bytes or None, format_size),
    _figure("quality", "kl", "KL from its source", "{:.4f}".format),
    _figure("quality", "cosine", "Least cosine with its source", "{:.4f}".format),
    _figure("quality", "rank_agreement", "Pairs in its source's order", _PERCENT),
    _figure("behaviour", "loop_rate", "Replies that loop", _PERCENT),
    _figure("behaviour", "unended_rate", "Replies that run on", _PERCENT),
    _figure("smoke", "tokens_per_second", "Tokens a second", _SPEED),
    _figure("smoke", "prefill_tokens_per_second", "The same in prefill", _SPEED),
    _figure("smoke", "batch_tokens_per_second", "The same in a batch", _SPEED),
    _Row("measured_on", "Speed measured on", lambda a: measured_on(a.figures("smoke"))),
    _Row("memory_bytes", "Memory to serve", lambda a: a.figures("fit")["total_bytes"], format_size),
]


def with_comparison(report: Report, columns: list[str], *, replies: bool = False) -> Report:
    """With `replies`, its lines also show some that differ."""
    artifacts, figures, table = report.artifacts, {}, [["", *columns]]
    for row in [*_ROWS, *_case_rows(artifacts[0])]:
        cells = [_cell(row, artifact) for artifact in artifacts]
        figures[row.key] = [value for value, _ in cells]
        if any(value is not None for value, _ in cells):
            table.append([row.label, *(text for _, text in cells)])
    differing = _differing(artifacts) if replies else []
    report.comparison = Comparison(columns=columns, figures=figures, differing=differing)
    report.table = table
    if differing:
        report.lines += [f"Replies that differ: {len(differing)}"]
    for item in differing[:_SHOWN_REPLIES]:
        said = zip(columns, item["replies"], strict=True)
        report.lines += ["", shown(item["prompt"]), *(f"  {who}: {shown(r)}" for who, r in said)]
    return report


def _cell(row: _Row, artifact: ArtifactReport) -> tuple[Any, str]:
    """A gate that did not run, or that another release ran, may lack any figure."""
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
        """The lines of the cases that both were asked, and that now go the other way."""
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
        _Row("cases_passed", "Cases that pass", tally, lambda pair: f"{pair[0]} of {pair[1]}"),
        _Row("cases_won", "Cases won", lambda artifact: changed(artifact, True), listed),
        _Row("cases_lost", "Cases lost", lambda artifact: changed(artifact, False), listed),
    ]


def _replies(artifact: ArtifactReport) -> dict[str, str]:
    """By prompt: the user's cases first, and of those the failures."""
    replies = {c.prompt: c.reply for c in sorted(artifact.cases, key=lambda c: not c.fault)}
    with suppress(LookupError, TypeError):
        replies |= {c["prompt"]: c["reply"] for c in artifact.figures("cases")["cases"]}
    with suppress(LookupError, TypeError):
        replies |= {s["prompt"]: s["reply"] for s in artifact.figures("smoke")["samples"]}
    with suppress(LookupError, TypeError, ValueError):
        replies |= artifact.figures("behaviour")["answers"]
    return {str(prompt): str(reply) for prompt, reply in replies.items()}


def _differing(artifacts: Sequence[ArtifactReport]) -> list[dict[str, Any]]:
    each = list(map(_replies, artifacts))
    shared = (prompt for prompt in each[-1] if all(prompt in replies for replies in each))
    items = ({"prompt": prompt, "replies": [one[prompt] for one in each]} for prompt in shared)
    return [item for item in items if len(set(item["replies"])) > 1]
