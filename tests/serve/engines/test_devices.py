"""GPUs, NPUs and Arm, with fakes of what the machine is asked. The engines run on the CPU."""

import os
import platform

import llama_cpp
import pytest

import modelkiln
from modelkiln.recipe.model import Target
from modelkiln.repository.consumers import render_configs
from modelkiln.repository.consumers.llama_server import preset_settings
from modelkiln.repository.consumers.ovms_graph import render_graph
from modelkiln_serve.catalog import discover
from modelkiln_serve.engines import device_memory, memory, resolve_device, support
from modelkiln_serve.engines.llamacpp.loading import load_model
from modelkiln_serve.engines.memory import fit_model, memory_budget
from modelkiln_serve.engines.openvino import batching, devices
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.shape import shape_from_config
from tests.support.artifacts import manifest_for
from tests.support.verdicts import gate_of

GIB = 2**30
LLAMA_8B = shape_from_config(
    {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    | {"max_position_embeddings": 131072}
)
INT4_BYTES = 4_700_000_000


@pytest.mark.parametrize(("build", "repacks"), [(b"AVX2 = 1", True), (b"AMX_INT8 = 1", False)])
def test_the_amx_kernels_of_a_llama_cpp_build_are_never_used(
    build, repacks, monkeypatch, tiny_repository
):
    asked = []
    monkeypatch.setattr(llama_cpp, "llama_print_system_info", lambda: build)
    monkeypatch.setattr(
        llama_cpp, "llama_model_load_from_file", lambda _, p: asked.append(p.use_extra_bufts) or 1
    )
    load_model(next(tiny_repository.rglob("*.gguf")), "CPU")
    assert asked == [repacks]


class FakeCore:
    """Two cards, behind an integrated GPU."""

    available_devices = ("CPU", "GPU.0", "GPU.1", "GPU.2", "NPU")

    def get_property(self, device, name):
        kind = "Type.INTEGRATED" if device == "GPU.0" else "Type.DISCRETE"
        size = {"GPU.0": 6, "GPU.1": 8, "GPU.2": 12}.get(device, 0) * GIB
        return {"DEVICE_TYPE": kind, "GPU_DEVICE_TOTAL_MEM_SIZE": size}.get(name, device)


@pytest.fixture
def accelerators(monkeypatch):
    monkeypatch.setattr(devices, "_core", FakeCore)
    monkeypatch.setattr(memory, "host_memory", lambda: 64 * GIB)


def fit(device, budget=None, **options):
    return fit_model("openvino", device, LLAMA_8B, INT4_BYTES, ServeOptions(**options), budget)


@pytest.mark.parametrize(
    ("asked", "real"),
    [
        ("AUTO", "GPU.1"),
        ("AUTO:NPU,CPU", "NPU"),
        ("AUTO:GPU,CPU", "GPU"),
        ("HETERO:GPU.2", "GPU.2"),
        ("HETERO:GPU.1,GPU.2", "HETERO:GPU.1,GPU.2"),
    ],
)
def test_a_device_string_becomes_the_device_that_runs(asked, real, accelerators):
    assert resolve_device("openvino", asked) == real


@pytest.mark.parametrize("device", ["GPU.1", "GPU.2"])
def test_an_8b_model_gets_its_whole_context_on_8_and_12_gib(device, accelerators):
    assert fit(device).fits and fit(device).context == 4096
    assert fit(device).figures()["working_bytes"] < 10**9 < fit("CPU").figures()["working_bytes"]


def test_headroom_goes_before_context_and_a_useless_context_fails():
    roomy = fit("CPU", 7 * GIB)
    assert (roomy.fits, roomy.context, roomy.parallel) == (True, 4096, 1)
    budget = roomy.estimate.total(512, 1)
    assert not fit("CPU", budget).fits
    assert "the largest context that fits is 512" in fit("CPU", budget).describe()
    assert fit("CPU", budget, context=512).fits


def test_an_8b_model_in_4_bits_is_served_in_8_gb():
    assert fit("CPU", context=1024, memory="8GB").fits


def test_each_kind_of_gpu_has_its_own_budget(accelerators):
    assert memory_budget("openvino", "HETERO:GPU.1,GPU.2") == 20 * GIB
    assert memory_budget("openvino", "GPU.0") == 6 * GIB
    # The server counts an integrated GPU's models against the host's memory too.
    assert device_memory("openvino", "GPU.0") is None


def test_the_npus_rules_hold_behind_auto(accelerators):
    with pytest.raises(ValueError, match="symmetric"):
        Target(device="auto:npu", symmetric=False)
    assert (fit("AUTO:NPU").context, fit("AUTO:NPU").parallel) == (1024, 1)
    graph = render_graph(manifest_for("int4", device="AUTO:NPU")).decode()
    assert 'device: "NPU"' in graph and "MAX_PROMPT_LEN" in graph


def test_a_gpu_behind_auto_gets_all_its_kv_blocks(tiny_repository, accelerators, monkeypatch):
    def given(path, tokenizer, scheduler, device, **properties):
        return device, scheduler.num_kv_blocks

    monkeypatch.setattr(batching.openvino_genai, "ContinuousBatchingPipeline", given)
    spec = discover(tiny_repository / "tiny" / "int8", device="AUTO:GPU,CPU")[0]
    tokens = spec.serving.context * spec.serving.parallel
    assert batching.create_pipeline(spec, None, None) == ("GPU", tokens // 16)


def test_what_no_machine_can_run_is_refused_before_converting(tiny_source, llava_source):
    with pytest.raises(modelkiln.InputError, match="among GPUs only"):
        modelkiln.plan(tiny_source, device="HETERO:GPU,CPU")
    with pytest.raises(modelkiln.InputError, match="not on an NPU"):
        modelkiln.plan(llava_source, device="AUTO:NPU")


def test_a_preset_pins_the_device(tmp_path):
    assert preset_settings(manifest_for())["device"] == "none"
    presets = tmp_path / "llama-server.ini"
    presets.write_bytes(render_configs(tmp_path, [manifest_for()])[presets.name])
    moved = render_configs(tmp_path, [manifest_for(device="GPU")])[presets.name].decode()
    assert "split-mode = none" in moved and "device = none" not in moved
    presets.write_text(by_hand := f"{moved}no-mmproj-offload = true\n")
    assert render_configs(tmp_path, [manifest_for(device="GPU")])[presets.name].decode() == by_hand


@pytest.mark.parametrize(("features", "batches"), [("fp asimd", False), ("fp sve sve2", True)])
def test_arm_batches_only_with_sve(features, batches, monkeypatch, tmp_path):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(support, "_CPU_INFO", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text(f"Features\t: {features}\n")
    assert (fit("CPU", 64 * GIB).parallel > 1) == batches
    assert support.why_sequential("gguf", "CPU", "chat") is None
    if not batches:
        with pytest.raises(modelkiln.MachineError, match="--format gguf"):
            support.require_support("openvino", "CPU", "vision")


ON_APPLE_SILICON = """
import platform, sys
platform.machine = lambda: "arm64"
sys.modules["modelkiln_serve.engines.openvino.batching"] = batching = type(sys)("batching")
batching.BatchingEngine = batching.batched_logprobs = None
"""


@pytest.mark.slow
def test_on_arm_auto_is_proven_on_the_cpu_one_request_at_a_time(tiny_source, tmp_path, monkeypatch):
    if any(name.startswith("GPU") for name in devices.list_devices()):
        pytest.skip("AUTO is the GPU here")
    settings = {"gates.skip": ["tensors", "tokenizer", "quality", "behaviour", "tasks"]}
    options = {"quant": "int8", "effort": "fast", "settings": settings, "out": tmp_path / "m"}
    report = modelkiln.export(tiny_source, device="AUTO", defer_smoke=True, **options)
    assert report.artifacts[0].device == "AUTO"
    (tmp_path / "sitecustomize.py").write_text(ON_APPLE_SILICON)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    report = modelkiln.smoke(tmp_path / "m")
    made, smoke = report.artifacts[0], gate_of(report, "smoke")
    assert (made.verified, made.device, smoke.device) == (True, "CPU", "CPU")
    assert "one request at a time" in smoke.message
    assert not any("regret" in warning for warning in smoke.warnings)
    assert 'device: "CPU"' in (made.path / "graph.pbtxt").read_text()
    assert "AUTO" not in (made.path / "README.md").read_text()
