"""Precisions, and devices that are not here."""

import json
import shutil

import pytest

import modelkiln
from modelkiln.common.gguf_types import FILE_TYPES
from modelkiln.formats.gguf.quantize import quantize
from modelkiln_serve.configs.repository import configured_entries
from modelkiln_serve.engines import list_devices
from tests.support.tiny import make_tiny_model
from tests.support.verdicts import (
    NO_BEHAVIOUR,
    STATIC_GATES,
    converted,
    gate_of,
    snapshot,
    statuses,
    verdict,
)

pytestmark = pytest.mark.slow

without_an_npu = pytest.mark.skipif("NPU" in list_devices("openvino"), reason="there is an NPU")


def test_openvino_precisions(tiny_source, tmp_path):
    targets = [
        {"quant": "fp16"},
        {"quant": "int4", "symmetric": True, "group_size": 32},
        {"quant": "int4", "ratio": 0.6, "variant": "mixed"},
    ]
    report = modelkiln.export(
        tiny_source, out=tmp_path, settings=NO_BEHAVIOUR | {"targets": targets}
    )
    types = [set(gate_of(report, "tensors", n).figures["types"]) - {"f32"} for n in range(3)]
    assert types == [{"f16"}, {"i4", "u8"}, {"u4", "u8"}]
    layers = json.loads((report.artifacts[2].path / "modelkiln.json").read_text())["tensors"]
    assert {t["dtype"] for t in layers if "proj" in t["name"]} == {"u4", "u8"}


def test_every_gguf_type_that_needs_no_importance_matrix(tmp_path):
    source = make_tiny_model(
        tmp_path / "wide", hidden_size=256, intermediate_size=256, num_hidden_layers=1
    )
    floats = converted(source, "F16").artifacts[0].path / "wide-F16.gguf"
    for label, kind in FILE_TYPES.items():
        # MXFP4_MOE quantizes only experts.
        if not kind.needs_imatrix and label != "MXFP4_MOE":
            quantize(floats, tmp_path / "quantized.gguf", kind.number)
            result = verdict(
                tmp_path / "quantized.gguf", "tensors", settings={"gates.strict": True}
            )
            assert result.status == "passed", (label, result.message)
            assert kind.main in result.figures["types"]


@pytest.mark.parametrize(("format", "device"), [("openvino", "GPU.9"), ("gguf", "GPU.9")])
def test_a_missing_device_is_refused_before_the_source_is_read(format, device, tmp_path):
    with pytest.raises(modelkiln.MachineError, match=r"GPU\.9.*--defer-smoke"):
        modelkiln.export(tmp_path / "never-read", format=format, device=device, out=tmp_path)


@without_an_npu
def test_an_artifact_for_an_absent_device_stays_deferred(tiny_source, tmp_path):
    root = tmp_path / "models"
    options = {"device": "NPU", "effort": "fast", "defer_smoke": True}
    (made,) = modelkiln.export(tiny_source, out=root, **options).artifacts
    assert made.variant == "int4-npu"
    assert r"{\"MAX_PROMPT_LEN\": 512}" in (made.path / "graph.pbtxt").read_text()
    before = snapshot(root)
    with pytest.raises(modelkiln.MachineError, match="NPU"):
        modelkiln.smoke(root)
    assert snapshot(root) == before
    assert statuses(modelkiln.validate(root))["fit"] == "deferred"


def test_a_deferred_artifact_is_proven_elsewhere_without_its_source(
    source_copy, tmp_path, monkeypatch
):
    report = modelkiln.export(source_copy, quant="Q8_0", out=tmp_path / "built", defer_smoke=True)
    deferred = [gate for gate, status in statuses(report).items() if status == "deferred"]
    assert deferred == ["fit", "quality", "smoke", "behaviour", "tasks"]
    root = (tmp_path / "built").rename(tmp_path / "moved")
    shutil.rmtree(source_copy)
    monkeypatch.setenv("MODELKILN_CACHE", str(tmp_path / "other-cache"))
    assert not configured_entries(root)
    with pytest.raises(modelkiln.GateError, match="not proven"):
        modelkiln.publish(root, tmp_path / "published")

    with pytest.raises(modelkiln.GateError, match="quality"):
        modelkiln.smoke(root, settings={"gates.max_kl": 1e-9})
    assert not configured_entries(root)

    assert set(statuses(modelkiln.smoke(root)).values()) == {"passed"}
    assert [entry.names for entry in configured_entries(root)] == [["tiny:Q8_0", "tiny"]]
    assert not list(root.glob("*/*/*.npz"))
    assert modelkiln.publish(root, tmp_path / "published").ok
    assert modelkiln.validate(tmp_path / "published").ok


def test_a_gate_that_is_switched_off_says_skipped_in_the_card_too(tiny_source, tmp_path):
    settings = {"gates.skip": ["conversion", *STATIC_GATES]}
    listed = {"conversion", *STATIC_GATES} - {"ovms"}
    report = modelkiln.export(tiny_source, quant="Q8_0", out=tmp_path, settings=settings)
    assert statuses(report) == dict.fromkeys(listed, "skipped") | dict.fromkeys(
        ("smoke", "behaviour", "tasks"), "passed"
    )
    assert "switched off" in (report.artifacts[0].path / "README.md").read_text()


def test_a_changed_byte_takes_an_artifact_out_of_the_configs_until_it_is_back(repository_copy):
    folder = repository_copy / "tiny" / "Q8_0"
    data = (folder / "tiny-Q8_0.gguf").read_bytes()
    (folder / "tiny-Q8_0.gguf").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(modelkiln.GateError, match="SHA-256"):
        modelkiln.smoke(folder)
    assert [entry.format for entry in configured_entries(repository_copy)] == ["openvino"]
    (folder / "tiny-Q8_0.gguf").write_bytes(data)
    assert set(statuses(modelkiln.smoke(folder)).values()) == {"passed"}
    assert len(configured_entries(repository_copy)) == 2
