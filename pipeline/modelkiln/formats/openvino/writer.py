"""Puts the solver's weights into an IR that NNCF has compressed."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np
import openvino
import torch
from numpy.typing import NDArray
from openvino import opset13 as ops
from torch import Tensor

from modelkiln.formats.openvino.compress import compress
from modelkiln.formats.openvino.ir import Constant, read_graph
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix, divided
from modelkiln.quantize.codecs.grids import Symmetric, WholeRow, ZeroPoint
from modelkiln.quantize.matching import Matrix
from modelkiln.quantize.writer import Writer
from modelkiln.recipe.keys import AUTO

_LEVELS, _ZERO_POINTS, _SCALES = "", "/zero_point", "/scale"
Packed = dict[str, NDArray[np.uint8]]
"""The bytes of a tensor's constants, keyed by the suffix that each adds to the tensor's name."""
_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_ELEMENTS = ("u4", "i4", "u8", "i8")
_DECOMPRESSION = ("Convert", "Subtract", "Multiply", "Reshape")
_GROUP_SIZES = (32, 64, 128)


class Layout(NamedTuple):
    element: str
    """The OpenVINO element type, such as u4. Unsigned types have zero points."""
    group: int

    @classmethod
    def named(cls, type_name: str) -> Self:
        element, _, group = type_name.partition("/")
        return cls(element, int(group))

    @property
    def name(self) -> str:
        return f"{self.element}/{self.group}"

    @property
    def bits(self) -> int:
        return int(self.element[1:])

    @property
    def symmetric(self) -> bool:
        return self.element.startswith("i")

    def sizes(self, weights: int) -> dict[str, int]:
        """Gives the bytes of each of its constants."""
        groups = weights // self.group
        zero_points = {} if self.symmetric else {_ZERO_POINTS: -(-groups * self.bits // 8)}
        return {_LEVELS: weights * self.bits // 8, _SCALES: 2 * groups} | zero_points

    def size(self, weights: int) -> int:
        return sum(self.sizes(weights).values())

    def codec(self, columns: int) -> Codec:
        if self.group == columns:
            return WholeRow(self.bits, self.symmetric, columns)
        return Symmetric(self.bits, self.group) if self.symmetric else ZeroPoint(self.group)


def _grouped(layout: Layout, shape: list[int]) -> list[int]:
    """Splits the columns of `shape`, which ends in rows and columns, into their groups."""
    groups = [] if layout.group == shape[-1] else [shape[-1] // layout.group]
    return [*shape[:-1], *groups, layout.group]


def pack(
    quantized: QuantizedMatrix, layout: Layout, shape: list[int], transposed: bool = False
) -> Packed:
    """Packs a tensor as NNCF does. A transposed matrix is stored with its rows last."""

    def stored(values: Tensor) -> Tensor:
        return (values.movedim(len(shape) - 2, -1) if transposed else values).flatten()

    def integers(values: Tensor) -> NDArray[np.uint8]:
        data: NDArray[np.uint8] = stored(values).to(torch.uint8).numpy()
        if layout.bits == 8:
            return data
        pairs = np.pad(data & 15, (0, len(data) % 2)).reshape(-1, 2)
        return np.asarray(pairs[:, 0] | pairs[:, 1] << 4)

    grouped = _grouped(layout, shape)
    # A per-row scale is repeated for each of the codec's groups, so keep only the first.
    scales, offsets = (
        part.reshape(*grouped[:-1], -1)[..., :1] for part in (quantized.scales, quantized.offsets)
    )
    packed = {_LEVELS: integers(quantized.levels.reshape(grouped))}
    packed[_SCALES] = stored(scales).half().contiguous().view(torch.uint8).numpy()
    if not layout.symmetric:
        packed[_ZERO_POINTS] = integers(divided(-offsets, scales).round())
    return packed


def decompression(
    packed: Packed, layout: Layout, name: str, shape: list[int], transposed: bool = False
) -> Any:
    """Builds the subgraph that NNCF writes, which OpenVINO's plugins fuse into the product."""
    grouped = _grouped(layout, shape)

    def constant(part: str, element: str, last: int) -> Any:
        sizes = [*grouped[:-1], last]
        sizes += [sizes.pop(len(shape) - 2)] if transposed else []
        tensor = openvino.Tensor(
            packed[part], openvino.Shape(sizes), getattr(openvino.Type, element)
        )
        node = openvino.op.Constant(tensor, shared_memory=True)
        node.friendly_name = name + part
        return node

    node = ops.convert(constant(_LEVELS, layout.element, layout.group), "f16")
    if not layout.symmetric:
        node = ops.subtract(node, ops.convert(constant(_ZERO_POINTS, layout.element, 1), "f16"))
    node = ops.multiply(node, constant(_SCALES, "f16", 1))
    final = [*shape[:-2], shape[-1], shape[-2]] if transposed else shape
    return ops.reshape(node, np.array(final), False) if len(grouped) > len(shape) else node


def _decompressed(constant: Any) -> Any:
    """Returns the last float16 node of the subgraph that decompresses a constant."""
    node = constant
    while len(users := node.output(0).get_target_inputs()) == 1:
        user = next(iter(users)).get_node()
        if (
            user.get_type_name() not in _DECOMPRESSION
            or user.get_element_type() != openvino.Type.f16
        ):
            break
        node = user
    return node


def _give_own_bytes(xml: Path, names: Collection[str]) -> None:
    """Appends a copy of each of these constants that shares its bytes with an equal one."""
    graph = read_graph(xml)
    users, moved = Counter(constant.offset for constant in graph.constants if constant.size), {}
    with graph.weights.open("r+b") as file:
        for constant in graph.constants:
            if constant.name in names and users[constant.offset] > 1:
                users[constant.offset] -= 1
                file.seek(constant.offset)
                data = file.read(constant.size)
                moved[constant.name] = file.seek(0, 2)
                file.write(data)
    if moved:
        tree = ElementTree.parse(xml)
        for layer in tree.iter("layer"):
            for place in layer.findall("data") if layer.get("name") in moved else ():
                place.set("offset", str(moved[layer.attrib["name"]]))
        tree.write(xml, encoding="utf-8", xml_declaration=True)


class OpenVinoWriter(Writer):
    _constants: dict[str, Constant]
    _experts: dict[str, dict[int, QuantizedMatrix]]

    def lay_out(self, types: dict[str, str]) -> None:
        if self.target.quant != AUTO:
            compress(self.unquantized, self.output, self.target, None, self.keeps_mxfp4)
            return
        with TemporaryDirectory(dir=self.output.parent) as scratch:
            widest = self.target.model_copy(update={"quant": "int8"})
            compress(
                self.unquantized, stock := Path(scratch, "int8.xml"), widest, None, self.keeps_mxfp4
            )
            self._constants = {constant.name: constant for constant in read_graph(stock).constants}
            self._save_as_mix(openvino.Core().read_model(stock), types)

    def _save_as_mix(self, model: Any, types: dict[str, str]) -> None:
        """Saves the model with each tensor in its chosen type, and zeros for the solver to fill."""
        model.set_rt_info("mixed", ["nncf", "weight_compression", "mode"])
        nodes, zeros = {node.friendly_name: node for node in model.get_ordered_ops()}, []
        for name, kind in types.items():
            layout, shape = Layout.named(kind), self._shape(name)
            sizes = layout.sizes(math.prod(shape)).items()
            zeros.append({part: np.zeros(size, np.uint8) for part, size in sizes})
            new = decompression(zeros[-1], layout, name, shape, self._is_transposed(name))
            _decompressed(nodes[name]).output(0).replace(new.output(0))
        openvino.save_model(model, self.output, compress_to_fp16=False)

    @cached_property
    def _floats(self) -> dict[str, Constant]:
        return {constant.name: constant for constant in read_graph(self.unquantized).constants}

    def _is_transposed(self, name: str) -> bool:
        """Tells whether a matrix is stored as [inputs, outputs], as GPT-2's are.

        Its scales then vary along the last axis.
        """
        return self._constants[name + _SCALES].shape[-1] > 1

    def _shape(self, name: str) -> list[int]:
        *stack, first, last = self._floats[name].shape
        return [*stack, last, first] if self._is_transposed(name) else [*stack, first, last]

    def _layout(self, name: str) -> Layout:
        constant = self._constants[name]
        return Layout(constant.type, constant.shape[-2 if self._is_transposed(name) else -1])

    def types(self) -> dict[str, str]:
        self._constants = {each.name: each for each in read_graph(self.output).constants}
        return {
            name: self._layout(name).name
            for name, constant in self._constants.items()
            if constant.type in _ELEMENTS and name + _SCALES in self._constants
        }

    def float_tensors(self) -> Iterator[tuple[str, Tensor]]:
        quantized, file = self.types(), self.unquantized.with_suffix(".bin")
        for name, constant in self._floats.items():
            if name in quantized and constant.type in _DTYPES:
                # Copied, since constants in a .bin are not aligned.
                data = np.fromfile(file, np.uint8, constant.size, offset=constant.offset)
                values = torch.from_numpy(data).view(_DTYPES[constant.type]).view(constant.shape)
                yield name, values.mT if self._is_transposed(name) else values

    def make_room(self, solved: Collection[str]) -> None:
        parts = _LEVELS, _ZERO_POINTS, _SCALES
        _give_own_bytes(self.output, {name + part for name in solved for part in parts})
        self._constants = {each.name: each for each in read_graph(self.output).constants}
        self._experts = {}

    def codec(self, type_name: str, columns: int) -> Codec:
        return Layout.named(type_name).codec(columns)

    def choices(self, rows: int, columns: int) -> dict[str, int]:
        sign = "i" if self.target.symmetric else "u"
        groups = [size for size in _GROUP_SIZES if columns % size == 0] or [columns]
        if wanted := self.target.group_size:
            groups = [wanted if wanted > 0 else columns]
        layouts = [*(Layout(f"{sign}4", group) for group in groups), Layout(f"{sign}8", columns)]
        # A grouped tensor also needs its shape, of up to three 64-bit numbers.
        return {each.name: each.size(rows * columns) + 24 * (each.bits == 4) for each in layouts}

    def write(self, matrix: Matrix, quantized: QuantizedMatrix) -> None:
        name, shape = matrix.tensor, self._shape(matrix.tensor)
        parts = self._experts.setdefault(name, {})
        parts[matrix.index] = quantized
        if len(parts) < math.prod(shape[:-2]):
            return
        whole = QuantizedMatrix.stacked([parts.pop(index) for index in range(len(parts))])
        packed = pack(whole, self._layout(name), shape, self._is_transposed(name))
        with self.output.with_suffix(".bin").open("r+b") as file:
            for part, data in packed.items():
                if (place := self._constants[name + part]).size != len(data):
                    raise ValueError(f"NNCF stores {place.name} as {place.type} {place.shape}")
                file.seek(place.offset)
                file.write(data.data)

    def size(self) -> int:
        return self.output.with_suffix(".bin").stat().st_size

    @property
    def runtime_path(self) -> Path:
        return self.output.parent
