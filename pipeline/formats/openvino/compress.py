"""A job: NNCF's weight compression."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import nncf
import openvino

if TYPE_CHECKING:
    from pipeline.recipe.model import Target


def compress(source: Path, output: Path, target: "Target") -> None:
    mode = f"{target.quant}_{'sym' if target.symmetric else 'asym'}"
    options: dict[str, Any] = {}
    if target.quant == "int4":
        options = {"group_size": target.group_size, "ratio": target.ratio}
        if target.device == "NPU":
            options["backup_mode"] = nncf.BackupMode.INT8_SYM
    model = openvino.Core().read_model(source)
    model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)
    openvino.save_model(model, output, compress_to_fp16=False)
