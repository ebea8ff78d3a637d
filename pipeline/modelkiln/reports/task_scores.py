"""Puts what `eval` found into a table of scores, and lists the answers that flipped."""

from collections.abc import Iterator
from typing import Any

from modelkiln.common.wording import shown
from modelkiln.reports.report import Report, short_names
from modelkiln.repository.figures import recovery_with_interval

_HEADINGS = ["Task", "Items", "Score", "Source", "Recovery (95% interval)", "Lost", "Gained"]
_SHOWN_FLIPS = 4


def with_task_scores(report: Report) -> Report:
    names = short_names(report.artifacts)
    figures = [artifact.figures("tasks") for artifact in report.artifacts]
    rows = [[name, *row] for name, own in zip(names, figures, strict=True) for row in _rows(own)]
    report.table = [["Model", *_HEADINGS], *rows] if rows else []
    for name, own in zip(names, figures, strict=True):
        report.lines += _flips(name, own.get("flipped", []))
    return report


def _rows(figures: dict[str, Any]) -> Iterator[list[str]]:
    by_task = figures.get("by_task", {})
    for task, each in [*by_task.items(), *[("all", figures)] * (len(by_task) > 1)]:
        scores = (f"{each[key]:.1%}" for key in ("score", "source_score"))
        recovery = recovery_with_interval(each["recovery"], each["recovery_interval"])
        yield [task, str(each["items"]), *scores, recovery, str(each["lost"]), str(each["gained"])]
    for task, metrics in figures.get("metrics", {}).items():
        for metric, each in metrics.items():
            scores = (f"{each[key]:.4g}" for key in ("score", "source_score"))
            yield [f"{task}: {metric.removesuffix(',none')}", "", *scores, "", "", ""]


def _flips(name: str, flipped: list[dict[str, Any]]) -> Iterator[str]:
    for flip in sorted(flipped, key=lambda flip: not flip["lost"])[:_SHOWN_FLIPS]:
        change = "lost" if flip["lost"] else "gained"
        yield f"{name} {change}, in {flip['task']}: {shown(flip['prompt'])}"
        yield f"  It says {shown(flip['reply'])}; the source says {shown(flip['source_reply'])}."
    if len(flipped) > _SHOWN_FLIPS:
        yield f"{name} has {len(flipped) - _SHOWN_FLIPS} more flipped answers; --json has them all."
