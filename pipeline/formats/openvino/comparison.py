"""Compares an IR with its source: tensors and RoPE."""

import math
from collections import Counter

import numpy as np

from pipeline.formats.openvino.ir import FLOAT_TYPES, Graph
from pipeline.formats.openvino.weights import inventory, is_weight, logical_shape, source_name
from pipeline.formats.reconcile import reconcile
from pipeline.gates.findings import Findings
from pipeline.source.reference import SAMPLE_VALUES, Blueprint

# These compute their frequencies inside the graph, from the prompt's length.
_COMPUTED_ROPE = ("dynamic", "longrope")


def check_against_source(graph: Graph, blueprint: Blueprint, findings: Findings) -> None:
    names = set(map(source_name, graph.constants))
    tensors = inventory(graph)
    artifact = {t.name: tuple(t.shape) for t in tensors if t.name in names}
    unnamed = Counter(math.prod(t.shape) for t in tensors if t.name not in names)
    source = dict(blueprint.loaded_tensors)
    for copy, original in blueprint.tied.items():
        if copy not in artifact or original not in artifact:
            del source[original if copy in artifact else copy]
    for name, shape in list(source.items()):
        if name not in artifact and unnamed[math.prod(shape)] > 0:
            unnamed[math.prod(shape)] -= 1
            del source[name]
    reconcile(source, artifact, {name: name for name in source}, findings)
    _check_rope(graph, blueprint, findings)


def _check_rope(graph: Graph, blueprint: Blueprint, findings: Findings) -> None:
    if not (rope := blueprint.rope) or rope.type in _COMPUTED_ROPE:
        return
    for wanted in blueprint.rope_frequencies:
        tables = (c for c in graph.constants if c.count == len(wanted) and c.type in FLOAT_TYPES)
        # The tolerance admits a table that was rounded to 16 bits.
        if not any(np.allclose(graph.values(t), wanted, rtol=0.01, atol=1e-7) for t in tables):
            findings.fail(
                f"the graph lacks the source's RoPE frequencies (base {rope.base:g}, {rope.type} "
                "scaling), so long prompts would go wrong"
            )


def samples(graph: Graph, blueprint: Blueprint) -> dict[str, list[float]]:
    found = {}
    for constant in filter(is_weight, graph.constants):
        name, shape = source_name(constant), logical_shape(constant)
        # The values must share one scale.
        one_group = len(shape) == 2 and constant.shape[-1] >= SAMPLE_VALUES
        if name and one_group and blueprint.loaded_tensors.get(name) == shape:
            found[name] = graph.values(constant, most=SAMPLE_VALUES).tolist()
    return found
