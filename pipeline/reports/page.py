"""One HTML page that needs no network and runs no script."""

from typing import Any

from jinja2 import Environment, PackageLoader

from pipeline.report import ArtifactReport, Report
from pipeline.reports import plots
from pipeline.reports.summary import facts
from pipeline.repository.figures import measurements
from pipeline.repository.markdown import printable


def render_page(command: str, report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("pipeline.reports", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        command=command,
        report=report,
        plots=plots.plots(report.artifacts),
        frame=plots,
        facts=facts,
        measurements=measurements,
        samples=_samples,
    )
    return printable(page)


def _samples(artifact: ArtifactReport) -> list[dict[str, Any]]:
    found = next((g.figures.get("samples") for g in artifact.gates if g.gate == "smoke"), None)
    return [s for s in found if isinstance(s, dict)] if isinstance(found, list) else []
