"""Renders a report as Markdown, which GitHub shows on a job's page."""

from modelkiln.common.markdown import code_block, table, text
from modelkiln.reports.overview import HEADINGS, overview_rows
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.card import gate_table, overview
from modelkiln.repository.figures import measurements
from modelkiln_serve.common.sizes import format_size


def render_summary(command: str, report: Report) -> str:
    blocks = [f"## modelkiln {command}: {'done' if report.ok else 'failed'}"]
    if report.variants:
        blocks += overview(report.variants)
    if report.table:
        blocks.append(table(report.table[0], report.table[1:]))
    if notes := [*report.lines, *filter(None, [report.error])]:
        blocks.append(code_block("\n".join(notes)))
    if report.recipes:
        blocks.append(table(HEADINGS, overview_rows(report)))
    for artifact in [] if report.brief else report.artifacts:
        blocks += [f"### {text(artifact.served_name)}", text(facts(artifact))]
        blocks += map(text, artifact.in_words())
        if artifact.gates:
            blocks.append(gate_table(artifact.gates))
        if measured := measurements(artifact.gates):
            blocks.append(table(["Figure", "Value"], measured))
        if artifact.lines:
            blocks.append(code_block("\n".join(artifact.lines)))
        blocks += [f"Published to {text(address)}" for address in artifact.published]
    return "\n" + "\n\n".join(filter(None, blocks)) + "\n"


def facts(artifact: ArtifactReport) -> str:
    """Describes an artifact in one line: its format, device and size."""
    known = [
        " ".join(filter(None, [artifact.format, artifact.quant])),
        artifact.device,
        artifact.bytes and format_size(artifact.bytes),
        artifact.tensors and f"{artifact.tensors} tensors",
        artifact.bits_per_weight and f"{artifact.bits_per_weight:.2f} bits per weight",
    ]
    return ", ".join(str(fact) for fact in known if fact)
