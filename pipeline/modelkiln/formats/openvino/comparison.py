"""Compares an IR with its source: tensors and RoPE."""

import math
import re
from collections import Counter
from pathlib import Path

import numpy as np

from modelkiln.common.findings import Findings
from modelkiln.formats.openvino.ir import FLOAT_TYPES, Graph, read_graph
from modelkiln.formats.openvino.weights import (
    SMALLEST_VECTOR,
    inventory,
    is_weight,
    logical_shape,
    source_name,
)
from modelkiln.formats.reconcile import check_vision_weights, reconcile
from modelkiln.source.reference import SAMPLE_VALUES, ModelInfo, Reference, Shapes
from modelkiln_serve.model.files import PER_LAYER_IR, TEXT_EMBEDDINGS_IR, main_ir, model_irs

# These compute their frequencies inside the graph, from the prompt's length.
_COMPUTED_ROPE = ("dynamic", "longrope")


def _source_names(graph: Graph, info: ModelInfo) -> dict[str, str]:
    """Maps each named weight of the graph to the source's name for it."""
    names = filter(None, map(source_name, graph.constants))
    # Some patchers wrap the whole model in a module of their own.
    bare = {name: info.plain_name(name.removeprefix("model.")) for name in names}
    if sum(name in info.loaded_tensors for name in bare.values()) > len(bare) / 2:
        return bare
    return {name: info.plain_name(name) for name in bare}


def _weights_in(xml: Path) -> int:
    return sum(math.prod(tensor.shape) for tensor in inventory(read_graph(xml)))


def _matched_by_size(source: Shapes, unnamed: Counter[int]) -> set[str]:
    """Matches source tensors with unnamed constants by size, and returns the matched names.

    `unnamed` counts the constants of each size, and loses those that are used. The exporter may cut
    stacked experts apart, or their fused gate and up matrix in two, so those sizes match too.
    """
    matched = set()
    for way in range(3):
        for name, shape in source.items():
            pieces = (1, shape[0], 2)[way] if len(shape) > 2 else 1
            if name not in matched and unnamed[size := math.prod(shape) // pieces] >= pieces:
                unnamed[size] -= pieces
                matched.add(name)
    return matched


def check_against_source(folder: Path, reference: Reference, findings: Findings) -> None:
    info, (main, *others) = reference.info.language_part(), model_irs(folder)
    graph = read_graph(main)
    names, tensors = _source_names(graph, info), inventory(graph)
    artifact = {names[t.name]: tuple(t.shape) for t in tensors if t.name in names}
    unnamed = Counter(math.prod(t.shape) for t in tensors if t.name not in names)
    # A vector too short to tell from the graph's own numbers is matched among those.
    floats = (c.count for c in graph.constants if c.type in FLOAT_TYPES)
    unnamed.update(count for count in floats if count < SMALLEST_VECTOR)
    if info.task == "vision":
        if embeddings := next((xml for xml in others if xml.name == TEXT_EMBEDDINGS_IR), None):
            table = max(inventory(read_graph(embeddings)), key=lambda t: math.prod(t.shape))
            artifact[info.embedding] = tuple(table.shape)
        if (per_layer := folder / PER_LAYER_IR) in others:
            unnamed.update(math.prod(t.shape) for t in inventory(read_graph(per_layer)))
        found = sum(_weights_in(xml) for xml in others if not re.search("_text_|audio", xml.name))
        check_vision_weights(reference.info, found, findings)
    source = dict(info.loaded_tensors)
    for copy, original in info.tied.items():
        if copy not in artifact or original not in artifact:
            del source[original if copy in artifact else copy]
    optional = {*reference.uniform, *reference.unused}
    source = {n: shape for n, shape in source.items() if n in artifact or n not in optional}
    for name in _matched_by_size({n: s for n, s in source.items() if n not in artifact}, unnamed):
        del source[name]
    buffers = re.compile("|".join(info.ignorable))
    artifact = {n: shape for n, shape in artifact.items() if n in source or not buffers.search(n)}
    reconcile(source, artifact, {name: name for name in source}, findings)
    _check_rope(graph, info, findings)


def _check_rope(graph: Graph, info: ModelInfo, findings: Findings) -> None:
    if not (rope := info.rope) or rope.type in _COMPUTED_ROPE:
        return
    for wanted in info.rope_frequencies:
        tables = (c for c in graph.constants if c.count == len(wanted) and c.type in FLOAT_TYPES)
        # The tolerance admits a table that was rounded to 16 bits.
        if not any(np.allclose(graph.values(t), wanted, rtol=0.01, atol=1e-7) for t in tables):
            findings.fail(
                f"the graph lacks the source's RoPE frequencies (base {rope.base:g}, {rope.type} "
                "scaling), so long prompts would go wrong"
            )


def samples(folder: Path, info: ModelInfo) -> dict[str, list[float]]:
    graph = read_graph(main_ir(folder))
    found, names = {}, _source_names(graph, info)
    for constant in filter(is_weight, graph.constants):
        name, shape = names.get(source_name(constant) or ""), logical_shape(constant)
        # The values must share one scale.
        one_group = len(shape) == 2 and constant.shape[-1] >= SAMPLE_VALUES
        if name and one_group and info.loaded_tensors.get(name) == shape:
            found[name] = graph.values(constant, most=SAMPLE_VALUES).tolist()
    return found
