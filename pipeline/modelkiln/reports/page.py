"""One HTML page that needs no network and runs no script."""

from typing import Any

from jinja2 import Environment, PackageLoader

from modelkiln.common.markdown import printable
from modelkiln.reports import plots
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.reports.summary import facts
from modelkiln.repository.figures import measurements


def render_page(command: str, report: Report) -> str:
    templates = Environment(
        loader=PackageLoader("modelkiln.reports", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    page = templates.get_template("page.html").render(
        command=command,
        report=report,
        plots=plots.plots(
            report.artifacts, report.comparison.columns if report.comparison else None
        ),
        frame=plots,
        facts=facts,
        measurements=measurements,
        samples=_samples,
    )
    return printable(page)


def _samples(artifact: ArtifactReport) -> list[dict[str, Any]]:
    found = next((g.figures.get("samples") for g in artifact.gates if g.gate == "smoke"), None)
    return [s for s in found if isinstance(s, dict)] if isinstance(found, list) else []
