"""What users stored with a release opens whole in every later one.

format-1/ is what that format wrote for a tiny model, without the weights. It is never edited.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import modelkiln
from modelkiln.repository.consumers import render_configs
from modelkiln.repository.store import Repository
from modelkiln.source.reference import Reference
from modelkiln_serve.model.manifest import REFERENCE_FILE

STORED = Path(__file__).with_name("format-1")


def test_the_repository_lists_as_proven(tmp_path):
    root = shutil.copytree(STORED, tmp_path / "models")
    # `list` looks at the files' sizes.
    for artifact in Repository(root).artifacts():
        for file in artifact.manifest.files:
            (artifact.folder / file.path).touch()
            os.truncate(artifact.folder / file.path, file.size)
    artifacts = modelkiln.list_artifacts(root).artifacts
    assert [(a.served_name, a.verified) for a in artifacts] == [
        ("tiny:Q8_0", True),
        ("tiny:int8", True),
    ]


@pytest.mark.parametrize(
    "artifact", Repository(STORED).artifacts(), ids=lambda a: a.manifest.variant
)
def test_a_rewrite_keeps_every_key_and_the_binding(artifact):
    stored = json.loads((artifact.folder / "modelkiln.json").read_bytes())
    assert holds(json.loads(artifact.manifest.to_bytes()), stored)
    assert artifact.manifest.files_digest() == stored["gated_digest"]


def test_its_configs_are_recognised_as_ours():
    configs = render_configs(
        STORED, [artifact.manifest for artifact in Repository(STORED).artifacts()]
    )
    stored = {name: (STORED / name).read_bytes() for name in ("config.json", "llama-server.ini")}
    # Presets also pin the device and switch speculation on.
    stored["llama-server.ini"] += b"device = none\nspec-type = ngram-simple\n"
    assert configs == stored


def holds(whole, part):
    if not isinstance(part, dict):
        return whole == part
    return all(key in whole and holds(whole[key], value) for key, value in part.items())


def test_the_reference_opens_and_is_written_under_the_same_keys():
    file = STORED / "tiny" / "Q8_0" / REFERENCE_FILE
    reference = Reference.read(file)
    assert holds(json.loads(reference.model_dump_json()), json.loads(file.read_bytes()))
    assert reference.info.tokenizer.stop_ids == [2]
    assert reference.turn.reply
