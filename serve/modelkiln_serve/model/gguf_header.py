"""Reads a GGUF's header, and checks every size that it claims against the file.

The `gguf` package's reader takes seconds on a vocabulary and allocates what a header claims.
"""

import math
import mmap
import re
import struct
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from modelkiln_serve.common.errors import GateError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_SCALARS |= {10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MAX_ENTRIES = 2**20
_MAX_ARRAY = 2**24
_MAX_STRING = 64 * 2**20
# Longer arrays are vocabularies; only their length is kept.
_KEPT_ARRAY = 1024
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


@dataclass(frozen=True)
class GgufTensor:
    name: str
    shape: tuple[int, ...]
    """Outermost dimension first."""
    type: str
    file: Path
    offset: int
    size: int


@dataclass(frozen=True)
class GgufHeader:
    metadata: dict[str, Any]
    """The header's keys and values. A long array is replaced by a `range` of its length."""
    tensors: list[GgufTensor]

    def setting(self, key: str, default: Any = None) -> Any:
        """Returns the value of a key under the architecture's prefix, such as `block_count`."""
        return self.metadata.get(f"{self.metadata.get('general.architecture')}.{key}", default)


@cache
def tensor_types() -> dict[int, tuple[str, int, int]]:
    """Maps ggml's type ids to each type's name, weights per block and bytes per block."""
    from gguf.constants import GGML_QUANT_SIZES

    newer_than_the_package = {41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1)}
    known = {int(kind): (kind.name, *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
    return newer_than_the_package | known


class _Cursor:
    """A position in a mapped GGUF. Reading past the file's end raises ValueError."""

    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 0

    def skip(self, size: int) -> int:
        start = self.position
        if size > len(self.data) - start:
            raise ValueError(f"the header claims {size} bytes at offset {start}, past the end")
        self.position += size
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize(code)))[0]

    def count(self, code: str, limit: int, what: str) -> int:
        number: int = self.scalar(code)
        if number > limit:
            raise ValueError(f"the header claims {number} {what}; the limit is {limit}")
        return number

    def string(self) -> str:
        start = self.skip(self.count("Q", _MAX_STRING, "bytes of text"))
        return self.data[start : self.position].decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind not in _SCALARS:
            raise ValueError(f"unknown value type {kind} at offset {self.position}")
        return self.scalar(_SCALARS[kind])

    def array(self) -> list[Any] | range:
        kind, length = self.scalar("I"), self.count("Q", _MAX_ARRAY, "array items")
        if length <= _KEPT_ARRAY:
            return [self.value(kind) for _ in range(length)]
        if kind == _STRING:
            for _ in range(length):
                self.skip(
                    8 + int.from_bytes(self.data[self.position : self.position + 8], "little")
                )
        elif kind in _SCALARS:
            self.skip(length * struct.calcsize(_SCALARS[kind]))
        else:
            raise ValueError(f"unknown array type {kind} at offset {self.position}")
        return range(length)

    def tensor(self) -> tuple[str, tuple[int, ...], str, int, int]:
        name = self.string()
        shape = [self.scalar("Q") for _ in range(self.count("I", 4, f"dimensions for {name}"))]
        kind, offset = self.scalar("I"), self.scalar("Q")
        if kind not in tensor_types():
            raise ValueError(f"tensor {name} has unknown type {kind}")
        type_name, block, block_bytes = tensor_types()[kind]
        if shape and shape[0] % block:
            raise ValueError(f"tensor {name} has rows of {shape[0]}, which {type_name} cannot hold")
        return name, tuple(shape[::-1]), type_name, offset, math.prod(shape) // block * block_bytes


def _parse(cursor: _Cursor, path: Path) -> GgufHeader:
    if cursor.data[cursor.skip(4) : 4] != b"GGUF":
        raise ValueError("it does not start with 'GGUF'")
    if (version := cursor.scalar("I")) not in (2, 3):
        raise ValueError(f"version {version} is not 2 or 3")
    tensor_count = cursor.count("Q", _MAX_ENTRIES, "tensors")
    metadata = {}
    for _ in range(cursor.count("Q", _MAX_ENTRIES, "metadata keys")):
        key, kind = cursor.string(), cursor.scalar("I")
        metadata[key] = cursor.array() if kind == _ARRAY else cursor.value(kind)
    entries = [cursor.tensor() for _ in range(tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1:
        raise ValueError(f"general.alignment is {alignment!r}")
    start = -(-cursor.position // alignment) * alignment
    tensors = [
        GgufTensor(name, shape, kind, path, start + offset, size)
        for name, shape, kind, offset, size in entries
    ]
    for tensor in tensors:
        if tensor.offset + tensor.size > len(cursor.data):
            raise ValueError(
                f"tensor {tensor.name} ends at byte {tensor.offset + tensor.size}, "
                f"and the file has {len(cursor.data)}"
            )
    return GgufHeader(metadata, tensors)


def _read_part(path: Path) -> GgufHeader:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return _parse(_Cursor(data), path)
    except FileNotFoundError as error:
        raise GateError(f"{path.name} is missing from {path.parent}") from error
    except ValueError as error:
        raise GateError(
            f"{path.name} is cut short or damaged: {error}; copy or export it again"
        ) from error


def gguf_parts(path: Path) -> list[Path]:
    """Lists every file of a split GGUF, derived from one part's name as llama.cpp does it."""
    match = _SPLIT_NAME.fullmatch(path.name)
    if not match or not int(match[3]):
        return [path]
    numbers = range(1, int(match[3]) + 1)
    return [path.with_name(f"{match[1]}-{n:05}-of-{match[3]}.gguf") for n in numbers]


def read_gguf(path: Path) -> GgufHeader:
    """Reads a GGUF's metadata and the tensors of all its parts. Raises GateError for damage."""
    parts = [_read_part(part) for part in gguf_parts(path)]
    metadata = parts[0].metadata
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise GateError(
            f"{path.name} is one of {count} parts, and its name leads to {len(parts)}; "
            "keep the parts together under their -00001-of-0000N.gguf names"
        )
    return GgufHeader(metadata, [tensor for part in parts for tensor in part.tensors])
