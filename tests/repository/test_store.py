"""The repository: names, hand-written entries, and commits that survive a kill."""

import json
import re
import shutil
import subprocess
import sys
from datetime import timedelta

import pytest

import modelkiln
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln_serve.catalog import discover
from modelkiln_serve.configs.repository import configured_entries
from tests.support.tiny import edit_json
from tests.support.verdicts import snapshot

QUICK = {"gates.skip": ["tensors", "tokenizer"]}


def add_variant(root, like, variant, **changes):
    repository = Repository(root)
    with repository.staging() as stage:
        artifact = Artifact.open(shutil.copytree(root / "tiny" / like, stage / "new"))
        later = artifact.manifest.created + timedelta(days=1)
        changes |= {"variant": variant, "created": later, "first_created": later}
        repository.add(seal(artifact.updated(**changes)))


def configured(root):
    return {entry.names[0]: entry.names for entry in configured_entries(root)}


def plain_holder(root):
    return next(spec.names[0] for spec in discover(root) if "tiny" in spec.names)


def test_the_first_variant_keeps_the_plain_name_in_each_server(repository_copy):
    add_variant(repository_copy, "int8", "a-later")
    add_variant(repository_copy, "Q8_0", "a-later.q8")
    assert configured(repository_copy) == {
        "tiny": ["tiny"],
        "tiny:a-later": ["tiny:a-later"],
        "tiny:Q8_0": ["tiny:Q8_0", "tiny"],
        "tiny:a-later.q8": ["tiny:a-later.q8", "tiny/a-later.q8"],
    }
    assert plain_holder(repository_copy) == "tiny:int8"


def test_a_default_takes_the_plain_name_and_removal_hands_it_back(repository_copy):
    before = snapshot(repository_copy)
    add_variant(repository_copy, "Q8_0", "BEST", default=True)
    assert plain_holder(repository_copy) == "tiny:BEST"
    assert configured(repository_copy)["tiny:Q8_0"] == ["tiny:Q8_0"]
    modelkiln.remove(repository_copy, "tiny:BEST")
    assert snapshot(repository_copy) == before


def test_removing_needs_one_clear_name(repository_copy):
    with pytest.raises(modelkiln.InputError, match=r"several variants.*tiny:Q8_0, tiny:int8"):
        modelkiln.remove(repository_copy, "tiny")
    with pytest.raises(modelkiln.InputError, match="is not here"):
        modelkiln.remove(repository_copy, "../models")


def test_an_artifact_with_a_damaged_manifest_can_be_removed(repository_copy):
    (repository_copy / "tiny/int8/modelkiln.json").write_text("{")
    modelkiln.remove(repository_copy, "tiny:int8")
    assert [a.variant for a in modelkiln.list_artifacts(repository_copy).artifacts] == ["Q8_0"]


def test_hand_written_entries_survive(repository_copy):
    config, presets = repository_copy / "config.json", repository_copy / "llama-server.ini"
    document = json.loads(config.read_text())
    mine = {"name": "production", "base_path": "tiny/int8"}
    document["mediapipe_config_list"].append(mine)
    document["monitoring"] = {"metrics": {"enable": True}}
    config.write_bytes(json.dumps(document).encode("utf-8-sig"))
    added = "threads = 3\n[mine] ; kept\nmodel = /elsewhere/a.gguf\n"
    presets.write_bytes((presets.read_text() + added).replace("\n", "\r\n").encode())
    add_variant(repository_copy, "Q8_0", "MORE")
    modelkiln.remove(repository_copy, "tiny:MORE")
    assert mine in json.loads(config.read_text())["mediapipe_config_list"]
    assert json.loads(config.read_text())["monitoring"] == document["monitoring"]
    assert all(line in presets.read_text() for line in added.splitlines())


def test_llama_server_speculates_unless_its_section_says_otherwise(repository_copy):
    presets = repository_copy / "llama-server.ini"
    presets.write_text(presets.read_text().replace("= ngram-simple", "= none"))
    add_variant(repository_copy, "Q8_0", "MORE")
    assert re.findall("spec-type = (.+)", presets.read_text()) == ["ngram-simple", "none"]


@pytest.mark.parametrize(
    ("file", "content", "phrase"),
    [
        ("llama-server.ini", "[new]\nmodel = a.gguf\n", "hand-written entry named 'new'"),
        ("config.json", "{oops", "not valid JSON"),
        ("new/Q8_0/notes.txt", "mine", "is not an artifact"),
    ],
)
def test_an_export_never_overwrites_the_users_own(
    file, content, phrase, repository_copy, tiny_source
):
    (repository_copy / file).parent.mkdir(parents=True, exist_ok=True)
    (repository_copy / file).write_text(content)
    before = snapshot(repository_copy)
    with pytest.raises(modelkiln.InputError, match=phrase):
        modelkiln.export(tiny_source, quant="Q8_0", name="new", out=repository_copy)
    assert snapshot(repository_copy) == before


def test_a_newer_manifest_asks_for_an_upgrade(repository_copy):
    edit_json(repository_copy / "tiny/int8/modelkiln.json", format_version=99)
    with pytest.raises(modelkiln.GateError, match="upgrade modelkiln"):
        modelkiln.list_artifacts(repository_copy)


def test_a_manifest_edited_to_match_changed_files_stays_unproven(repository_copy):
    folder = repository_copy / "tiny/Q8_0"
    manifest = json.loads((folder / "modelkiln.json").read_text())
    (folder / "Modelfile").unlink()
    files = [file for file in manifest["files"] if file["path"] != "Modelfile"]
    edit_json(folder / "modelkiln.json", files=files)
    for _ in range(2):
        with pytest.raises(modelkiln.GateError, match="belong to other files"):
            modelkiln.smoke(folder)


KILLED_AT_A_RENAME = """
import os, shutil, sys
from pathlib import Path
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository

root, left = Path(sys.argv[1]), int(sys.argv[2])
def count(event, arguments):
    global left
    if event == "os.rename" and (left := left - 1) < 0:
        os._exit(9)

with Repository(root).staging() as stage:
    artifact = Artifact.open(shutil.copytree(root / "tiny/Q8_0", stage / "new"))
    artifact.manifest.serving = artifact.manifest.serving.model_copy(update={"parallel": 2})
    artifact = seal(artifact)
    sys.addaudithook(count)
    Repository(root).add(artifact)
"""


@pytest.mark.slow
def test_a_kill_between_any_two_renames_leaves_the_old_state_or_the_new(tiny_repository, tmp_path):
    states, code = [], 9
    while code == 9:
        root = shutil.copytree(tiny_repository, tmp_path / str(len(states)))
        code = subprocess.call([sys.executable, "-c", KILLED_AT_A_RENAME, root, str(len(states))])
        assert modelkiln.validate(root, settings=QUICK).ok
        states.append(snapshot(root))
    assert code == 0
    assert len(states) > 4
    assert states[0] == snapshot(tiny_repository) != states[-1]
    assert all(state in (states[0], states[-1]) for state in states)
