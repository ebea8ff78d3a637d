"""Gives a GGUF a copy of its embedding as the head, where llama.cpp cannot tie the two.

llama.cpp ties them only for architectures whose first release did. It is asked once the file's
header is written, and before any weight is.
"""

import copy
import os
import struct
from pathlib import Path
from typing import Any

import llama_cpp

from modelkiln.formats.gguf.native_log import captured_log

_EMBEDDING, _HEAD = "token_embd.weight", "output.weight"
# The header begins with a magic number and a version, of 4 bytes each.
_TENSOR_COUNT_OFFSET = 8


def _lacks_head(path: Path) -> bool:
    """Tells whether llama.cpp refuses this file for having no head. It reads only the header."""
    parameters = llama_cpp.llama_model_default_params()
    parameters.n_gpu_layers, parameters.use_extra_bufts = 0, False
    parameters.no_alloc, parameters.load_mode = True, llama_cpp.LLAMA_LOAD_MODE_NONE
    with captured_log() as lines:
        if model := llama_cpp.llama_model_load_from_file(os.fsencode(path), parameters):
            llama_cpp.llama_model_free(model)
    return f"tensor '{_HEAD}' not found" in "".join(lines)


def copy_head_if_needed(writer: Any) -> None:
    """Makes the converter's `GGUFWriter` try its list of tensors on llama.cpp, and correct it."""
    write_list = writer.write_ti_data_to_file

    def write_accepted_list() -> None:
        (file,), (tensors,), state = writer.fout, writer.tensors, writer.state
        start = file.tell()
        write_list()
        # The loader checks that the tensors lie within the file, and a hole takes no disk.
        end, padding = file.tell(), writer.data_alignment
        file.truncate(end + padding + sum(each.nbytes + padding for each in tensors.values()))
        lacks_head = _lacks_head(writer.path)
        file.truncate(end)
        if lacks_head:
            # The embedding's values stay in memory until both are written, so the head comes next.
            listed = list(tensors.items())
            listed.insert([*tensors].index(_EMBEDDING) + 1, (_HEAD, copy.copy(tensors[_EMBEDDING])))
            writer.tensors, writer.state = [dict(listed)], state
            file.seek(_TENSOR_COUNT_OFFSET)
            file.write(struct.pack("<Q", len(listed)))
            file.seek(start)
            write_list()

    writer.write_ti_data_to_file = write_accepted_list
