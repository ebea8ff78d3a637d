"""Renders a report as one HTML page, which needs no network and runs no script."""

from typing import Any

from modelkiln.common.markdown import printable
from modelkiln.reports.plots import plots, render_plot, templates
from modelkiln.reports.report import ArtifactReport, Report, rows_of
from modelkiln.reports.summary import facts
from modelkiln.repository.figures import measurements
from modelkiln.repository.variants import FAULTS, Variant, largest_first, variant_table


def render_page(command: str, report: Report) -> str:
    variants = report.variants or _measured_variants(report)
    template = templates().get_template("page.html")
    page = template.render(
        command=command,
        report=report,
        variants=variant_table(variants) if variants else None,
        plots=plots(variants),
        render_plot=render_plot,
        faults=FAULTS,
        facts=facts,
        measurements=measurements,
        records=_records,
    )
    return printable(page)


def _measured_variants(report: Report) -> list[Variant]:
    """Makes the table's rows for a command that prints none, if its gates measured anything."""
    rows = rows_of(report.artifacts)
    for row, artifact in zip(rows, report.artifacts, strict=True):
        if artifact.version or artifact.waiting:
            row.label += " (waiting)" if artifact.waiting else f" (version {artifact.version})"
        # `validate` reports only the gates that it ran, which say nothing against the proof.
        if artifact.verified and row.result == "not proven yet":
            row.result = "proven"
    is_measured = any(row.memory_bytes or row.kl is not None for row in rows)
    return largest_first(rows) if is_measured else []


def _records(artifact: ArtifactReport, gate: str, key: str) -> list[dict[str, Any]]:
    """Returns a figure that is a list of mappings, such as sample replies, or else nothing."""
    found = artifact.figures(gate).get(key)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []
