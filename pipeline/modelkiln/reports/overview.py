"""Builds the table that ends an export of many recipes."""

from modelkiln.reports.report import ArtifactReport, Report
from modelkiln_serve.common.sizes import format_size

HEADINGS = ["Recipe", "Artifact", "Size", "Result"]
_LONGEST_REASON = 80


def overview_rows(report: Report) -> list[list[str]]:
    rows, artifacts = [], iter(report.artifacts)
    for recipe in report.recipes:
        own = [next(artifacts) for _ in recipe.artifacts]
        for made in own:
            size = format_size(made.bytes) if made.path else ""
            rows.append([recipe.source, made.served_name, size, _result(made)])
        # The recipe itself was refused, or publishing failed.
        if recipe.error and all(made.path or made.dropped for made in own):
            rows.append([recipe.source, "", "", _failed(recipe.error)])
    return rows


def _result(artifact: ArtifactReport) -> str:
    if failed := [gate.gate for gate in artifact.gates if gate.status == "failed"]:
        return f"{'left out: ' * artifact.dropped}failed the {failed[0]} gate"
    if artifact.error:
        return _failed(artifact.error)
    return "published" if artifact.published else "proven" if artifact.verified else "deferred"


def _failed(error: str) -> str:
    line = error.partition("\n")[0]
    return f"failed: {line[:_LONGEST_REASON]}{'...' * (len(line) > _LONGEST_REASON)}"
