"""Runs a decoder's graph directly, for the logits that GenAI's pipelines do not expose.

The device, the KV precision and the size of a step are the served ones. The attention is the
graph's own, as in the sequential engine, where the batching engine has paged attention.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from modelkiln_serve.common.documents import read_json
from modelkiln_serve.engines.llamacpp.sampler import Floats
from modelkiln_serve.engines.openvino.devices import cache_properties, compute_properties
from modelkiln_serve.engines.scoring import Reached, Readout, rows_readout
from modelkiln_serve.engines.support import state_properties
from modelkiln_serve.model.files import PER_LAYER_IR, TEXT_EMBEDDINGS_IR, main_ir
from modelkiln_serve.model.spec import ModelSpec

# Tokens in one forward pass. It bounds how long a prefill holds up the running replies.
STEP_TOKENS = 256

# For these model types, the exported scan underflows at the early positions of a long pass. A reply
# reads only the last position, so their prompts are scored as in decoding, a token at a time.
_LOSSY_SCANS = ("mamba", "falcon_mamba")


def decoder_inputs(tokens: list[int], start: int = 0) -> dict[str, Any]:
    """Builds every input that a decoder's graph may take, with `start` tokens cached already."""
    ids = np.array([tokens], dtype=np.int64)
    return {
        "input_ids": ids,
        "attention_mask": np.ones((1, start + len(tokens)), dtype=np.int64),
        "position_ids": np.arange(start, start + len(tokens), dtype=np.int64)[None],
        "token_type_ids": np.zeros_like(ids),
        "beam_idx": np.zeros(1, dtype=np.int32),
    }


class _VisionInputs:
    """Builds the embeddings that a vision model's decoder takes in the place of token ids."""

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


class DecoderGraph:
    """A compiled decoder with the KV cache of one sequence."""

    def __init__(self, spec: ModelSpec, threads: int | None) -> None:
        core, serving, device = openvino.Core(), spec.serving, spec.device
        properties = compute_properties(device, threads) | state_properties(serving.state, device)
        properties |= cache_properties(serving.kv_cache, device)
        model = core.compile_model(main_ir(spec.path), device, properties)
        self._inputs = {name for port in model.inputs for name in port.names}
        is_vision = "inputs_embeds" in self._inputs
        self._vision = _VisionInputs(core, spec.path, model, device) if is_vision else None
        self._request, self._serving = model.create_infer_request(), serving
        self._scan_is_lossy = read_json(spec.path / "config.json").get("model_type") in _LOSSY_SCANS

    def forward(self, tokens: list[int], start: int) -> Floats:
        """Runs one pass, and returns each token's logits, which are valid until the next pass."""
        inputs = decoder_inputs(tokens, start)
        inputs = self._vision.added_to(inputs) if self._vision else inputs
        given = {name: value for name, value in inputs.items() if name in self._inputs}
        logits = self._request.infer(given, share_outputs=True)["logits"][0]
        return np.asarray(logits, np.float32)

    def prefill(self, tokens: list[int], readout: Readout) -> Iterator[Floats]:
        """Runs a prompt in chunks from an empty cache, and yields the logits of each pass."""
        self._request.reset_state()
        # A first pass attends to its own keys at full width, and only later ones read the cache.
        second = int(self._serving.kv_cache == "q8")
        starts = sorted({0, *range(second, len(tokens), STEP_TOKENS)})
        # A Mamba layer takes any prefill for the start of a text.
        starts = [0] if self._serving.state == "ssm" else starts
        if self._scan_is_lossy and readout.places:
            starts += range(readout.places[0] + 1, len(tokens))
        for start, end in pairwise([*starts, len(tokens)]):
            logits = self.forward(tokens[start:end], start)
            for place in readout.within(start, end - start):
                readout.take(place, logits[place - start])
            yield logits

    def logits(
        self, tokens: list[int], places: Sequence[int], reached: Reached = lambda _: None
    ) -> Floats:
        rows: list[Floats] = []
        for _ in self.prefill(tokens, rows_readout(places, rows, reached)):
            pass
        return np.stack(rows)
