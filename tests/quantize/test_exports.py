"""Whole calibrated exports. Those of `TARGETS` go through every gate."""

import re
import socket
import subprocess
import time
from contextlib import suppress

import httpx
import numpy as np
import pytest

import modelkiln
from modelkiln.formats.gguf.imatrix_file import importance_for, read_imatrix, write_imatrix
from modelkiln.quantize.inputs import BUILT_IN_TOKENS
from modelkiln_serve.model.gguf_header import read_gguf
from tests.support.programs import program
from tests.support.tiny import make_tiny_model
from tests.support.verdicts import gate_of

pytestmark = pytest.mark.slow

SMALL = {"calibration": {"tokens": 1024}}
# More than the built-in text, so that the model writes some.
SAMPLED = {"calibration": {"tokens": BUILT_IN_TOKENS + 2048}}
TARGETS = {
    "gguf-size": {"format": "gguf", "quant": "auto", "max_size": "4.3MB"},
    "ir-kl": {"format": "openvino", "quant": "auto", "max_kl": 0.05},
    "npu-like": {"quant": "int4", "effort": "best", "symmetric": True, "group_size": -1} | SAMPLED,
    "awq": {"quant": "int4", "awq": True, "scale_estimation": True},
    "IQ3_XXS": {"quant": "IQ3_XXS", "effort": "best"},
    "TQ2_0": {"quant": "TQ2_0", "effort": "best"},
}


def export(source, out, targets, skip=("quality", "behaviour", "tasks"), **options):
    # A random model loses more to few bits than a trained one does.
    targets = [SMALL | {"variant": name} | keys for name, keys in targets.items()]
    targets = [t if "max_kl" in t else t | {"gates": {"max_kl": 3}} for t in targets]
    settings = {"targets": targets, "gates.skip": list(skip)}
    # Its words are in no language, so which one they are taken for is chance.
    settings |= {} if skip else {"gates.max_language_rate": 1}
    return modelkiln.export(source, out=out, settings=settings, defer_smoke=bool(skip), **options)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its down projections divide into superblocks, and its other matrices do not."""
    return make_tiny_model(tmp_path_factory.mktemp("source") / "tiny", intermediate_size=256)


@pytest.fixture(scope="module")
def imatrix(tmp_path_factory):
    return tmp_path_factory.mktemp("imatrix") / "imatrix.gguf"


@pytest.fixture(scope="module")
def made(source, imatrix, tmp_path_factory):
    targets = TARGETS | {"IQ3_XXS": TARGETS["IQ3_XXS"] | {"save_imatrix": imatrix}}
    report = export(source, tmp_path_factory.mktemp("models"), targets, skip=())
    return {artifact.variant: artifact for artifact in report.artifacts}


def gate(artifact, name):
    return next(gate for gate in artifact.gates if gate.gate == name)


def gguf_of(artifact):
    return next(artifact.path.glob("*.gguf"))


def test_every_target_passes_every_gate_and_records_no_path(made, imatrix):
    for artifact in made.values():
        assert {gate.status for gate in artifact.gates} == {"passed"}
        for file in (artifact.path / "modelkiln.json", artifact.path / "README.md"):
            assert str(imatrix.parent) not in file.read_text()


def test_a_size_budget_is_filled_with_a_mix(made):
    artifact = made["gguf-size"]
    assert 4_000_000 < gguf_of(artifact).stat().st_size <= 4_300_000
    assert len(set(gate(artifact, "tensors").figures["types"]) - {"F32"}) > 1
    assert re.search(r"take \d\.\d\dx as long as Q4_0", artifact.quantization.note)
    assert gate_of(modelkiln.validate(artifact.path), "tensors").status == "passed"


def test_a_kl_budget_passes_the_gate_in_less_than_eight_bits(made):
    quality, tensors = gate(made["ir-kl"], "quality"), gate(made["ir-kl"], "tensors")
    assert quality.figures["kl"] <= quality.figures["max_kl"] == 0.05
    assert {"u4", "u8"} <= tensors.figures["types"].keys()


def test_an_impossible_size_is_refused_with_one_that_works_and_repeats_exactly(source, tmp_path):
    target = TARGETS["gguf-size"]
    with pytest.raises(modelkiln.InputError, match="nearest possible is max_size: ") as refusal:
        export(source, tmp_path, {"a": target | {"max_size": "1MB"}})
    nearest = target | {"max_size": re.search(r"max_size: (\S+)", str(refusal.value))[1]}
    first = export(source, tmp_path, {"a": nearest}).artifacts[0]
    second = export(source, tmp_path, {"b": nearest}, reuse=False).artifacts[0]
    assert 0 <= float(nearest["max_size"][:-2]) * 1e6 - gguf_of(first).stat().st_size < 10_000
    assert gguf_of(first).read_bytes() == gguf_of(second).read_bytes()


def test_what_the_solver_leaves_to_the_stock_quantizer_is_reported(made):
    warnings = " ".join(gate(made["TQ2_0"], "tensors").warnings)
    assert re.search(
        r"stock quantizer did \d+ tensors, since the solver cannot write TQ2_0", warnings
    )
    assert "ffn_down" in warnings
    assert not gate(made["npu-like"], "tensors").warnings
    assert "stock quantizer" not in " ".join(gate(made["IQ3_XXS"], "tensors").warnings)


def test_nncfs_methods_really_ran(made):
    graph = (made["awq"].path / "openvino_model.xml").read_text()
    assert '<awq value="True"' in graph
    assert '<scale_estimation value="True"' in graph


def test_an_importance_matrix_goes_to_llama_cpp_and_comes_back(source, made, imatrix, tmp_path):
    def run(name, *arguments):
        subprocess.run([program(name), *map(str, arguments)], check=True, capture_output=True)

    model, theirs = gguf_of(made["gguf-size"]), tmp_path / "theirs.gguf"
    run(
        "llama-quantize",
        "--imatrix",
        imatrix,
        "--allow-requantize",
        model,
        tmp_path / "q",
        "IQ2_XS",
    )
    assert "IQ2_XS" in {tensor.type for tensor in read_gguf(tmp_path / "q").tensors}

    (text := tmp_path / "text").write_text(" ".join(f"{n}: {chr(0x4E00 + n)}," for n in range(200)))
    run("llama-imatrix", "-m", model, "-f", text, "-o", theirs, "-c", 128, "--no-ppl", "-t", 1)
    shapes = [{name: v.shape for name, v in read_imatrix(f).items()} for f in (imatrix, theirs)]
    assert shapes[0] == shapes[1]
    keys = {"quant": "IQ2_XS", "imatrix": theirs, "calibration": {}}
    imported = export(source, tmp_path / "models", {"imported": keys}).artifacts[0]
    assert "IQ2_XS" in gate(imported, "tensors").figures["types"]


def test_a_wrong_importance_matrix_is_refused(made, imatrix, tmp_path):
    model, path, count = gguf_of(made["gguf-size"]), tmp_path / "m.gguf", np.ones((1, 1), "f")
    for squares, message in (
        (np.ones((1, 96), "f"), "made for another model: blk.0.attn_q.weight"),
        (np.full((1, 64), np.nan, "f"), "must hold finite F32 values"),
    ):
        write_imatrix(path, {"blk.0.attn_q.weight": (squares, count)}, "test", 1, 1)
        with pytest.raises(modelkiln.InputError, match=message):
            importance_for(path, model)
    path.write_bytes(imatrix.read_bytes()[:-100])
    for file, message in (
        (path, "cut short"),
        (model, "holds no importance"),
        (path / "x", "read"),
    ):
        with pytest.raises(modelkiln.InputError, match=message):
            read_imatrix(file)


def test_the_real_llama_server_serves_a_solved_mix(made):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["-m", gguf_of(made["gguf-size"]), "--host", "127.0.0.1", "--port", port, "-t", 1]
    command = [program("llama-server"), *map(str, options)]
    request = {"prompt": "The harbour", "max_tokens": 4, "ignore_eos": True, "temperature": 0}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                assert server.poll() is None
                with suppress(httpx.TransportError):
                    url = f"http://127.0.0.1:{port}/v1/completions"
                    reply = httpx.post(url, json=request, timeout=60, trust_env=False)
                    if reply.status_code != 503:
                        break
                time.sleep(0.1)
        finally:
            server.terminate()
    assert reply.json()["usage"]["completion_tokens"] == 4
