"""Renders a report as JUnit XML: a suite for each artifact, and a test for each gate and case."""

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from modelkiln.common.markdown import printable
from modelkiln.common.wording import shown
from modelkiln.reports.report import ArtifactReport, Report

_COUNTS = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def render_junit(command: str, report: Report) -> str:
    root = Element("testsuites", name=f"modelkiln {command}")
    root.extend([_artifact_suite(artifact) for artifact in report.artifacts])
    # A failure that no gate accounts for must still show as red.
    own = SubElement(root, "testsuite", name="modelkiln")
    case = SubElement(own, "testcase", classname="modelkiln", name=command)
    ungated = [made for made in report.artifacts if made.error] + [
        recipe for recipe in report.recipes if not recipe.artifacts
    ]
    if report.error and (ungated or root.find(".//failure") is None):
        _outcome(case, "error", report.error)
    elif report.error:
        root.remove(own)
    for element in (root, *root):
        for count, tag in _COUNTS.items():
            element.set(count, str(len(element.findall(f".//{tag}"))))
    indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{tostring(root, encoding="unicode")}\n'


def _artifact_suite(artifact: ArtifactReport) -> Element:
    # A ladder leaves out a rung that fails, and still succeeds. CI must not turn red for it.
    failure, prefix = ("skipped", "left out: ") if artifact.dropped else ("failure", "")
    name = printable(artifact.served_name)
    suite = Element("testsuite", name=name)
    for gate in artifact.gates:
        case = SubElement(suite, "testcase", classname=name, name=printable(gate.gate))
        if gate.status == "failed":
            _outcome(case, failure, prefix + gate.message)
        elif gate.status != "passed":
            _outcome(case, "skipped", "deferred: " * (gate.status == "deferred") + gate.message)
        lines = [gate.message, *(f"warning: {warning}" for warning in gate.warnings)]
        SubElement(case, "system-out").text = printable("\n".join(lines))
    for result in artifact.cases:
        title = printable(result.name or f"line {result.line}: {shown(result.prompt, 80)}")
        case = SubElement(suite, "testcase", classname=f"{name}.cases", name=title)
        if result.fault:
            _outcome(case, failure, prefix + result.in_words())
    for address in artifact.published:
        SubElement(suite, "testcase", classname=name, name=printable(f"published to {address}"))
    return suite


def _outcome(case: Element, tag: str, message: str) -> None:
    text = printable(message)
    SubElement(case, tag, message=text.partition("\n")[0]).text = text
