"""Runs one forward pass: `llama_decode` over some tokens of each sequence."""

import ctypes
from typing import Any, NamedTuple

import llama_cpp
import numpy as np

from modelkiln_serve.engines.llamacpp.loading import take_errors
from modelkiln_serve.engines.llamacpp.sampler import Floats
from modelkiln_serve.engines.llamacpp.slots import Slot


class Chunk(NamedTuple):
    slot: Slot
    tokens: list[int]
    outputs: list[int]
    """The indices of the tokens that need logits."""


class ForwardPass:
    def __init__(self, context: Any, vocabulary: int) -> None:
        self.capacity: int = llama_cpp.llama_n_batch(context)
        self._context = context
        self._batch = llama_cpp.llama_batch_init(self.capacity, 0, 1)
        self._logits_type = ctypes.c_float * vocabulary

    def run(self, chunks: list[Chunk]) -> list[list[Floats]]:
        """Adds each chunk to its slot, and returns logits that are good until the next pass."""
        batch, row, outputs = self._batch, 0, []
        for slot, tokens, indices in chunks:
            outputs.append(wanted := [row + index for index in indices])
            for position, token in enumerate(tokens, slot.position):
                batch.token[row] = token
                batch.pos[row] = position
                batch.n_seq_id[row] = 1
                batch.seq_id[row][0] = slot.id
                batch.logits[row] = row in wanted
                row += 1
            slot.tokens += tokens
            slot.position += len(tokens)
        batch.n_tokens = row
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode failed with status {status}: {take_errors()}")
        return [list(map(self._logits, rows)) for rows in outputs]

    def _logits(self, row: int) -> Floats:
        pointer = llama_cpp.llama_get_logits_ith(self._context, row)
        array = self._logits_type.from_address(ctypes.addressof(pointer.contents))
        return np.frombuffer(memoryview(array), np.float32)
