"""JUnit XML, the step summary and the HTML page."""

import json
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

import modelkiln
from modelkiln.reports.comparison import compared
from modelkiln.reports.describe import describe
from modelkiln.reports.junit import render_junit
from modelkiln.reports.page import render_page
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.reports.summary import render_summary
from modelkiln_serve.catalog import find_entries
from modelkiln_serve.model.manifest import GateResult
from tests.support.artifacts import AWKWARD_TEXT, MEASURED_GATES, add_artifact, manifest_for
from tests.support.rungs import measured


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, wanted):
        return [attributes for tag, attributes in self.elements if tag == wanted]


def entry(gates, **changes):
    return ArtifactReport.of(manifest_for(gates=gates), None).model_copy(update=changes)


def saying(words):
    figures = {"samples": [{"prompt": words, "reply": words, "finish_reason": words}]}
    flip = dict.fromkeys(["task", "prompt", "reply", "source_reply"], words) | {"lost": True}
    tasks = GateResult(gate="tasks", status="passed", message="", figures={"flipped": [flip]})
    smoke = GateResult(gate="smoke", status="failed", message=words, warnings=[words])
    gates = [*MEASURED_GATES[:-1], tasks, smoke.model_copy(update={"figures": figures})]
    texts = {
        "served_name": words,
        "variant": words,
        "bytes": 10**8,
        "lines": [words],
        "published": [words],
        "commands": {words: words},
    }
    made = entry(gates, **texts)
    return Report(
        ok=False, error=words, lines=[words], artifacts=[made], variants=[made.row(words)]
    )


def test_junit_counts_each_outcome_and_holds_any_text():
    root = ElementTree.fromstring(render_junit("export", saying(AWKWARD_TEXT + "\x00\x1b\udc80")))
    counts = {key: root.get(key) for key in ("tests", "failures", "errors", "skipped")}
    assert counts == {"tests": "7", "failures": "1", "errors": "0", "skipped": "1"}
    assert root.find(".//testcase[@name='smoke']/failure").text.startswith(AWKWARD_TEXT)


def test_a_deferred_gate_is_not_a_pass():
    report = Report(artifacts=[entry([GateResult(gate="smoke", status="deferred", message="NPU")])])
    skipped = ElementTree.fromstring(render_junit("export", report)).find(".//skipped")
    assert skipped.get("message") == "deferred: NPU"


def test_users_text_adds_no_markup_to_the_page_or_the_summary():
    def tags(html):
        return [tag for tag, _ in Page(html).elements]

    page, plain = (render_page("export", saying(words)) for words in (AWKWARD_TEXT, "plain"))
    assert tags(page) == tags(plain) and AWKWARD_TEXT in Page(page).text
    markdown = MarkdownIt("js-default", {"html": True})
    summary, plain = (render_summary("export", saying(words)) for words in (AWKWARD_TEXT, "plain"))
    assert tags(markdown.render(summary)) == tags(markdown.render(plain))


def test_the_page_stands_alone_and_plots_what_was_measured():
    worse = [GateResult(gate="quality", status="passed", message="", figures={"kl": 0.2})]
    artifacts = [entry(MEASURED_GATES, bytes=105 * 10**6), entry(worse, bytes=85 * 10**6)]
    page = Page(render_page("export", Report(artifacts=artifacts)))
    assert not any({"src", "href"} & keys.keys() or tag == "script" for tag, keys in page.elements)
    assert [svg["aria-label"] for svg in page.all("svg")] == [
        "Size against loss",
        "Memory against context",
    ]
    large, small, configured = page.all("circle")
    assert float(small["cx"]) < float(large["cx"]) and float(small["cy"]) < float(large["cy"])
    assert f"{configured['cx']},{configured['cy']}" in page.all("polyline")[0]["points"]
    assert "Hello!" in page.text and "rare text" in page.text


def test_the_page_shows_the_answers_that_flipped():
    page = Page(render_page("export", Report(artifacts=[entry(measured(0.1, 0.9))])))
    assert "1 lost, 0 won" in page.text
    assert page.text.index("What is 6 x 7?") < page.text.index("It is 42.") < page.text.index("48.")


def test_a_rung_that_was_left_out_does_not_turn_ci_red():
    gates = [GateResult(gate="tasks", status="failed", message="it lost tool calls")]
    root = ElementTree.fromstring(
        render_junit("export", Report(artifacts=[entry(gates, dropped=True)]))
    )
    assert root.get("failures") == "0"
    assert root.find(".//skipped").get("message") == "left out: it lost tool calls"


@pytest.mark.parametrize("value", [float("nan"), float("inf"), None, "text", [], [[1]], 0, -1])
def test_odd_figures_do_not_stop_a_report(value):
    gates = [
        g.model_copy(update={"figures": dict.fromkeys(g.figures, value)})
        for g in measured(0.1, 0.9, min_recovery=0.5)
    ]
    report = compared([entry(gates, bytes=10**8), entry(measured(0.1, 0.9), bytes=1)], ["A", "B"])
    report.brief = False
    assert json.loads(report.model_dump_json())["variants"][1]["kl"] == 0.1
    for render in (render_page, render_summary, render_junit):
        assert "acme/bot:Q4_K_M" in render("smoke", report)


def test_each_server_is_given_with_the_names_that_it_really_has(tmp_path):
    placed = [add_artifact(tmp_path, variant) for variant in ("int4", "Q4_K_M", "Q8_0", "int8")]
    ir, first, second, other_ir = (list(describe(made).names.values()) for made in placed)
    assert ir == [["acme/bot:int4", "acme/bot"], ["acme/bot"]]
    assert other_ir == [["acme/bot:int8"]] * 2
    assert first == [["acme/bot:Q4_K_M"], ["acme/bot:Q4_K_M", "acme/bot"], ["acme/bot:Q4_K_M"]]
    assert second == [["acme/bot:Q8_0"]] * 3


def test_the_bundled_server_has_the_names_that_are_reported(tiny_repository):
    reported = [
        made.names["modelkiln"] for made in modelkiln.list_artifacts(tiny_repository).artifacts
    ]
    assert sorted(reported) == sorted(entry.names for entry in find_entries(tiny_repository))
