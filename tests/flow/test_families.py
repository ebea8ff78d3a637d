"""A sample of the sweep in benchmarks/families: every gate, then logits and memory checked."""

import re
import shutil
from importlib.metadata import version

import llama_cpp
import numpy as np
import openvino_genai
import pytest
import torch
from transformers import AutoModelForCausalLM

import modelkiln
from modelkiln.formats.gguf.native_log import captured_log
from modelkiln_serve.catalog import discover
from modelkiln_serve.engines.llamacpp.loading import load_model
from modelkiln_serve.engines.openvino.batching import create_pipeline
from modelkiln_serve.engines.openvino.tokenizer import IrTokenizer
from modelkiln_serve.model.manifest import read_manifest
from tests.support.families import make_family
from tests.support.gguf_files import gguf_parts
from tests.support.logits import window_logits
from tests.support.verdicts import assert_fails, gate_of, statuses, verdict

pytestmark = pytest.mark.slow

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "attention_bias": True, "mlp_bias": True},
    "gemma3_text": {},
    "deepseek_v3": {},
    "qwen3_5_text": {},
    "mamba": {},
}
TRACED_WITH = {"gemma3_text": "5.0.0", "mamba": "5.0.0", "qwen3_5_text": "5.2.0"}


def llama_cpps_cache_bytes(spec):
    parameters = llama_cpp.llama_context_default_params()
    parameters.n_seq_max, parameters.swa_full = spec.serving.parallel, False
    parameters.n_ctx = spec.serving.context * spec.serving.parallel
    model = load_model(spec.path, "CPU")
    with captured_log() as log:
        llama_cpp.llama_free(llama_cpp.llama_init_from_model(model, parameters))
    return 2**20 * sum(map(float, re.findall(r"(?:KV|RS) buffer size = +(\S+)", "".join(log))))


def genais_cache_bytes(spec):
    # At its largest: a recurrent state is half the size on a CPU that computes in bfloat16.
    tokenizer = IrTokenizer(spec.path).genai
    pipeline = create_pipeline(spec, tokenizer, 1, INFERENCE_PRECISION_HINT="f32")
    pipeline.generate(["a"], [openvino_genai.GenerationConfig(max_new_tokens=1)])
    return pipeline.get_metrics().cache_size_in_bytes


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_in_both_formats(family, tmp_path):
    source = make_family(tmp_path / "tiny", family, **FAMILIES[family])
    targets = [{"quant": "F16"}, {"quant": "int8"}]
    report = modelkiln.export(source, out=tmp_path / "models", settings={"targets": targets})
    assert {status for n in (0, 1) for status in statuses(report, n).values()} == {"passed"}
    gguf, ir = next(report.artifacts[0].path.glob("*.gguf")), report.artifacts[1].path
    installed = version("transformers")
    assert read_manifest(ir).tools["transformers"] == TRACED_WITH.get(family, installed)

    window = np.random.default_rng(0).integers(10, 600, 160).tolist()
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    expected = model(torch.tensor([window])).logits[0].detach().numpy()
    for path, tolerance in ((gguf, 0.01), (ir, 0.1)):
        (given,) = window_logits(path, [window])
        errors = np.linalg.norm(given - expected, axis=1) / np.linalg.norm(expected, axis=1)
        # A rounding can send a token to another expert, or turn a small state's sign.
        assert (
            np.quantile(errors, 0.5 if family in ("deepseek_v3", "qwen3_5_text") else 0.9)
            < tolerance
        )

    for index, measure in enumerate((llama_cpps_cache_bytes, genais_cache_bytes)):
        (spec,) = discover(report.artifacts[index].path)
        if spec.serving.state != "ssm":
            estimate = gate_of(report, "fit", index).figures["kv_cache_bytes"]
            assert estimate == pytest.approx(measure(spec), rel=0.05)

    if family == "mamba":
        assert "INFERENCE_PRECISION_HINT" in (ir / "graph.pbtxt").read_text()

    if family == "llama":
        parts = gguf_parts(gguf)
        del parts.tensors["rope_freqs.weight"]
        result = verdict(parts.write(tmp_path / "unscaled.gguf"), "tensors", source)
        assert_fails(result, "RoPE scaling (llama3", "is lost")


@pytest.mark.parametrize("quant", ["Q8_0", "int8"])
def test_an_untrained_model_needs_no_switches(quant, tiny_source, tmp_path):
    """Its norms are all ones and its biases zeros, which a graph folds away."""
    from transformers import AutoConfig

    source = shutil.copytree(tiny_source, tmp_path / "untrained")
    config = AutoConfig.from_pretrained(source, attention_bias=True, mlp_bias=True)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(source)
    assert modelkiln.export(source, quant=quant, out=tmp_path / "models").ok


@pytest.mark.parametrize(("quant", "skip"), [("Q8_0", ["behaviour", "tasks"]), ("int8", [])])
def test_a_real_base_model_serves_completions(quant, skip, tmp_path):
    report = modelkiln.export(
        "distilbert/distilgpt2", quant=quant, out=tmp_path, settings={"gates.skip": skip}
    )
    sample = gate_of(report, "smoke").figures["samples"][0]
    assert " the " in sample["reply"]
