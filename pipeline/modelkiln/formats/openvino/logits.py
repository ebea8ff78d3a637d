"""Logits from OpenVINO, in the precisions that it is served in."""

from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import openvino
from numpy.typing import NDArray

from modelkiln.formats.openvino.layout import PER_LAYER_IR, TEXT_EMBEDDINGS_IR
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.engines.openvino.devices import cache_properties
from modelkiln_serve.engines.support import state_properties
from modelkiln_serve.model.files import main_ir
from modelkiln_serve.model.settings import KvCache
from modelkiln_serve.model.shape import shape_from_config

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


class _VisionInputs:
    """What the decoder of a vision model takes for a text, in the place of its tokens."""

    def __init__(self, core: Any, folder: Path, model: Any, device: str) -> None:
        self._shapes = {name: port.partial_shape for port in model.inputs for name in port.names}
        graphs = {"inputs_embeds": TEXT_EMBEDDINGS_IR, "per_layer_inputs": PER_LAYER_IR}
        self._tables = {
            name: core.compile_model(folder / file, device)
            for name, file in graphs.items()
            if name in self._shapes
        }
        self._vision = read_json(folder / "config.json").get("vision_config") or {}

    def added_to(self, inputs: dict[str, Any]) -> dict[str, Any]:
        ids = inputs["input_ids"]
        inputs = inputs | {name: table(ids)[0] for name, table in self._tables.items()}
        if len(shape := self._shapes.get("position_ids", ())) == 3:
            axes = shape[0].get_length() if shape[0].is_static else 3
            inputs["position_ids"] = np.stack([inputs["position_ids"]] * axes)
        if "deepstack_visual_embeds" in self._shapes:
            layers = len(self._vision["deepstack_visual_indexes"])
            inputs["deepstack_visual_embeds"] = np.zeros_like(inputs["inputs_embeds"]).repeat(
                layers, 0
            )
            inputs["visual_pos_masks"] = np.zeros_like(ids, bool)
        return inputs


def window_logits(
    path: Path,
    device: str,
    windows: list[list[int]],
    rows: list[list[int]] | None = None,
    kv_cache: KvCache = "f16",
) -> Iterator[NDArray[np.float32]]:
    core = openvino.Core()
    narrow = kv_cache == "q8"
    caches = shape_from_config(read_json(path / "config.json")).caches
    properties = state_properties(caches.state_kind, device)
    properties |= cache_properties(kv_cache, device) if narrow else {}
    model = core.compile_model(main_ir(path), device, properties)
    wanted = {name for port in model.inputs for name in port.names}
    vision = _VisionInputs(core, path, model, device) if "inputs_embeds" in wanted else None
    request = model.create_infer_request()
    # A Mamba layer takes any prefill for the start of a text.
    goes_whole = any(".ssm." in state.name for state in request.query_state())
    for index, window in enumerate(windows):
        request.reset_state()
        pieces, kept = [], np.array(rows[index] if rows else range(len(window)))
        # A first piece attends to its own keys at full width; later ones read the cache.
        starts = [0] if goes_whole else sorted({0, *range(narrow, len(window), _PREFILL_TOKENS)})
        for start, end in pairwise([*starts, len(window)]):
            inputs = decoder_inputs(window[start:end], start)
            inputs = vision.added_to(inputs) if vision else inputs
            given = {name: value for name, value in inputs.items() if name in wanted}
            logits = request.infer(given, share_outputs=True)["logits"][0]
            pieces.append(logits[kept[(start <= kept) & (kept < start + len(logits))] - start])
        yield np.concatenate(pieces, dtype=np.float32)
