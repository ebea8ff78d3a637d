"""Logits from OpenVINO, with the device's default precisions."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from modelkiln.formats.openvino.layout import TEXT_EMBEDDINGS_IR
from modelkiln_serve.engines.openvino.devices import cache_properties
from modelkiln_serve.model.files import main_ir
from modelkiln_serve.model.settings import KvCache

# The graph gives logits for every token, so a long window goes in pieces.
_PREFILL_TOKENS = 512


def decoder_inputs(tokens: list[int], start: int = 0) -> dict[str, Any]:
    """Whatever a decoder's graph may ask for, with `start` tokens in its KV cache already."""
    ids = np.array([tokens], dtype=np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones((1, start + len(tokens)), dtype=np.int64),
        "position_ids": np.arange(start, start + len(tokens), dtype=np.int64)[None],
        "token_type_ids": np.zeros_like(ids),
        "beam_idx": np.zeros(1, dtype=np.int32),
    }


def window_logits(
    path: Path,
    device: str,
    windows: list[list[int]],
    rows: list[list[int]] | None = None,
    kv_cache: KvCache = "f16",
) -> Iterator[NDArray[np.float32]]:
    core = openvino.Core()
    narrow = kv_cache == "q8"
    model = core.compile_model(
        main_ir(path), device, cache_properties(kv_cache, device) if narrow else {}
    )
    wanted = {name for port in model.inputs for name in port.names}
    # A vision model takes embeddings, and some give each token a position on three axes.
    embed = (
        core.compile_model(path / TEXT_EMBEDDINGS_IR, device) if "inputs_embeds" in wanted else None
    )
    axes = "position_ids" in wanted and len(model.input("position_ids").partial_shape) == 3
    request = model.create_infer_request()
    for index, window in enumerate(windows):
        request.reset_state()
        pieces, kept = [], np.array(rows[index] if rows else range(len(window)))
        # A first piece attends to its own keys at full width; later ones read the cache.
        starts = sorted({0, *range(int(narrow), len(window), _PREFILL_TOKENS)})
        for start, end in pairwise([*starts, len(window)]):
            inputs = decoder_inputs(window[start:end], start)
            if embed:
                inputs["inputs_embeds"] = embed(inputs["input_ids"])[0]
            if axes:
                inputs["position_ids"] = np.stack([inputs["position_ids"]] * 3)
            given = {name: value for name, value in inputs.items() if name in wanted}
            logits = request.infer(given, share_outputs=True)["logits"][0]
            pieces.append(logits[kept[(start <= kept) & (kept < start + len(logits))] - start])
        yield np.concatenate(pieces, dtype=np.float32)
