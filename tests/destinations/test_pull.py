"""A source can say anything, and a folder can already hold anything."""

import json
import shutil
from types import SimpleNamespace

import pytest

from modelkiln.commands.publish import publish
from modelkiln.commands.pull import pull
from modelkiln_serve.common.errors import GateError, InputError, MachineError
from modelkiln_serve.model.manifest import FileEntry
from tests.support.artifacts import GGUF, add_artifact, contents, flipped


def forge(artifact, path=None, **changes):
    """Rewrites the manifest without validation, keeping its digests consistent."""
    manifest = artifact.manifest.model_copy(update=changes)
    if path:
        known = next(entry for entry in manifest.files if entry.path == "LICENSE")
        manifest.files.append(FileEntry.model_construct(**known.model_dump() | {"path": path}))
    manifest.gated_digest = manifest.files_digest()
    (artifact.folder / "modelkiln.json").write_bytes(manifest.to_bytes())


@pytest.mark.parametrize(
    "changes",
    [
        {"path": "../../../../escaped"},
        {"path": "/escaped"},
        {"path": "..\\escaped"},
        {"path": "C:escaped"},
        {"path": ".modelkiln-commit/plan.json"},
        {"path": "license"},
        {"path": "LICENSE/inner"},
        {"path": "model.sig"},
        {"path": "inner/modelkiln.json"},
        {"name": "../escaped"},
        {"variant": ".."},
        {"entrypoint": "other.gguf"},
        {"device": "GPU.0\nlog-file = escaped"},
        {"gates": []},
        {"format_version": 99},
    ],
    ids=json.dumps,
)
@pytest.mark.slow
def test_a_forged_manifest_is_refused(s3, models, pulled, tmp_path, changes):
    artifact = add_artifact(models)
    publish(models, s3.url)
    forge(artifact, **changes)
    folder = "team/models/acme/bot/Q4_K_M"
    s3.backend.upload_file(str(artifact.folder / "modelkiln.json"), f"{folder}/modelkiln.json")
    if "path" in changes and ".." not in changes["path"]:
        s3.backend.put_object(Key=f"{folder}/{changes['path']}", Body=b"Terms\n")
    with pytest.raises(GateError):
        pull(s3.url, pulled)
    assert not pulled.exists() and not list(tmp_path.rglob("*escaped*"))


@pytest.mark.parametrize(
    ("damage", "message"),
    [(flipped, "SHA-256 differs"), (lambda data: data[:-1], "has 199999 bytes")],
)
def test_a_changed_file_in_a_folder_is_refused_and_mended(folder, models, pulled, damage, message):
    add_artifact(models)
    publish(models, folder.url)
    weights = models.with_name("published") / "acme/bot/Q4_K_M" / GGUF
    weights.write_bytes(damage(weights.read_bytes()))
    with pytest.raises(GateError, match=message):
        pull(folder.url, pulled)
    assert contents(pulled) == {}
    publish(models, folder.url)
    assert contents(models.with_name("published")) == contents(models)


def test_pulling_adds_to_what_is_there(models, pulled):
    add_artifact(models)
    add_artifact(pulled, "Q8_0")
    pull(models, pulled)
    presets = (pulled / "llama-server.ini").read_text()
    assert "alias = acme/bot:Q8_0" in presets and "alias = acme/bot:Q4_K_M" in presets


def test_a_repository_published_or_pulled_onto_itself_is_unchanged(models):
    add_artifact(models)
    before = contents(models)
    publish(models, models)
    pull(models, models)
    assert contents(models) == before


def test_places_that_cannot_be_a_repository_are_refused(models, tmp_path):
    artifact = add_artifact(models)
    before = contents(models)
    for place, message in [
        (artifact.folder / "out", "is an artifact"),
        (models / "llama-server.ini" / "out", "is a file"),
    ]:
        for verb in (publish, pull):
            with pytest.raises(InputError, match=message):
                verb(models, place)
    with pytest.raises(InputError, match="source first"):
        pull(models, "hf://acme/bot")
    assert contents(models) == before


def test_too_little_disk_is_said_before_downloading(models, pulled, monkeypatch):
    add_artifact(models)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    with pytest.raises(MachineError, match=r"needs 20.* kB and its disk has 1\.0 kB"):
        pull(models, pulled)
