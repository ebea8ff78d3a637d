"""Logits from OpenVINO, with the device's default precisions."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from modelkiln.formats.openvino.layout import TEXT_EMBEDDINGS_IR
from modelkiln_serve.model.files import main_ir


def window_logits(
    path: Path, device: str, windows: list[list[int]]
) -> Iterator[NDArray[np.float32]]:
    core = openvino.Core()
    model = core.compile_model(main_ir(path), device)
    wanted = {name for port in model.inputs for name in port.names}
    # A vision model takes embeddings, and some give each token a position on three axes.
    embed = (
        core.compile_model(path / TEXT_EMBEDDINGS_IR, device) if "inputs_embeds" in wanted else None
    )
    axes = "position_ids" in wanted and len(model.input("position_ids").partial_shape) == 3
    request = model.create_infer_request()
    for window in windows:
        ids = np.array([window], dtype=np.int64)
        inputs: dict[str, Any] = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(window), dtype=np.int64)[None],
            "token_type_ids": np.zeros_like(ids),
            "beam_idx": np.zeros(1, dtype=np.int32),
        }
        if embed:
            inputs["inputs_embeds"] = embed(ids)[0]
        if axes:
            inputs["position_ids"] = np.stack([inputs["position_ids"]] * 3)
        request.reset_state()
        outputs = request.infer({name: value for name, value in inputs.items() if name in wanted})
        yield outputs["logits"][0].astype(np.float32)
