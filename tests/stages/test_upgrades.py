"""An upgrade discards the results that it could change, and no others."""

import json
import shutil
import subprocess
import sys

import pytest

from modelkiln.common.packages import PACKAGE_FOLDERS
from modelkiln.stages.cache import code, keys

KEYS = """
import json
from modelkiln.stages.cache import code_of, key_of
kinds = "scores", "calibration", "conversions", "weights", "gates"
keys = {kind: key_of(0, kind) for kind in kinds}
formats = {name: code_of(f"modelkiln.formats.{name}.backend") for name in ("gguf", "openvino")}
print(json.dumps(keys | formats))
"""
STATEMENT = "\nCHANGED = True\n"


def keys_after(edits, folder):
    for package in PACKAGE_FOLDERS:
        shutil.copytree(package, folder / package.name, ignore=shutil.ignore_patterns("*.pyc"))
    for file, text in edits.items():
        (folder / file).write_text((folder / file).read_text() + text)
    # The working directory comes first on the path.
    return json.loads(subprocess.check_output([sys.executable, "-c", KEYS], cwd=folder))


@pytest.mark.slow
def test_only_what_an_edit_can_change_is_discarded(tmp_path):
    before = keys_after({}, tmp_path / "before")
    harmless = {
        "modelkiln/source/decoder_logprobs.py": '\n# A comment.\n"""A docstring."""\n',
        "modelkiln/repository/card.py": STATEMENT,
        "modelkiln/destinations/oci.py": STATEMENT,
        "modelkiln_serve/api/app.py": STATEMENT,
    }
    for name, edits, discarded in (
        ("job", harmless | {"modelkiln/formats/gguf/converter.py": STATEMENT}, {"gates", "gguf"}),
        ("data", {"modelkiln/source/questions.jsonl": "\n"}, set(before)),
    ):
        after = keys_after(edits, tmp_path / name)
        assert {kind for kind in before if after[kind] != before[kind]} == discarded


def test_every_job_counts_for_some_result():
    """Those of cases and tasks count for kinds that depend on all code."""
    makers = [*keys.MAKERS.values(), "modelkiln.flow.conversion"]
    backends = [f"modelkiln.formats.{name}.backend" for name in ("gguf", "openvino")]
    reached = set().union(*map(code.reached_from, [*makers, *backends]))
    for package in ("source", "quantize", "formats.gguf", "formats.openvino"):
        listed = code._modules()[f"modelkiln.{package}.jobs"].imports
        jobs = {name for name in listed if name.startswith(f"modelkiln.{package}.")}
        assert jobs and jobs - reached <= {
            "modelkiln.source.answer_benchmarks",
            "modelkiln.source.answer_cases",
            "modelkiln.source.answer_tasks",
        }
