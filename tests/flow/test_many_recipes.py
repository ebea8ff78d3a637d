"""Several sources in one command."""

import json
from xml.etree import ElementTree

import pytest

import modelkiln
from modelkiln.flow import resources
from modelkiln.flow.batch import expand
from tests.support.verdicts import cli


@pytest.mark.slow
def test_a_folder_of_recipes_carries_on_and_ends_with_a_table(tiny_source, tmp_path):
    good = {"source": str(tiny_source), "targets": [{"quant": "Q8_0"}]}
    strict = good | {"name": "strict", "gates": {"max_kl": 1e-9}}
    recipes = {"1.yaml": {"sorce": "x"}, "2.YML": strict, "3.yaml": good, "4.yaml": good}
    (folder := tmp_path / "recipes").mkdir()
    for name, recipe in recipes.items():
        (folder / name).write_text(json.dumps(recipe))
    done = cli("export", "recipes", "--junit", "junit.xml", "--summary", "sum.md", cwd=tmp_path)
    assert done.returncode == 2
    heading, *rows = (" ".join(line.split()) for line in done.stdout.splitlines()[-5:])
    assert heading == "Recipe Artifact Size Result"
    assert rows[0].startswith("recipes/1.yaml failed: ")
    assert rows[1] == "recipes/2.YML strict:Q8_0 failed the quality gate"
    assert rows[2].startswith("recipes/3.yaml tiny:Q8_0") and rows[2].endswith("proven")
    assert "an earlier recipe also makes tiny:Q8_0" in rows[3]
    assert [a.served_name for a in modelkiln.list_artifacts(tmp_path / "models").artifacts] == [
        "tiny:Q8_0"
    ]
    counts = ElementTree.parse(tmp_path / "junit.xml").getroot().attrib
    assert (counts["failures"], counts["errors"]) == ("1", "1")
    assert "| Recipe | Artifact |" in (tmp_path / "sum.md").read_text()


def test_a_target_that_cannot_be_made_does_not_stop_the_next(tiny_source, tmp_path):
    targets = [{"quant": "auto", "format": "gguf", "max_size": "1kB"}, {"quant": "Q8_0"}]
    with pytest.raises(modelkiln.InputError) as caught:
        modelkiln.export([tiny_source], out=tmp_path, settings={"targets": targets})
    failed, made = caught.value.report.artifacts
    assert failed.error and not failed.path and made.verified


def test_a_model_folder_is_a_model_whatever_else_it_holds(source_copy):
    (source_copy / "training.yaml").touch()
    assert expand([str(source_copy)]) == [str(source_copy)]


def test_an_export_that_outgrows_the_memory_is_refused_first(tiny_source, tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "host_memory", lambda: 10**9)
    for verb in (modelkiln.plan, modelkiln.export):
        with pytest.raises(modelkiln.MachineError, match=r"this machine has 1\.0 GB"):
            verb(tiny_source, out=tmp_path / "models")
    assert not (tmp_path / "models").exists()
