"""A job: reads an IR with the real runtime, and sees which weights reach an output."""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import openvino

from modelkiln.formats.inspecting import RuntimeView
from modelkiln.formats.openvino.ir import FLOAT_TYPES, Constant, Graph, read_graph
from modelkiln.formats.openvino.weights import source_name
from modelkiln_serve.engines import list_devices
from modelkiln_serve.model.files import model_irs

_CHUNK = 2**24


def _is_finite(graph: Graph, constant: Constant) -> bool:
    # An attention mask may be filled with minus infinity.
    may_be_a_mask = not constant.name.startswith("self.")
    for start in range(0, constant.count, _CHUNK):
        values = graph.values(constant, start, _CHUNK)
        if not (np.isfinite(values) | (may_be_a_mask & (values < 0))).all():
            return False
    return True


def inspect(path: Path) -> RuntimeView:
    views = list(map(_inspect_graph, model_irs(path)))
    return RuntimeView(
        error=next((view.error for view in views if view.error), None),
        unconsumed=[name for view in views for name in view.unconsumed],
        non_finite=[name for view in views for name in view.non_finite],
    )


def _inspect_graph(xml: Path) -> RuntimeView:
    graph = read_graph(xml)
    floats = (c for c in graph.constants if c.type in FLOAT_TYPES and c.count > 1)
    view = RuntimeView(
        non_finite=[
            c.name.removeprefix("self.").replace("_openvino_orig_", "")
            for c in floats
            if not _is_finite(graph, c)
        ]
    )
    try:
        model = openvino.Core().read_model(xml)
    except RuntimeError as error:
        lines = [line for line in str(error).splitlines() if line and "Exception from" not in line]
        view.error = " ".join(lines)[:500]
        return view
    used = {operation.get_friendly_name() for operation in model.get_ops()}
    view.unconsumed = [n for c in graph.constants if (n := source_name(c)) and c.name not in used]
    return view


def describe_runtime() -> dict[str, object]:
    build = f"OpenVINO GenAI {version('openvino-genai')}"
    return {"devices": list_devices("openvino"), "build": build}
