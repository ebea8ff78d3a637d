"""An upgrade discards every result that it could change, and keeps the costly ones if it can."""

import json
import shutil
import subprocess
import sys

import grimp
import pytest

from modelkiln.stages import PACKAGE_FOLDERS
from modelkiln.stages.cache.keys import LATE_FOLDERS

EARLY, LATE = {"scores", "calibration", "conversions", "weights"}, {"answers", "tasks", "gates"}
KEYS = f"""
import json
from modelkiln.stages.cache import key_of
print(json.dumps({{kind: key_of(0, kind) for kind in {EARLY | LATE}}}))
"""
MAKERS = (
    *("modelkiln.flow.weights", "modelkiln.flow.calibration_text", "modelkiln.flow.stand_in"),
    *("modelkiln.formats", "modelkiln.quantize", "modelkiln.source"),
    "modelkiln_serve.engines",  # It imports its runtimes by name.
)
HARMLESS_IMPORTS = {
    # These only fill in reports.
    **dict.fromkeys(("modelkiln.stages.run", "modelkiln.flow.plan"), "modelkiln.reports"),
    # These serve `cases` and `tasks`, which are late kinds.
    "modelkiln.source.answer_cases": "modelkiln_serve.api",
    "modelkiln.cases.reading": "modelkiln_serve.api",
}


@pytest.fixture
def keys(tmp_path):
    """Computes the keys with the copy of modelkiln in `tmp_path`, which comes first on the path."""
    for package in PACKAGE_FOLDERS:
        shutil.copytree(package, tmp_path / package.name)
    return lambda: json.loads(subprocess.check_output([sys.executable, "-c", KEYS], cwd=tmp_path))


def test_an_edit_discards_the_kinds_that_it_can_change(keys, tmp_path):
    before = keys()
    for files, discarded in (
        ([], set()),
        (["modelkiln/gates/fit.py", "modelkiln_serve/api/app.py"], LATE),
        (["modelkiln/formats/gguf/converter.py"], EARLY | LATE),
        (["modelkiln/source/questions.jsonl"], EARLY | LATE),
    ):
        for file in files:
            (tmp_path / file).write_bytes((tmp_path / file).read_bytes() + b"\n")
        after = keys()
        assert {kind for kind in before if after[kind] != before[kind]} == discarded
        before = after


def test_nothing_that_makes_an_early_result_imports_from_a_late_folder():
    graph = grimp.build_graph("modelkiln", "modelkiln_serve", cache_dir=None)

    def modules_in(packages):
        return {m for m in graph.modules for p in packages if f"{m}.".startswith(f"{p}.")}

    late = modules_in([folder.strip("/").replace("/", ".") for folder in LATE_FOLDERS])
    for importer, package in HARMLESS_IMPORTS.items():
        for imported in graph.find_modules_directly_imported_by(importer) & modules_in([package]):
            graph.remove_import(importer=importer, imported=imported)
    reached = set().union(*map(graph.find_upstream_modules, modules_in(MAKERS)))
    assert "modelkiln.formats.gguf.converter" in reached and "modelkiln.gates.fit" in late
    assert sorted(reached & late) == []
