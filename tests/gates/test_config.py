"""Fault A and its kin: a config that loads, and a client that gets 404."""

import json
import shutil

import pytest

import modelkiln
from tests.support.verdicts import assert_fails, gate_of, outcome, verdict

ONLY_CONFIG = {"gates.skip": ["tensors", "tokenizer", "fit"]}


def replace_in(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def foreign_repository(root, ir, graph, name="bot", folder="bot"):
    shutil.copytree(ir, root / folder)
    if graph:
        shutil.copy(graph, root / folder)
    entry = {"config": {"name": name, "base_path": folder.removesuffix("/1")}}
    (root / "config.json").write_text(json.dumps({"model_config_list": [entry]}))
    return root


@pytest.fixture
def graph(tiny_repository):
    return tiny_repository / "tiny" / "int8" / "graph.pbtxt"


def test_a_sound_foreign_repository_passes_and_serves(bare_ir, graph, tmp_path):
    root = foreign_repository(tmp_path / "ovms", bare_ir, graph)
    assert verdict(root, "config", name="bot", settings={"gates.strict": True}).status == "passed"
    assert gate_of(modelkiln.smoke(root), "smoke").status == "passed"


def test_a_classic_folder_and_a_wrong_name_are_both_named(bare_ir, tmp_path):
    root = foreign_repository(tmp_path / "ovms", bare_ir, None, folder="bot/1")
    result = verdict(root, "config", name="acme/bot")
    assert_fails(result, "version folder 1/", "graph.pbtxt", "ask for 'acme/bot'", "names it 'bot'")


def test_a_name_unlike_its_folder_is_a_warning(bare_ir, graph, tmp_path):
    root = foreign_repository(tmp_path / "ovms", bare_ir, graph, name="model")
    assert "'model'" in verdict(root, "config").warnings[0]


def test_a_config_that_the_server_would_refuse(bare_ir, graph, tmp_path):
    root = foreign_repository(tmp_path / "ovms", bare_ir, graph)
    (root / "config.json").write_text('{"mediapipe_config_list": [{"name": "bot"}]}')
    assert_fails(verdict(root, "config"), "model_config_list")
    (root / "config.json").write_text('{"model_config_list": [')
    assert_fails(verdict(root, "config"), "not valid JSON")


@pytest.mark.parametrize(
    ("file", "old", "new", "phrase"),
    [
        ("config.json", '"name": "tiny"', '"name": "tinny"', "list it as tinny"),
        ("config.json", "tiny/int8", "tiny/int9", "do not list it"),
        ("llama-server.ini", "ctx-size = 4096", "ctx-size = 512", "context 64, not 512"),
        ("llama-server.ini", "parallel", "  parallel", "cannot parse"),
        ("tiny/int8/graph.pbtxt", 'device: "CPU"', 'device: "GPU"', "names GPU, not CPU"),
        ("tiny/int8/graph.pbtxt", '"./"', '"./1"', "does not exist"),
        ("tiny/int8/graph.pbtxt", "LLM_NODE_RESOURCES", "LLM", "LLM_NODE_RESOURCES"),
        ("tiny/int8/graph.pbtxt", "node {", "node", "damaged"),
        ("tiny/Q8_0/Modelfile", "tiny-Q8_0", "other", "./other.gguf, which does not exist"),
    ],
)
def test_an_edit_to_our_configs_is_named(file, old, new, phrase, repository_copy):
    replace_in(repository_copy / file, old, new)
    report = outcome(modelkiln.validate, repository_copy, settings=ONLY_CONFIG)
    assert "failed the config gate" in report.error
    assert phrase in report.error


def test_a_classic_model_beside_ours_is_no_fault(repository_copy):
    (repository_copy / "resnet" / "1").mkdir(parents=True)
    (repository_copy / "resnet" / "1" / "model.xml").write_text("<net/>")
    classic = '"model_config_list": [{"config": {"name": "resnet"}}]'
    replace_in(repository_copy / "config.json", '"model_config_list": []', classic)
    assert len(modelkiln.validate(repository_copy, settings=ONLY_CONFIG).artifacts) == 2
