from xml.etree import ElementTree

from tests.support.artifacts import add_artifact


def test_reports_are_written_on_failure_too(models, folder, tmp_path, cli, monkeypatch):
    summary, junit, html = (tmp_path / "reports" / name for name in ("s.md", "j.xml", "p.html"))
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    add_artifact(models)
    cli("publish", models, folder.url, "--junit", junit, "--html", html)
    assert ElementTree.parse(junit).getroot().get("errors") == "0"
    cli("publish", models, "ftp://nowhere/x", "--junit", junit, "--html", html, exits=2)
    assert "not an address" in ElementTree.parse(junit).find(".//error").text
    assert "not an address" in html.read_text()
    assert "publish: done" in summary.read_text() and "publish: failed" in summary.read_text()


def test_a_report_that_cannot_be_written_stops_the_command_first(models, folder, tmp_path, cli):
    add_artifact(models)
    said = cli("publish", models, folder.url, "--html", tmp_path, exits=2).report["error"]
    assert "cannot write a report" in said and not (tmp_path / "published").exists()
