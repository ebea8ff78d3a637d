"""Adapters, split output, and the recipe's own template and stop tokens."""

import json

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import modelkiln
from modelkiln.formats.gguf.logits import window_logits
from modelkiln_serve.chat.template import render_chat
from modelkiln_serve.engines import load_tokenizer
from tests.support.tiny import edit_json
from tests.support.verdicts import NO_BEHAVIOUR

pytestmark = pytest.mark.slow

WINDOW = [1, 504, 2000, 49151, 17, 300]


def make_adapter(base, folder, added=(), **options):
    """Returns the logits that PEFT itself gives, unmerged."""
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    if added:
        tokenizer = AutoTokenizer.from_pretrained(base)
        tokenizer.add_tokens(list(added), special_tokens=True)
        tokenizer.save_pretrained(folder)
        model.resize_token_embeddings(len(tokenizer))
    config = LoraConfig(target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", **options)
    adapted = get_peft_model(model, config).eval()
    with torch.no_grad():
        for parameter in (p for p in adapted.parameters() if p.requires_grad):
            parameter.add_(torch.randn_like(parameter) * 0.1)
        adapted.save_pretrained(folder)
        return adapted(torch.tensor([WINDOW])).logits[0].numpy()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"added": ["<tool>"]},
        {"added": ["<tool>"], "modules_to_save": ["embed_tokens", "lm_head"]},
    ],
    ids=["plain", "added tokens", "saved modules"],
)
def test_an_adapter_is_merged_into_its_base(options, tiny_source, tmp_path):
    expected = make_adapter(tiny_source, tmp_path / "tuned", **options)
    made = modelkiln.export(
        tmp_path / "tuned", quant="F16", out=tmp_path / "models", settings=NO_BEHAVIOUR
    ).artifacts[0]
    assert made.name == "tuned"
    assert json.loads((made.path / "modelkiln.json").read_text())["source"]["adapter"] == "tuned"
    (given,) = window_logits(made.path / "tuned-F16.gguf", "CPU", [WINDOW])
    assert np.linalg.norm(given - expected) < 0.02 * np.linalg.norm(expected)
    ids = load_tokenizer("gguf", made.path / "tuned-F16.gguf").encode("<tool>", add_special=False)
    assert (ids == [49152]) == ("added" in options)


def test_the_recipe_names_the_base_of_an_adapter(tiny_source, tmp_path):
    make_adapter(tiny_source, tmp_path / "tuned", added=["<tool>"], modules_to_save=["lm_head"])
    edit_json(
        tmp_path / "tuned" / "adapter_config.json", base_model_name_or_path="/trained/elsewhere"
    )
    with pytest.raises(modelkiln.InputError, match=r"base /trained/elsewhere.*source\.adapter"):
        modelkiln.plan(tmp_path / "tuned")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(json.dumps({"source": {"model": str(tiny_source), "adapter": "tuned"}}))
    assert modelkiln.export(recipe, quant="int8", out=tmp_path / "models", settings=NO_BEHAVIOUR).ok


@pytest.mark.parametrize(
    ("old", "new", "phrase"), [(".1.", ".7.", "no place"), (".1.", None, "lacks")]
)
def test_an_adapter_that_does_not_match_is_refused(old, new, phrase, tiny_source, tmp_path):
    make_adapter(tiny_source, tmp_path / "tuned")
    file = tmp_path / "tuned" / "adapter_model.safetensors"
    kept = {name: t.clone() for name, t in load_file(file).items() if new or old not in name}
    save_file({name.replace(old, new or old): tensor for name, tensor in kept.items()}, file)
    with pytest.raises(modelkiln.InputError, match=phrase):
        modelkiln.export(tmp_path / "tuned", format="gguf", out=tmp_path / "models")


def test_a_large_gguf_is_split(tiny_source, tmp_path):
    settings = {"targets.0.split_size": "3400kB"}
    made = modelkiln.export(tiny_source, quant="Q8_0", out=tmp_path, settings=settings).artifacts[0]
    parts = sorted(made.path.glob("*.gguf"))
    assert len(parts) > 1
    assert parts[0].name == f"tiny-Q8_0-00001-of-{len(parts):05}.gguf"
    assert all(part.stat().st_size <= 3_400_000 for part in parts)
    assert all(part.name in (made.path / "Modelfile").read_text() for part in parts)
    assert modelkiln.validate(tmp_path).ok


def test_the_recipe_overrides_the_template_and_the_stop_tokens(tiny_source, tmp_path):
    (tmp_path / "mine.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    recipe = {
        "source": str(tiny_source),
        "chat_template": "mine.jinja",
        "stop_tokens": ["<repo_name>"],
    }
    file = tmp_path / "recipe.yaml"
    file.write_text(json.dumps(recipe | {"targets": [{"quant": "Q8_0"}, {"quant": "int8"}]}))
    gguf, ir = modelkiln.export(file, out=tmp_path / "models", settings=NO_BEHAVIOUR).artifacts
    for format, path in (("gguf", gguf.path / "tiny-Q8_0.gguf"), ("openvino", ir.path)):
        vocabulary = load_tokenizer(format, path)
        assert render_chat(vocabulary, [{"role": "user", "content": "a"}]) == "[a]"
        assert 3 in vocabulary.stop_ids
    with pytest.raises(modelkiln.InputError, match="'two words' is not one token"):
        modelkiln.plan(file, settings={"stop_tokens": ["two words"]})
