"""Logits from OpenVINO, with the device's default precisions."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import openvino
from numpy.typing import NDArray

from serve.engines.model_files import IR_FILE


def window_logits(
    path: Path, device: str, windows: list[list[int]]
) -> Iterator[NDArray[np.float32]]:
    model = openvino.Core().compile_model(path / IR_FILE, device)
    wanted = {name for port in model.inputs for name in port.names}
    request = model.create_infer_request()
    for window in windows:
        ids = np.array([window], dtype=np.int64)
        inputs = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(len(window), dtype=np.int64)[None],
            "token_type_ids": np.zeros_like(ids),
            "beam_idx": np.zeros(1, dtype=np.int32),
        }
        request.reset_state()
        outputs = request.infer({name: value for name, value in inputs.items() if name in wanted})
        yield outputs["logits"][0].astype(np.float32)
