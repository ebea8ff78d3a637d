"""Saves and restores a sequence's recurrent state. Its attention layers keep their cells."""

import ctypes
from typing import Any, NamedTuple

import llama_cpp

_STATE_ONLY = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY


class Checkpoint(NamedTuple):
    length: int
    """The tokens that the state had read."""
    data: Any


def save(context: Any, sequence: int, length: int) -> Checkpoint | None:
    size = llama_cpp.llama_state_seq_get_size_ext(context, sequence, _STATE_ONLY)
    data = (ctypes.c_uint8 * size)()
    written = llama_cpp.llama_state_seq_get_data_ext(context, data, size, sequence, _STATE_ONLY)
    return Checkpoint(length, data) if written else None


def restore(context: Any, sequence: int, checkpoint: Checkpoint) -> bool:
    data = checkpoint.data
    return bool(
        llama_cpp.llama_state_seq_set_data_ext(context, data, len(data), sequence, _STATE_ONLY)
    )
