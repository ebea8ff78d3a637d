"""A job: compresses an IR's weights with NNCF."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nncf
import numpy as np
import openvino
from openvino import opset13

from modelkiln.common.allocator import release_large_blocks
from modelkiln.formats.openvino.spill import Spill
from modelkiln.quantize.inputs import Windows
from modelkiln.recipe.model import Target
from modelkiln_serve.engines.openvino.graph import decoder_inputs

_SMALLEST_SPILLED_BYTES = 1024


def _dataset(model: Any, windows: Windows) -> Any:
    wanted = {name for port in model.inputs for name in port.names}

    def inputs(window: list[int]) -> dict[str, Any]:
        return {name: value for name, value in decoder_inputs(window).items() if name in wanted}

    return nncf.Dataset(windows, inputs)


@contextmanager
def _constants_mapped(scratch: Path) -> Iterator[None]:
    """Moves each constant that NNCF makes into a mapped file, on the disk of `scratch`.

    NNCF holds them all until the model is saved. It still sees the whole model in one call, so
    its choice of types is untouched. The constants are valid only inside the `with` block.
    """
    make = opset13.constant
    # A constant does not keep the memory that it shares alive.
    held = []

    def make_mapped(*arguments: Any, **options: Any) -> Any:
        made = make(*arguments, **options)
        if made.get_byte_size() < _SMALLEST_SPILLED_BYTES:
            return made
        held.append(data := spill.mapped(made.data.reshape(-1).view(np.uint8)))
        tensor = openvino.Tensor(data, made.shape, made.get_element_type())
        return make(tensor, shared_memory=True, name=options.get("name"))

    with Spill(scratch) as spill, patch.object(opset13, "constant", make_mapped):
        yield


def compressed(
    source: Path, target: Target, windows: Windows | None = None, keeps_mxfp4: bool = False
) -> Any:
    """Reads an IR and returns it compressed, in memory.

    `windows` are the calibration text of AWQ (Lin et al. 2023, arXiv:2306.00978) and of scale
    estimation.
    """
    mode = f"{target.quant}_{'sym' if target.symmetric else 'asym'}"
    # NNCF spares RoPE's frequencies only in the graphs that it recognises.
    rope = nncf.IgnoredScope(patterns=[r".*\.rotary_emb\w*/"], validate=False)
    options: dict[str, Any] = {"ignored_scope": rope}
    if target.quant == "int4":
        options |= {"group_size": target.group_size, "ratio": target.ratio}
        if target.on_npu:
            options["backup_mode"] = nncf.BackupMode.INT8_SYM
    model = openvino.Core().read_model(source)
    if keeps_mxfp4:
        users = (op.friendly_name for op in model.get_ops() if op.inputs())
        others = nncf.IgnoredScope([n for n in users if ".experts/" not in n], validate=False)
        mxfp4 = nncf.CompressWeightsMode.MXFP4
        model = nncf.compress_weights(model, mode=mxfp4, all_layers=True, ignored_scope=others)
    if windows:
        options |= {"awq": target.awq, "scale_estimation": target.scale_estimation}
        options |= {"dataset": _dataset(model, windows), "subset_size": len(windows)}
    return nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)


def compress(
    source: Path,
    output: Path,
    target: Target,
    windows: Windows | None,
    keeps_mxfp4: bool = False,
    fits_memory: bool = False,
) -> None:
    """Writes the compressed IR. Without `fits_memory`, its new weights are held in mapped files."""
    release_large_blocks()
    with nullcontext() if fits_memory else _constants_mapped(output.parent):
        model = compressed(source, target, windows, keeps_mxfp4)
        openvino.save_model(model, output, compress_to_fp16=False)
