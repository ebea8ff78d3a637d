"""Fault E: a KV cache that does not fit is said beforehand, with what would."""

import re

import pytest

import modelkiln
from modelkiln_serve.common.host_memory import container_limit
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.shape import shape_from_config
from tests.support.tiny import SMOL
from tests.support.verdicts import assert_fails, verdict

CONFIG = {
    "num_hidden_layers": 12,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "vocab_size": 1000,
    "max_position_embeddings": 32768,
}


def fit(format="gguf", config=None, **options):
    shape = shape_from_config(CONFIG | (config or {}))
    return fit_model(format, "CPU", shape, 10**8, ServeOptions(**{"memory": "64GB"} | options))


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, 12 * 2 * 16 * 64 * 2),
        ({"num_key_value_heads": 4}, 12 * 2 * 4 * 64 * 2),
        ({"num_key_value_heads": 4, "head_dim": 256}, 12 * 2 * 4 * 256 * 2),
    ],
)
def test_kv_bytes_per_token(config, expected):
    assert fit(config=config).estimate.kv_bytes_per_token == expected
    assert fit("openvino", config).estimate.kv_bytes_per_token == expected


def test_an_irs_own_cache_precision_counts(bare_ir):
    wide = verdict(bare_ir, "fit").figures["kv_bytes_per_token"]
    xml = bare_ir / "openvino_model.xml"
    xml.write_text(xml.read_text().replace("KV_CACHE_PRECISION", "UNSET"))
    assert 0.5 < verdict(bare_ir, "fit").figures["kv_bytes_per_token"] / wide < 0.7


def test_sliding_windows_shrink_only_llama_cpps_cache():
    windowed = {"sliding_window": 512, "layer_types": ["sliding_attention"] * 9 + ["full"] * 3}
    for format, share in (("gguf", (3 + 9 / 8) / 12), ("openvino", 1)):
        sizes = [fit(format, config, context=8192).kv_cache_bytes for config in (windowed, None)]
        assert sizes[0] == sizes[1] * share


@pytest.mark.parametrize("format", ["gguf", "openvino"])
def test_the_largest_settings_fit_and_the_next_do_not(format):
    figures = fit(format, memory="2GB", context=4096, parallel=4).figures()
    context, parallel = figures["largest_context"], figures["largest_parallel"]
    assert fit(format, memory="2GB", context=context, parallel=4).fits
    assert not fit(format, memory="2GB", context=context + 64, parallel=4).fits
    assert fit(format, memory="2GB", context=4096, parallel=parallel).fits
    assert not fit(format, memory="2GB", context=4096, parallel=parallel + 1).fits


def test_unset_concurrency_keeps_the_cache_in_proportion_to_the_model():
    unasked = fit_model("gguf", "CPU", shape_from_config(CONFIG), 10**8, ServeOptions(), 64 * 10**9)
    assert 2 <= unasked.parallel < 8
    assert unasked.kv_cache_bytes <= 1.15e9


def test_unset_settings_give_way_concurrency_first():
    roomy, tight, tiny = fit(), fit(memory="1GB"), fit(memory="400MB")
    assert (roomy.context, roomy.parallel) == (4096, 8)
    assert tight.context == 4096
    assert 1 <= tight.parallel < 8
    assert tiny.context < 4096
    assert tight.fits
    assert tiny.fits


@pytest.mark.parametrize("verb", [modelkiln.plan, modelkiln.export])
def test_a_context_that_cannot_fit_is_refused_with_one_that_can(verb, tmp_path):
    settings = {"serve.context": 8192, "serve.parallel": 4, "serve.memory": "900MB"}
    options = {"format": "gguf", "out": tmp_path / "models"}
    with pytest.raises(modelkiln.MachineError, match=r"serve\.parallel \d") as caught:
        verb(SMOL, settings=settings, **options)
    largest = re.search(r"largest context that fits is (\d+)", str(caught.value))[1]
    assert modelkiln.plan(SMOL, settings=settings | {"serve.context": largest}, **options).ok
    assert not (tmp_path / "models").exists()


def test_a_context_beyond_the_model_is_refused(tiny_source):
    with pytest.raises(modelkiln.InputError, match="trained for 512"):
        modelkiln.plan(tiny_source, format="gguf", settings={"serve.context": 1024})


def test_the_gate_fails_over_the_budget(tiny_gguf):
    assert_fails(verdict(tiny_gguf, "fit", settings={"serve.memory": "20MB"}), "no context fits")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "700", "memory.max": "900"}),
        ("4:memory:/docker/x\n3:cpu:/", {"memory/memory.limit_in_bytes": "700"}),
    ],
)
def test_container_limits(membership, files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert container_limit(tmp_path) == 700
