"""Every way that a checkpoint is broken is refused before conversion, and no healthy one is."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import modelkiln
from tests.support.tiny import edit_json, edit_weights, make_tiny_model
from tests.support.verdicts import NO_BEHAVIOUR, converted, gate_of, statuses, verdict

pytestmark = pytest.mark.slow

DOWN = "model.layers.1.mlp.down_proj.weight"
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    places = {
        name: f"model-0000{1 + ('.1.' in name)}-of-00002.safetensors" for name in sorted(tensors)
    }
    for file in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()


def pickle_weights(folder, **extra):
    torch.save(load_file(folder / "model.safetensors") | extra, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


def add_token(folder):
    document = json.loads((folder / "tokenizer.json").read_text())
    document["added_tokens"].append(document["added_tokens"][0] | {"id": 49152, "content": "<new>"})
    (folder / "tokenizer.json").write_text(json.dumps(document))


def only_an_adapter(folder):
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "acme/base"}')


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def weights(change):
    return lambda folder: edit_weights(folder, change)


FAULTS = {
    "lfs pointer": (
        lambda f: (f / "model.safetensors").write_text(LFS_POINTER),
        ["model.safetensors", "git lfs pull"],
    ),
    "lfs pointer for the tokenizer": (
        lambda f: (f / "tokenizer.json").write_text(LFS_POINTER),
        ["tokenizer.json", "git lfs pull"],
    ),
    "cut short": (
        lambda f: os.truncate(f / "model.safetensors", 3_000_000),
        ["model.safetensors is cut short", "download"],
    ),
    "huge header": (
        lambda f: (f / "model.safetensors").write_bytes((2**60).to_bytes(8, "little") + b"{}"),
        [f"claims {2**60} bytes"],
    ),
    "shard missing": (
        lambda f: (shard(f), (f / "model-00002-of-00002.safetensors").unlink()),
        ["missing: model-00002-of-00002.safetensors"],
    ),
    "one layer more": (config(num_hidden_layers=3), ["lacks", "model.layers.2."]),
    "one layer fewer": (config(num_hidden_layers=1), ["no place for", "model.layers.1."]),
    "another width": (config(intermediate_size=256), ["has shape", "implies [256, 64]"]),
    "tensor deleted": (weights(lambda t: t.pop(DOWN)), ["lacks " + DOWN]),
    "biases that the config denies": (
        weights(lambda t: t.update({DOWN.replace("weight", "bias"): torch.ones(64)})),
        ["no place for", "down_proj.bias"],
    ),
    "untied with no head": (
        config(tie_word_embeddings=False),
        ["lm_head.weight", "tie_word_embeddings"],
    ),
    "nan": (weights(lambda t: t[DOWN][3, 5:6].fill_(float("nan"))), ["NaN", DOWN]),
    "beyond f16": (weights(lambda t: t[DOWN][3, 5:6].fill_(1e6)), ["f16's range", DOWN]),
    "tokens added": (add_token, ["49153 tokens", "resize_token_embeddings"]),
    "no tokenizer": (lambda f: (f / "tokenizer.json").unlink(), ["no tokenizer.json"]),
    "broken template": (
        lambda f: (f / "chat_template.jinja").write_text("{% for m in messages %}"),
        ["chat template cannot render"],
    ),
    "quantized without saying": (
        weights(lambda t: t.update({DOWN: t[DOWN].to(torch.int8)})),
        [DOWN, "already quantized"],
    ),
    "only an adapter": (only_an_adapter, ["adapter", "acme/base"]),
    "pickle that needs code": (
        lambda f: pickle_weights(f, hook=shutil.which),
        ["pytorch_model.bin", "trust_remote_code"],
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_source_is_refused(fault, source_copy, tmp_path):
    plant, phrases = FAULTS[fault]
    plant(source_copy)
    with pytest.raises(modelkiln.InputError) as caught:
        modelkiln.export(source_copy, format="gguf", out=tmp_path / "models")
    result = gate_of(caught.value.report, "source")
    assert result.status == "failed"
    assert all(phrase in result.message for phrase in phrases), result.message
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("changes", "phrases"),
    [
        ({"model_type": "kilnformer"}, ["transformers 5.", "'kilnformer'", "neither format"]),
        ({"model_type": "kilnformer", "auto_map": {"a": "b"}}, ["trust_remote_code"]),
        ({"architectures": ["LlamaForTokenClassification"]}, ["neither format"]),
    ],
)
def test_an_unknown_architecture_is_refused_from_its_config(changes, phrases, source_copy):
    edit_json(source_copy / "config.json", **changes)
    with pytest.raises(modelkiln.InputError) as caught:
        modelkiln.plan(source_copy)
    assert all(phrase in str(caught.value) for phrase in phrases), caught.value


def test_a_refusal_says_that_the_other_format_can_take_it(tmp_path):
    source = make_tiny_model(tmp_path / "opt", "opt", ffn_dim=128, word_embed_proj_dim=64)
    with pytest.raises(modelkiln.InputError, match=r"0\.3\.38.*OPTForCausalLM.*openvino can take"):
        modelkiln.plan(source, format="gguf")


def template_of(folder):
    template = json.loads((folder / "tokenizer_config.json").read_text())["chat_template"]
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    return template


def as_windows_saves_it(folder):
    (folder / "chat_template.jinja").write_text(template_of(folder))
    for file in [*folder.glob("*config.json"), folder / "chat_template.jinja"]:
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))


def symlinked(folder):
    blobs = folder.with_name("blobs")
    folder.rename(blobs)
    folder.mkdir()
    for number, file in enumerate(list(blobs.iterdir())):
        (folder / file.name).symlink_to(file.rename(blobs / str(number)))


CONTROLS = {
    "template in a jinja file": lambda f: (f / "chat_template.jinja").write_text(template_of(f)),
    "template in a json file": lambda f: (f / "chat_template.json").write_text(
        json.dumps({"chat_template": template_of(f)})
    ),
    "template in a named list": lambda f: edit_json(
        f / "tokenizer_config.json",
        chat_template=[{"name": "default", "template": template_of(f)}],
    ),
    "bom and crlf": as_windows_saves_it,
    "symlinked snapshot": symlinked,
    "stray buffers in a pickle": lambda f: pickle_weights(
        f, **{"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    ),
}


@pytest.mark.parametrize("control", CONTROLS)
def test_a_healthy_source_exports_as_the_clean_one_does(control, source_copy, tiny_gguf, tmp_path):
    CONTROLS[control](source_copy)
    settings = NO_BEHAVIOUR | {"gates.strict": True}
    report = modelkiln.export(source_copy, quant="Q8_0", out=tmp_path / "models", settings=settings)
    assert {gate for gate, state in statuses(report).items() if state != "passed"} == {
        "behaviour",
        "tasks",
    }
    assert verdict(tiny_gguf, "tokenizer", source_copy).status == "passed"


def test_old_shards_are_ignored_with_a_notice(source_copy):
    shard(source_copy)
    save_file({DOWN: torch.zeros(1)}, source_copy / "model-00001-of-00003.safetensors")
    report = converted(source_copy)
    assert "model-00001-of-00003.safetensors" in gate_of(report, "source").warnings[0]


@pytest.mark.parametrize("quant", ["Q8_0", "int8"])
def test_a_padded_base_model_in_an_awkward_path_serves_completions(quant, tmp_path):
    source = make_tiny_model(tmp_path / "mes modèles" / "petit modèle", vocab_size=49216)
    template_of(source)
    report = modelkiln.export(source, quant=quant, out=tmp_path / "dépôt à moi")
    assert report.artifacts[0].name == "petit-modèle"
    assert set(statuses(report).values()) == {"passed"}
    assert (
        json.loads((report.artifacts[0].path / "modelkiln.json").read_text())["task"]
        == "completion"
    )


@pytest.mark.parametrize("quant", ["Q8_0", "int8"])
def test_an_end_of_turn_that_is_no_stop_token_is_added(quant, source_copy):
    # Token 3 is a marker that no runtime takes for a stop by its name.
    template = template_of(source_copy).replace("<|im_end|>", "<repo_name>")
    (source_copy / "chat_template.jinja").write_text(template)
    report = converted(source_copy, quant)
    assert "<repo_name>" in gate_of(report, "source").warnings[0]
    # The tokenizer gate asks the runtime itself, which knows nothing of the manifest.
    assert gate_of(report, "tokenizer").status == "passed"


def test_an_unrecognised_tokenizer_needs_an_override_that_matches(source_copy):
    document = json.loads((source_copy / "tokenizer.json").read_text())
    vocabulary = document["model"]["vocab"]
    vocabulary["3"], vocabulary["4"] = vocabulary["4"], vocabulary["3"]
    (source_copy / "tokenizer.json").write_text(json.dumps(document))

    def export(**settings):
        return converted(source_copy, **{f"targets.0.{k}": value for k, value in settings.items()})

    with pytest.raises(modelkiln.InputError, match=r"does not recognise.*pre_tokenizer"):
        export()
    with pytest.raises(modelkiln.GateError, match="failed the tokenizer gate"):
        export(pre_tokenizer="llama-bpe")
    assert export(pre_tokenizer="smollm").ok
