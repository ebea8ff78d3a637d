"""Puts the solver's weights into an IR that NNCF has compressed."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import openvino
import torch
from openvino import opset13 as ops
from torch import Tensor

from modelkiln.formats.openvino.compress import compressed
from modelkiln.formats.openvino.ir import read_graph
from modelkiln.quantize.codecs.base import Codec, QuantizedMatrix, divided
from modelkiln.quantize.codecs.grids import Symmetric, WholeRow, ZeroPoint
from modelkiln.quantize.matching import Matrix
from modelkiln.quantize.rewriter import Rewriter
from modelkiln.recipe.keys import AUTO

_DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_ELEMENTS = ("u4", "i4", "u8", "i8")
_DECOMPRESSION = ("Convert", "Subtract", "Multiply", "Reshape")
_GROUP_SIZES = (32, 64, 128)


class Layout(NamedTuple):
    element: str
    """Unsigned elements have zero points."""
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

    def size(self, weights: int) -> int:
        groups = weights // self.group
        zero_points = 0 if self.symmetric else -(-groups * self.bits // 8)
        return weights * self.bits // 8 + 2 * groups + zero_points

    def codec(self, columns: int) -> Codec:
        if self.group == columns:
            return WholeRow(self.bits, self.symmetric, columns)
        return Symmetric(self.bits, self.group) if self.symmetric else ZeroPoint(self.group)


def _integers(values: Tensor, layout: Layout, name: str) -> Any:
    data = values.flatten().to(torch.uint8).numpy()
    if layout.bits == 4:
        pairs = np.pad(data & 15, (0, len(data) % 2)).reshape(-1, 2)
        data = pairs[:, 0] | pairs[:, 1] << 4
    tensor = openvino.Tensor(getattr(openvino.Type, layout.element), list(values.shape))
    tensor.data.reshape(-1)[:] = data.view(tensor.data.dtype)
    constant = openvino.op.Constant(tensor)
    constant.friendly_name = name
    return ops.convert(constant, "f16")


def decompression(
    quantized: QuantizedMatrix,
    layout: Layout,
    name: str,
    shape: list[int],
    transposed: bool = False,
) -> Any:
    """The subgraph that NNCF writes, which OpenVINO's plugins fuse into the product.

    `shape` ends in rows and columns. A transposed matrix is stored with its rows last.
    """

    def stored(values: Tensor) -> Tensor:
        return values.movedim(len(shape) - 2, -1).contiguous() if transposed else values

    grouped = layout.group != shape[-1]
    outer = [*shape[:-1], shape[-1] // layout.group] if grouped else shape[:-1]
    node = _integers(stored(quantized.levels.reshape(*outer, layout.group)), layout, name)
    # A whole row's scale is repeated for each of the codec's groups.
    scales, offsets = (
        stored(p.reshape(*outer, -1)[..., :1]) for p in (quantized.scales, quantized.offsets)
    )
    if not layout.symmetric:
        zero_points = divided(-offsets, scales).round()
        node = ops.subtract(node, _integers(zero_points, layout, f"{name}/zero_point"))
    scale = ops.constant(scales.half().contiguous().numpy(), name=f"{name}/scale")
    node = ops.multiply(node, scale)
    final = [*shape[:-2], shape[-1], shape[-2]] if transposed else shape
    return ops.reshape(node, np.array(final), False) if grouped else node


def _decompressed(constant: Any) -> Any:
    """The last node of a compressed constant's subgraph that is still in half precision."""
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


class OpenVinoRewriter(Rewriter):
    def float_tensors(self) -> Iterator[tuple[str, Tensor]]:
        graph = read_graph(self.unquantized)
        for constant in graph.constants:
            if constant.name in self._types and constant.type in _DTYPES:
                data = np.memmap(graph.weights, np.uint8, "r", constant.offset, constant.size)
                # Copied, since constants in a .bin are not aligned.
                values = torch.from_numpy(np.array(data)).view(_DTYPES[constant.type])
                values = values.view(constant.shape)
                yield constant.name, values.mT if constant.name in self._transposed else values

    def lay_out(self, types: dict[str, str]) -> dict[str, str]:
        auto = self.target.quant == AUTO
        stock = self.target.model_copy(update={"quant": "int8"}) if auto else self.target
        self._model = compressed(self.unquantized, stock, keeps_mxfp4=self.keeps_mxfp4)
        if auto:
            self._model.set_rt_info("mixed", ["nncf", "weight_compression", "mode"])
        nodes = {node.friendly_name: node for node in self._model.get_ordered_ops()}
        self._constants = {name: node for name, node in nodes.items() if f"{name}/scale" in nodes}
        # GPT-2 keeps its matrices as [inputs, outputs], so its scales vary along the last axis.
        self._transposed = {n for n in self._constants if nodes[f"{n}/scale"].shape[-1] > 1}
        self._types = {
            name: Layout(
                node.get_element_type().to_string(),
                node.shape[-2 if name in self._transposed else -1],
            ).name
            for name, node in self._constants.items()
            if node.get_element_type().to_string() in _ELEMENTS
        } | types
        self._experts: dict[str, dict[int, QuantizedMatrix]] = {}
        return self._types

    def fill_in(self, solved: Collection[str]) -> None:
        """NNCF has given every tensor its values."""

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
        old = _decompressed(self._constants[matrix.tensor])
        shape = [*list(old.shape)[:-2], len(matrix.rows), matrix.columns]
        parts = self._experts.setdefault(matrix.tensor, {})
        parts[matrix.index] = quantized
        if len(parts) == np.prod(shape[:-2]):
            whole = QuantizedMatrix.stacked([parts.pop(index) for index in range(len(parts))])
            layout = Layout.named(self._types[matrix.tensor])
            new = decompression(
                whole, layout, matrix.tensor, shape, matrix.tensor in self._transposed
            )
            old.output(0).replace(new.output(0))
            del self._constants[matrix.tensor]

    def finish(self) -> int:
        openvino.save_model(self._model, self.output, compress_to_fp16=False)
        return self.output.with_suffix(".bin").stat().st_size

    @property
    def runtime_path(self) -> Path:
        return self.output.parent
