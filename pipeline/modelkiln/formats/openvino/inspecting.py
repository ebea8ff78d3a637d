"""Lists how an IR is read, and how OpenVINO is asked about it."""

import re
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.formats.inspecting import Inspector, RuntimeInfo
from modelkiln.formats.openvino import comparison, jobs, layout, precision, releases, weights
from modelkiln.formats.openvino.ir import read_graph
from modelkiln_serve.model.device import Device
from modelkiln_serve.model.files import main_ir, model_irs, read_facts
from modelkiln_serve.model.manifest import TensorEntry


def _inventory(path: Path) -> list[TensorEntry]:
    main, *others = model_irs(path)
    return weights.inventory(read_graph(main)) + [
        tensor.model_copy(update={"name": f"{xml.stem}/{tensor.name}"})
        for xml in others
        for tensor in weights.inventory(read_graph(xml))
    ]


def _check_layer_count(path: Path, findings: Findings) -> None:
    stated = read_facts("openvino", path).shape.layers
    tensors = weights.inventory(read_graph(main_ir(path)))
    layers = {index[1] for t in tensors if (index := re.search(r"\.(\d+)\.", t.name))}
    if layers and len(layers) != stated:
        findings.fail(f"config.json has {stated} layers, and the IR has {len(layers)}")


INSPECTOR = Inspector(
    inventory=_inventory,
    stated_quants=precision.stated_quants,
    samples=comparison.samples,
    check_layout=layout.check_layout,
    check_structure=_check_layer_count,
    check_precision=precision.check_precision,
    check_against_source=comparison.check_against_source,
    oldest_release=releases.oldest_release,
)
RUNTIME = RuntimeInfo(
    packages=("openvino", "openvino-genai", "openvino-tokenizers"),
    inspect=jobs.runtime.inspect,
    describe=jobs.runtime.describe_runtime,
    ovms_encoder=jobs.ovms_encoder.OvmsEncoder,
    logits_device=lambda device: "CPU" if Device.parse(device).is_npu else device,
)
