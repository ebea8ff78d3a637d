"""The one table of variants, in each place that shows it."""

import shutil
from itertools import combinations
from pathlib import Path

import pytest

import modelkiln
from modelkiln.cli.console import print_report
from modelkiln.reports.comparison import with_comparison
from modelkiln.reports.page import render_page
from modelkiln.reports.plots import size_against_loss
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.reports.summary import render_summary
from modelkiln.repository.variants import Variant, variant_table
from modelkiln_serve.model.manifest import GateResult, SourceRecord
from tests.support.artifacts import add_artifact, manifest_for
from tests.support.rungs import measured
from tests.support.verdicts import cli_json

RELEASED = Path(__file__).parents[1] / "released"


def made(variant, size, gates, **changes):
    report = ArtifactReport.of(manifest_for(variant, gates=gates), None)
    return report.model_copy(update={"bytes": size * 10**6, **changes})


def cells(variants):
    headings, *rows = variant_table(variants).rows
    return {row[0]: dict(zip(headings, row, strict=True)) for row in rows}


@pytest.fixture
def ladder(tmp_path):
    for variant, size, kl in (("Q3_K_M", 3, 0.2), ("Q4_K_M", 4, 0.05), ("Q8_0", 8, 0.001)):
        files = {f"bot-{variant}.gguf": size * 1000}
        add_artifact(tmp_path / "models", variant, files=files, gates=measured(kl, 0.9))
    return tmp_path / "models"


def test_an_export_shows_every_rung_and_why_one_was_left_out(capsys):
    lost = GateResult(gate="tasks", status="failed", message="it lost tool calls\nAt length.")
    artifacts = [
        made("Q4_K_M", 200, measured(0.05, 0.96)),
        made("Q8_0", 400, measured(0.001, 1.02)),
        made("Q2_K", 100, [*measured(0.7, 0.4)[:2], lost], dropped=True),
        made("Q5_K_M", 0, [], error="the disk is full"),
    ]
    report = with_comparison(Report(artifacts=artifacts), [a.variant for a in artifacts])
    table = cells(report.variants)
    assert list(table) == ["Q8_0", "Q4_K_M", "Q2_K", "Q5_K_M"]
    assert list(table["Q4_K_M"].values()) == [
        *("Q4_K_M", "200.0 MB", "300.0 MB (600.0 MB for 4)", "0.0500", "0.500"),
        *("96% (91 to 101%)", "5 of 6", "41.5", "proven on CPU"),
    ]
    assert report.comparison.figures["kl_p99"] == [0.5, 0.01, 7, None]
    print_report(report)
    for shown in capsys.readouterr().out, render_page("", report), render_summary("", report):
        assert "300.0 MB (600.0 MB for 4)" in shown
        assert "Q2_K (left out: failed tasks): it lost tool calls" in shown
        assert "Q5_K_M (not made): the disk is full" in shown


@pytest.mark.parametrize("release", ["format-1", "74e3415"])
def test_an_earlier_release_has_dashes_for_what_it_did_not_measure(release, tmp_path):
    root = shutil.copytree(RELEASED / release, tmp_path / "models")
    report = modelkiln.compare(root / "tiny/Q8_0", root / "tiny/int8")
    for row in cells(report.variants).values():
        assert (row["KL p99"], row["Task recovery"]) == ("-", "-") and float(row["KL"]) < 0.01
    assert "same text" not in render_page("compare", report)


def test_figures_that_do_not_compare_are_called_so():
    def notes(*gates, **changes):
        other = made("Q8_0", 2, gates, **changes).row("Q8_0")
        first = made("Q4_K_M", 1, measured(0.1, 1), source=SourceRecord(fingerprint="a"))
        return " ".join(variant_table([first.row("Q4_K_M"), other]).notes)

    alike = notes(*measured(0.2, 1), source=SourceRecord())
    assert "same text" not in alike and "sources" not in alike and "512 tokens." in alike
    assert "not all scored on the same text" in notes(*measured(0.2, 1, text="own"))
    assert "different sources" in notes(source=SourceRecord(fingerprint="b"))
    longer = measured(0.2, 1)
    longer[0].figures["context"] = 1024
    assert "512 tokens for Q4_K_M; 1024 tokens for Q8_0" in notes(*longer)


def test_the_gpus_part_of_a_split_is_named():
    gates = measured(0.1, 1)
    gates[0].figures["gpu_bytes"] = 2 * 10**8
    notes = variant_table([made("Q8_0", 1, gates).row("Q8_0")]).notes
    assert "the GPU's own part is 200.0 MB for Q8_0" in " ".join(notes)


def test_the_names_of_close_points_do_not_cover_each_other():
    close = [Variant(label="IQ4_XS", result="", bytes=n * 10**6, kl=0.05) for n in (200, 201, 202)]
    plot = size_against_loss([*close, Variant(label="F16", result="", bytes=10**9, kl=0)])
    for (x, y), (other_x, other_y) in combinations(plot.labels, 2):
        assert abs(x - other_x) > 40 or abs(y - other_y) > 12


def test_compare_takes_a_repository_or_any_number_of_artifacts(ladder):
    code, report = cli_json("compare", ladder)
    assert (code, report["comparison"]["columns"]) == (0, ["Q8_0", "Q4_K_M", "Q3_K_M"])
    assert [row["kl"] for row in report["variants"]] == [0.001, 0.05, 0.2]
    assert modelkiln.compare(ladder / "acme/bot").comparison.columns[0] == "Q8_0"
    order = ["Q4_K_M", "Q3_K_M", "Q8_0"]
    by_folder = cli_json("compare", *(ladder / "acme/bot" / variant for variant in order))[1]
    by_name = modelkiln.compare(ladder, *(f"acme/bot:{variant}" for variant in order))
    assert by_folder["comparison"]["figures"]["kl"] == [0.05, 0.2, 0.001]
    assert by_name.comparison.columns == by_folder["comparison"]["columns"]


def test_compare_shows_other_models_and_damage_in_a_repository(ladder):
    add_artifact(ladder, name="other")
    (ladder / "acme/bot/Q8_0/modelkiln.json").write_text("{")
    table = cells(modelkiln.compare(ladder).variants)
    assert table["acme/bot:Q8_0"]["Result"] == "failed layout"
    assert (table["other:Q4_K_M"]["KL"], table["acme/bot:Q4_K_M"]["KL"]) == ("-", "0.0500")


def test_compare_names_what_is_no_artifact(ladder, tmp_path):
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(modelkiln.InputError, match="empty holds no artifact"):
        modelkiln.compare(empty)
    with pytest.raises(modelkiln.InputError, match="empty is not an artifact's folder"):
        modelkiln.compare(ladder / "acme/bot/Q8_0", ladder / "acme/bot/Q4_K_M", empty)


def test_plan_puts_its_estimates_beside_what_is_stored(tiny_source, tiny_repository):
    report = modelkiln.plan(tiny_source, quant="Q8_0,Q4_K_M", out=tiny_repository)
    rows = {row.label: row for row in report.variants}
    assert rows.keys() == {"Q8_0", "Q4_K_M", "Q8_0 (stored)", "int8 (stored)"}
    planned, stored = rows["Q8_0"], rows["Q8_0 (stored)"]
    assert (planned.result, planned.kl, stored.result) == ("estimate", None, "proven on CPU")
    assert planned.one_request_bytes == pytest.approx(stored.one_request_bytes, rel=0.05)
    assert stored.kl < stored.kl_p99 and len(report.artifacts) == 2


def test_plan_says_which_rungs_will_not_fit(tiny_source, tmp_path):
    def rows(memory):
        settings = {"serve.memory": memory, "serve.context": 512, "serve.parallel": 1}
        options = {"format": "gguf", "quant": "ladder", "out": tmp_path, "settings": settings}
        return modelkiln.plan(tiny_source, **options).variants

    largest, *_, smallest = rows(rows("8GB")[-1].memory_bytes)
    assert (largest.result, smallest.result) == ("left out: will not fit", "estimate")
    assert "over the budget" in largest.fault
