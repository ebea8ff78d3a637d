"""`serve.gpu_layers`: how a split is chosen, counted, refused and written into each config."""

import pytest

import modelkiln
from modelkiln.common.findings import Findings
from modelkiln.kubernetes.options import DeployOptions
from modelkiln.kubernetes.resources import server_resources
from modelkiln.kubernetes.servers import SERVERS
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.repository.consumers import render_configs
from modelkiln.repository.consumers.llama_server import llama_server_flags
from modelkiln.repository.consumers.ollama import Ollama, render_modelfile
from modelkiln_serve.api.residency import Residency, over_budget
from modelkiln_serve.catalog import discover
from modelkiln_serve.configs.llama_server import read_presets
from modelkiln_serve.engines import memory
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.model.manifest import GateResult
from modelkiln_serve.model.settings import ServeOptions, Serving
from modelkiln_serve.model.shape import shape_from_config
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.split import WHOLE, Split
from tests.support.artifacts import manifest_for
from tests.support.verdicts import assert_fails, verdict

GB = 10**9
DENSE = {"num_hidden_layers": 48, "hidden_size": 2048, "intermediate_size": 98304}
DENSE |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
DENSE |= {"vocab_size": 151936, "max_position_embeddings": 32768}
MIXTURE = DENSE | {"intermediate_size": 6144, "num_experts": 128, "moe_intermediate_size": 768}
PRESETS = "llama-server.ini"


@pytest.fixture(autouse=True)
def host(monkeypatch):
    monkeypatch.setattr(memory, "host_memory", lambda: 32 * GB)


def fit(config, weights=18 * GB, format="gguf", **options):
    options = ServeOptions(**{"memory": "8GB"} | options)
    return fit_model(format, "GPU", shape_from_config(config), weights, options)


def on_gpu(*split):
    serving = Serving(context=512, parallel=2, **Split(*split)._asdict())
    return manifest_for(device="GPU", serving=serving)


def test_auto_keeps_as_many_layers_as_fit():
    chosen = fit(DENSE, gpu_layers="auto")
    layers, experts = chosen.estimate.split
    assert chosen.fits and (chosen.context, experts) == (4096, 0)
    assert not fit(DENSE, gpu_layers=layers + 1, context=4096).fits
    assert chosen.total_bytes < chosen.device_bytes + chosen.host_bytes < chosen.total_bytes + GB


def test_experts_leave_before_any_layer_does():
    layers, experts = fit(MIXTURE, gpu_layers="auto").estimate.split
    assert layers is None and 0 < experts < 48
    assert not fit(MIXTURE, cpu_expert_layers=experts - 1, context=4096).fits
    small = fit(MIXTURE, gpu_layers="auto", memory="1GB")
    assert small.fits and small.estimate.split.cpu_expert_layers == 48
    assert 1 < small.estimate.split.gpu_layers < 48


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (DENSE, {"gpu_layers": "auto", "memory": "24GB"}, WHOLE),
        (DENSE, {"gpu_layers": 49}, WHOLE),
        (DENSE, {"gpu_layers": 10, "cpu_expert_layers": 99}, Split(10)),
        (MIXTURE, {"gpu_layers": 10}, Split(10)),
        (MIXTURE, {"gpu_layers": 40, "memory": "1.3GB"}, Split(40, 48)),
        (MIXTURE, {"cpu_expert_layers": 999}, Split(None, 48)),
        (MIXTURE, {"gpu_layers": "all"}, WHOLE),
    ],
)
def test_what_is_set_is_kept(config, options, expected):
    assert fit(config, **options).estimate.split == expected


def test_a_model_that_is_too_large_is_told_the_remedy():
    assert not (whole := fit(MIXTURE)).fits
    assert "serve.gpu_layers auto, which at this context puts all 49 layers" in whole.describe()
    assert "a GGUF could be split" in fit(MIXTURE, format="openvino").describe()


def test_the_hosts_side_must_fit_too():
    large = fit(DENSE, 60 * GB, gpu_layers="auto")
    assert not large.fits and large.device_bytes < 8 * GB
    assert "over the budget of 32.0 GB on the host" in large.describe()
    assert "no split with the CPU" in fit(DENSE, 60 * GB).describe()
    # Another machine's host is unknown.
    options = ServeOptions(gpu_layers="auto")
    assert fit_model("gguf", "GPU", shape_from_config(DENSE), 60 * GB, options, 8 * GB).fits


@pytest.mark.parametrize(("own_memory", "fits"), [(16 * GB, True), (None, False)])
def test_an_integrated_gpu_adds_no_memory(own_memory, fits, monkeypatch):
    monkeypatch.setattr(memory, "device_memory", lambda *_: own_memory)
    monkeypatch.setattr(memory, "memory_limit", lambda *_: 16 * GB)
    assert fit(DENSE, 40 * GB, gpu_layers="auto", memory=None).fits == fits


def test_the_server_counts_a_split_model_against_both_memories():
    class Loaded:
        def __init__(self, device, **sizes):
            place = {"names": ["m"], "format": "gguf", "path": "m", "device": device}
            self.spec = ModelSpec(**place, serving=Serving(context=64, parallel=1), **sizes)

    split = Loaded("GPU", memory_bytes=3, host_bytes=7, device_bytes=8)
    assert over_budget(split.spec, 6) and not over_budget(split.spec, 7)
    assert Residency(10).fit_together(split, Loaded("CPU", memory_bytes=3))
    assert not Residency(10).fit_together(Loaded("CPU", memory_bytes=4), split)
    assert not Residency(10).fit_together(split, split)
    assert not Residency(99).fit_together(split, split, split)


@pytest.mark.parametrize(
    ("flags", "value", "message"),
    [
        ({"format": "gguf"}, "auto", "not one on the device CPU"),
        ({"format": "openvino", "device": "GPU"}, 8, "not a model of the format openvino"),
        ({"format": "gguf", "device": "GPU"}, 0, "for none, use the device CPU"),
        *(({"format": "gguf", "device": "GPU"}, bad, "all, auto or") for bad in (-1, 0.5, True)),
    ],
)
def test_a_recipe_is_refused_where_the_key_means_nothing(flags, value, message):
    with pytest.raises(modelkiln.InputError, match=rf"serve\.gpu_layers: .*{message}"):
        load_recipe("a/b", Overrides(**flags, settings={"serve.gpu_layers": value}))


def test_so_are_the_commands_that_take_a_finished_model(tiny_gguf):
    with pytest.raises(modelkiln.InputError, match=r"serve\.gpu_layers cannot be set"):
        discover(tiny_gguf, options=ServeOptions(gpu_layers=1))
    with pytest.raises(modelkiln.InputError, match=r"serve\.gpu_layers cannot be set"):
        modelkiln.validate(tiny_gguf, settings={"serve.gpu_layers": 1})


def test_presets_carry_a_split_and_lose_it_again(tmp_path):
    presets = tmp_path / PRESETS
    for split in (Split(20, 30), Split(None, 3), Split(5), WHOLE):
        presets.write_bytes(render_configs(tmp_path, [on_gpu(*split)])[PRESETS])
        assert read_presets(presets)[0].split == split
    presets.write_text(by_hand := f"{presets.read_text()}n-cpu-moe = 7\n")
    assert render_configs(tmp_path, [on_gpu()])[PRESETS].decode() == by_hand


def test_only_a_downloaders_command_leaves_the_split_out():
    assert "--n-gpu-layers 20 --n-cpu-moe 30" in " ".join(llama_server_flags(on_gpu(20, 30)))
    assert "--n-cpu-moe" not in llama_server_flags(on_gpu(20, 30), any_device=True)


def test_a_pod_gets_the_split_and_must_hold_the_hosts_side():
    manifest = on_gpu(20, 30)
    figures = {"total_bytes": 18 * GB, "host_bytes": 11 * GB}
    manifest.gates.append(GateResult(gate="fit", status="passed", message="", figures=figures))
    options = DeployOptions.model_construct(server="llama-server", server_image="i", memory=12 * GB)
    arguments = SERVERS["llama-server"](manifest, options, 2).arguments
    assert "--n-gpu-layers 20 --n-cpu-moe 30" in " ".join(arguments)
    assert server_resources(manifest, options)["limits"]["nvidia.com/gpu"] == "1"
    with pytest.raises(modelkiln.InputError, match=r"needs 11\.0 GB"):
        server_resources(manifest, options.model_copy(update={"memory": 10 * GB}))


def test_ollama_gets_layers_and_fits_a_mixture_itself(tmp_path):
    assert b"PARAMETER num_gpu 20\n" in render_modelfile(on_gpu(20))
    (tmp_path / "Modelfile").write_bytes(render_modelfile(on_gpu(20, 30)))
    Ollama().check_artifact_files(tmp_path, on_gpu(20), findings := Findings())
    assert "the Modelfile does not set num_gpu 20" in findings.problems


def test_a_config_with_another_split_fails(repository_copy):
    presets = repository_copy / PRESETS
    edited = presets.read_text().replace("n-gpu-layers = 0\ndevice = none", "n-gpu-layers = 1")
    presets.write_text(edited)
    result = verdict(repository_copy / "tiny" / "Q8_0", "config")
    assert_fails(result, "gpu_layers 1, and it was proven with all")
