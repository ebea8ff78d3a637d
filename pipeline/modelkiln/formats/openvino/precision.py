"""Checks that an IR's weights have the precision that its label claims."""

import math
import re
from collections import Counter
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.formats.openvino.ir import read_graph, type_bits
from modelkiln.recipe.openvino import QUANTS
from modelkiln.source.tensor_names import is_vision_tensor
from modelkiln_serve.common.documents import read_optional_json
from modelkiln_serve.model.files import main_ir
from modelkiln_serve.model.manifest import TensorEntry

_BITS = {"int4": 4, "int8": 8, "fp16": 16}
_IN_A_LAYER = re.compile(r"\.\d+\.")


def stated_quants(folder: Path) -> list[str]:
    graph = read_graph(main_ir(folder))
    settings = read_optional_json(folder / "openvino_config.json").get("quantization_config")
    bits = settings.get("bits") if isinstance(settings, dict) else None
    words = re.split(r"[^a-z0-9]+", f"{folder.resolve().name} {graph.compression_mode}".lower())
    return [quant for quant in QUANTS if quant in words or _BITS[quant] == bits]


def check_precision(
    quant: str, ratio: float | None, tensors: list[TensorEntry], bits: float, findings: Findings
) -> None:
    matrices = [
        t for t in tensors if not is_vision_tensor(t.name) and sum(size > 1 for size in t.shape) > 1
    ]
    # Experts that came as MXFP4 stay so under any label.
    matrices = [t for t in matrices if t.dtype != "f4e2m1"]
    weights: Counter[int | None] = Counter()
    # The embedding and the head stay in 8 bits, and in a small model they are most of it.
    for tensor in [t for t in matrices if _IN_A_LAYER.search(t.name)] or matrices:
        weights[type_bits(tensor.dtype)] += math.prod(tensor.shape)
    total = weights.total() or 1
    # Another tool's int4 may mix in any share of 8-bit layers.
    least = ratio / 2 if ratio else 0 if quant == "int4" else 0.5
    if weights[_BITS[quant]] / total <= least:
        mix = ", ".join(f"{count / total:.0%} {n}-bit" for n, count in weights.most_common())
        findings.fail(f"it is labelled {quant}, and its layers are {mix or 'absent'}")
