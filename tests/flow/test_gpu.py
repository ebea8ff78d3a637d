"""A GGUF on a GPU, whole and split. The GPU is llama.cpp's RPC backend, on loopback."""

import json
import subprocess
import sys

import numpy as np
import pytest

import modelkiln
from modelkiln_serve.configs.llama_server import read_presets
from modelkiln_serve.engines.memory import fit_model
from modelkiln_serve.model.files import read_facts
from modelkiln_serve.model.manifest import read_manifest
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.split import WHOLE, Split
from tests.support.rpc_gpu import rpc_gpu
from tests.support.tiny import make_tiny_model
from tests.support.verdicts import cli, cli_json

pytestmark = pytest.mark.slow

SIZES = {"context": 256, "parallel": 2}
SETTINGS = {f"serve.{key}": value for key, value in SIZES.items()}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 512}
EXPERTS |= {"norm_topk_prob": True}
# What `fit` allows for a process and its driver, none of which this device holds.
RESERVE = 155 * 10**6
# For each line of settings, it loads the model as the server does and prints some logits.
SCORE = """
import json, sys
from pathlib import Path
from modelkiln_serve.catalog import discover
from modelkiln_serve.engines import load_scorer
from modelkiln_serve.model.settings import ServeOptions
for line in sys.stdin:
    scorer, (device, keys) = None, json.loads(line)
    spec = discover(Path(sys.argv[1]), device=device, options=ServeOptions(**keys))[0]
    scorer = load_scorer(spec)
    logits = scorer.logits(list(range(300, 340)), range(39))[:, :50]
    print(json.dumps([spec.memory_bytes, logits.tolist()]), flush=True)
"""


@pytest.fixture
def gpu(tmp_path):
    with rpc_gpu(tmp_path) as started:
        yield started


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Its folder, after an export on a machine with no GPU."""
    folder = tmp_path_factory.mktemp("mixture")
    source = make_tiny_model(
        folder / "moe", "qwen3_moe", num_hidden_layers=4, head_dim=32, **EXPERTS
    )
    settings = SETTINGS | {"serve.gpu_layers": "auto"}
    options = {"quant": "Q8_0", "device": "GPU", "defer_smoke": True, "out": folder / "models"}
    return modelkiln.export(source, settings=settings, **options).artifacts[0].path


def assert_proven(folder, split, memory):
    manifest = read_manifest(folder)
    assert manifest.verified
    assert {gate.device for gate in map(manifest.gate, ("fit", "quality", "smoke"))} == {"GPU"}
    assert manifest.gate("behaviour").status == manifest.gate("tasks").status == "passed"
    for settings in (dict(manifest.serving), manifest.gate("quality").figures):
        assert Split(settings["gpu_layers"], settings["cpu_expert_layers"]) == split
    entries = read_presets(folder.parents[1] / "llama-server.ini")
    assert [entry.split for entry in entries if entry.path.parent == folder] == [split]
    assert memory.peak > 0
    return manifest


def test_an_export_passes_every_gate_whole_and_split(gpu, tiny_source, tmp_path):
    memory, env = gpu
    whole = {"quant": "Q8_0", "device": "GPU", "variant": "whole"}
    targets = [whole, whole | {"variant": "split", "serve": {"gpu_layers": 2}}]
    recipe = {"source": str(tiny_source), "serve": SIZES, "targets": targets}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    code, report = cli_json("export", "recipe.yaml", cwd=tmp_path, env=env)
    assert code == 0, report
    for variant, split in (("whole", WHOLE), ("split", Split(2))):
        manifest = assert_proven(tmp_path / "models/tiny" / variant, split, memory)
        assert manifest.gate("conversion").device == "GPU"
    assert "PARAMETER num_gpu 2\n" in (tmp_path / "models/tiny/split/Modelfile").read_text()


def test_a_mixture_that_is_too_large_leaves_experts_on_the_cpu(gpu, mixture):
    memory, env = gpu
    facts = read_facts("gguf", next(mixture.glob("*.gguf")))
    options = ServeOptions(**SIZES, cpu_expert_layers=2, memory="1GB")
    needed = fit_model("gguf", "GPU", facts.shape, facts.weight_bytes, options).device_bytes
    memory.total = needed * 5 // 4 + 1000  # A fifth of a small GPU is left free.
    code, report = cli_json("smoke", mixture, env=env)
    assert code == 0, report
    assert_proven(mixture, Split(None, 2), memory)
    # No two gates had it loaded at once.
    assert memory.peak < needed - RESERVE

    memory.total = needed
    refused = cli("serve", mixture, "--set", "serve.gpu_layers=all", env=env, timeout=120)
    assert refused.returncode == 3
    assert "it fits with serve.gpu_layers auto" in refused.stderr


def test_each_split_frees_what_fit_says_and_computes_the_same(gpu, mixture):
    memory, env = gpu
    command = [sys.executable, "-c", SCORE, mixture]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=env, **pipes) as child:

        def load(device, **keys):
            print(json.dumps([device, keys]), file=child.stdin, flush=True)
            counted, logits = json.loads(child.stdout.readline())
            return counted, memory.used, np.array(logits)

        _, held, expected = load("CPU")
        assert held == 0
        counted, held, _ = load("GPU", context=512, parallel=256)
        assert held < counted - RESERVE < 1.5 * held
        counted, held = [], []
        for layers, experts in (("all", 0), ("all", 1), ("all", 4), (4, 0), (2, 0), (2, 4)):
            *sizes, logits = load("GPU", gpu_layers=layers, cpu_expert_layers=experts)
            assert np.median(abs(logits - expected)) < 0.05 * expected.std()
            counted.append(sizes[0] - RESERVE)
            held.append(sizes[1])
    assert all(np.greater(counted, held))
    assert max(held[1:]) < held[0]
    promised, freed = np.subtract(counted[1], counted[2:]), np.subtract(held[1], held[2:])
    assert freed[0] == pytest.approx(promised[0], rel=0.01)
    # A whole layer can take some working memory with it.
    assert all(freed[1:] >= promised[1:]) and all(freed[1:] < promised[1:] + 2 * 10**6)
