"""Checks that a GGUF's tensors have the types that its label claims."""

import math
import re
from collections import Counter
from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.common.gguf_types import FILE_TYPES, type_for_row
from modelkiln_serve.model.gguf_header import read_gguf
from modelkiln_serve.model.manifest import TensorEntry

# Every mix of llama.cpp keeps more than this share of the blocks' weights in its main type.
_LEAST_MAIN_SHARE = 0.25
_NOTABLE_FALLBACK = 0.1


def stated_quants(path: Path) -> list[str]:
    number = read_gguf(path).metadata.get("general.file_type")
    words = re.split(r"[-.]", path.stem.upper())
    return [label for label, kind in FILE_TYPES.items() if kind.number == number or label in words]


def check_precision(
    quant: str, ratio: float | None, tensors: list[TensorEntry], bits: float, findings: Findings
) -> None:
    main = FILE_TYPES[quant].main
    matrices = [t for t in tensors if len(t.shape) > 1 and t.name.startswith("blk.")]
    # Experts that came as MXFP4 stay so under any label.
    matrices = [t for t in matrices if t.dtype != "MXFP4"] if main != "MXFP4" else matrices
    weights: Counter[str] = Counter()
    as_labelled = fallen_back = 0
    for tensor in matrices:
        count, wanted = math.prod(tensor.shape), type_for_row(main, tensor.shape[-1])
        weights[tensor.dtype] += count
        as_labelled += count * (tensor.dtype == wanted)
        fallen_back += count * (wanted != main and tensor.dtype != main)
    total = weights.total() or 1
    mix = ", ".join(f"{count / total:.0%} {kind}" for kind, count in weights.most_common(4))
    if as_labelled / total < _LEAST_MAIN_SHARE:
        findings.fail(f"it is labelled {quant}, and its layers are {mix or 'absent'}")
    elif fallen_back / total > _NOTABLE_FALLBACK:
        findings.warn(
            f"rows do not divide into {main}'s blocks, so this {quant} file's layers are really "
            f"{mix}, at {bits:.2f} bits per weight overall. That is usual for a narrow model, "
            "and makes the file larger, not less accurate"
        )
