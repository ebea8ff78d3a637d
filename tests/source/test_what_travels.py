"""An artifact states every licence of its source, and no path of the user's machine."""

import json
import os
import sys

import pytest
from huggingface_hub import ModelCard

import modelkiln
from modelkiln.common.local_paths import without_local_paths
from modelkiln_serve.model.gguf_header import read_gguf
from tests.source.test_fine_tunes import make_adapter
from tests.support.tiny import edit_json
from tests.support.verdicts import converted

CARD = """---
license: {licence}
license_link: /home/secret-place/terms.txt
base_model: secret-place/run-7
datasets: [/data/secret-place/train.jsonl]
tags: ['base_model:adapter:/home/secret-place/base']
---
Trained in /home/secret-place.
"""


@pytest.mark.slow
def test_a_fine_tune_has_both_licences_and_no_local_path(source_copy, tmp_path):
    make_adapter(source_copy, tuned := tmp_path / "tuned")
    (source_copy / "README.md").write_text(card := CARD.format(licence="apache-2.0"))
    (tuned / "README.md").write_text(CARD.format(licence="cc-by-nc-4.0"))
    for name in ("config.json", "tokenizer_config.json", "generation_config.json"):
        edit_json(
            source_copy / name, _name_or_path="secret-place/run-7", teacher="/home/secret-place/t"
        )
    (tmp_path / "cases.csv").write_text("prompt,regex\nHi,.\n")
    (tmp_path / "text.txt").write_text("A text of our own. " * 200)
    own = {"gates.cases": str(tmp_path / "cases.csv"), "gates.text": str(tmp_path / "text.txt")}
    gguf, ir = converted(tuned, "Q8_0,int8", **own).artifacts
    both = "apache-2.0-and-cc-by-nc-4.0"
    assert read_gguf(gguf.path / "tuned-Q8_0.gguf").metadata["general.license.name"] == both
    for made in (gguf, ir):
        source = json.loads((made.path / "modelkiln.json").read_text())["source"]
        assert source["license"] == "apache-2.0"
        assert source["adapter_terms"]["license"] == "cc-by-nc-4.0"
        assert ModelCard.load(made.path / "README.md").data.license_name == both
        for file in filter(lambda path: path.is_file(), made.path.rglob("*")):
            data = file.read_bytes()
            for place in ("secret-place", tmp_path, os.environ["MODELKILN_CACHE"], sys.prefix):
                assert str(place).encode() not in data, file.name
    assert (source_copy / "README.md").read_text() == card


@pytest.mark.slow
def test_a_recorded_failure_quotes_no_local_path(repository_copy):
    folder = repository_copy / "tiny/Q8_0"
    command = [sys.executable, "{artifact}/absent.py", "{port}"]
    slow = ["tensors", "tokenizer", "quality", "behaviour", "tasks"]
    with pytest.raises(modelkiln.GateError, match=r"absent\.py"):
        modelkiln.smoke(folder, settings={"gates.server_command": command, "gates.skip": slow})
    for name in ("modelkiln.json", "README.md"):
        text = (folder / name).read_text().replace("\\", "")
        assert "absent.py" in text
        assert os.environ["MODELKILN_CACHE"] not in text and sys.prefix not in text


def test_only_paths_leave_a_config():
    kept = {
        "added_tokens_decoder": {"7": {"content": "/no/think"}},
        "eos_token": "../",
        "chat_template": "/x/{{ messages }}",
        "id2label": {"0": "/Arts/Music"},
        "teacher": "acme/base",
    }
    paths = {"a": "/home/me/x", "b": "C:\\Users\\me", "c": "~/x", "d": "../x", "vocab_file": "v"}
    document = kept | paths | {"tokenizer_name": "/data/t", "vision": {"towers": ["/m/clip", "ok"]}}
    assert without_local_paths(document) == kept | {"vision": {"towers": ["ok"]}}
