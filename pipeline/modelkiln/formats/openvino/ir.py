"""Reads an IR's XML without OpenVINO, checking every constant against the size of the .bin."""

import math
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from xml.parsers import expat

import numpy as np
from numpy.typing import NDArray

from modelkiln_serve.common.errors import GateError

FLOAT_TYPES = ("f64", "f32", "f16", "bf16")
_MAX_XML_BYTES = 512 * 2**20
_MAX_DEPTH = 64
_NUMPY_TYPES = {"f64": "<f8", "f32": "<f4", "f16": "<f2", "i8": "i1", "u8": "u1"}


@dataclass(frozen=True)
class Constant:
    name: str
    type: str
    shape: tuple[int, ...]
    offset: int
    size: int

    @property
    def count(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Graph:
    weights: Path
    constants: list[Constant]
    operations: dict[str, int]
    """How many layers there are of each type."""
    inputs: list[str]
    compression_mode: str | None
    opsets: dict[str, str]
    """The newest opset of each type of layer, such as opset13 or extension."""

    def values(self, constant: Constant, start: int = 0, most: int = 2**24) -> NDArray[np.float32]:
        """Reads a constant's stored values, without scales. An unknown element type gives none."""
        bits = type_bits(constant.type) or 8
        with self.weights.open("rb") as file:
            file.seek(constant.offset + start * bits // 8)
            data = file.read(min(most, constant.count - start) * bits // 8)
        if constant.type == "bf16":
            return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
        if constant.type in ("u4", "i4"):
            packed = np.frombuffer(data, np.uint8)
            nibbles = np.stack([packed & 15, packed >> 4], axis=1).ravel().astype(np.int8)
            return ((nibbles ^ 8) - 8 if constant.type == "i4" else nibbles).astype(np.float32)
        kind = _NUMPY_TYPES.get(constant.type)
        return np.frombuffer(data if kind else b"", kind).astype(np.float32)


def type_bits(element_type: str) -> int | None:
    match = re.search(r"\d+", element_type)
    return int(match[0]) if match else None


class _Reader:
    def __init__(self) -> None:
        self.constants: list[Constant] = []
        self.operations: dict[str, int] = {}
        self.opsets: dict[str, str] = {}
        self.inputs: list[str] = []
        self.mode: str | None = None
        self._path: list[str] = []
        self._layer: dict[str, str] = {}

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if len(self._path) > _MAX_DEPTH:
            raise ValueError(f"it nests deeper than {_MAX_DEPTH} levels")
        self._path.append(tag)
        if tag == "layer":
            self._layer, kind = attributes, attributes["type"]
            self.operations[kind] = self.operations.get(kind, 0) + 1
            versions = self.opsets.get(kind, ""), attributes.get("version", "")
            self.opsets[kind] = max(versions, key=lambda name: (len(name), name))
            self.inputs += [attributes["name"]] if kind == "Parameter" else []
        elif self._path[-2:] == ["layer", "data"] and self._layer["type"] == "Const":
            shape = tuple(int(n) for n in attributes["shape"].split(",") if n.strip())
            place = int(attributes["offset"]), int(attributes["size"])
            name, kind = self._layer["name"], attributes["element_type"]
            self.constants.append(Constant(name, kind, shape, *place))
        elif self._path[-2:] == ["weight_compression", "mode"]:
            self.mode = attributes.get("value")

    def end(self, tag: str) -> None:
        self._path.pop()

    def doctype(self, *_: object) -> None:
        raise ValueError("it has a DOCTYPE, which no IR does")


def _check_constants(constants: list[Constant], weights: Path) -> None:
    size = weights.stat().st_size
    for constant in constants:
        bits = type_bits(constant.type)
        needed = -(-constant.count * bits // 8) if bits else constant.size
        if min((constant.offset, constant.size, *constant.shape)) < 0 or constant.size < needed:
            raise GateError(
                f"{weights.stem}.xml is damaged: {constant.name} claims the shape "
                f"{list(constant.shape)} in {constant.size} bytes"
            )
        if constant.offset + constant.size > size:
            raise GateError(
                f"{weights.name} is cut short: {constant.name} ends at byte "
                f"{constant.offset + constant.size}, and the file has {size}; "
                "copy or export it again"
            )


def read_graph(xml: Path) -> Graph:
    """Reads an IR's XML and checks it against the .bin. Raises GateError if either is damaged."""
    weights = xml.with_suffix(".bin")
    for file in (xml, weights):
        if not file.is_file():
            raise GateError(f"{file.name} is missing; export the model again")
    if xml.stat().st_size > _MAX_XML_BYTES:
        raise GateError(f"{xml.name} is over the limit of {_MAX_XML_BYTES} bytes")
    try:
        reader = _parse(xml.read_bytes())
    except (expat.ExpatError, ValueError, LookupError) as error:
        raise GateError(
            f"{xml.name} is cut short or damaged: {error}; copy or export it again"
        ) from error
    _check_constants(reader.constants, weights)
    return Graph(
        weights, reader.constants, reader.operations, reader.inputs, reader.mode, reader.opsets
    )


@lru_cache(maxsize=4)
def _parse(document: bytes) -> _Reader:
    """Parses the XML. The result is cached by content, since several gates read the same graph."""
    reader, parser = _Reader(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = reader.start, reader.end
    parser.StartDoctypeDeclHandler = reader.doctype
    parser.Parse(document, True)
    if not reader.operations:
        raise ValueError("it has no layers")
    return reader
