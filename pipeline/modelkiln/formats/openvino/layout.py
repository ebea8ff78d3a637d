"""Checks that an IR folder has what GenAI and OpenVINO Model Server need for its task."""

from pathlib import Path

from modelkiln.common.findings import Findings
from modelkiln.formats.openvino.ir import Graph, read_graph
from modelkiln_serve.common.documents import read_json
from modelkiln_serve.common.errors import KilnError
from modelkiln_serve.model.files import TEXT_EMBEDDINGS_IR, main_ir, model_irs
from modelkiln_serve.model.shape import shape_from_config
from modelkiln_serve.model.task import detect_task

_VISION_IRS = (TEXT_EMBEDDINGS_IR, "openvino_vision_embeddings_model.xml")


def check_layout(folder: Path, findings: Findings) -> None:
    task_config = detect_task(folder)
    names = ["openvino_tokenizer.xml", *(xml.name for xml in model_irs(folder)[1:])]
    names += [] if task_config.is_encoder else ["openvino_detokenizer.xml"]
    names += _VISION_IRS if task_config.task == "vision" else ()
    for name in dict.fromkeys(names):
        try:
            read_graph(folder / name)
        except KilnError as error:
            findings.fail(str(error))
    graph = read_graph(main_ir(folder))
    if not task_config.is_encoder:
        _check_batchable(
            graph,
            bool(shape_from_config(read_json(folder / "config.json")).caches.kv_layers),
            findings,
        )
    if task_config.task == "vision" and not any(folder.glob("*processor_config.json")):
        findings.fail("preprocessor_config.json is missing, so images would be prepared wrongly")


def _check_batchable(graph: Graph, attends: bool, findings: Findings) -> None:
    if "ReadValue" not in graph.operations or "beam_idx" not in graph.inputs:
        findings.fail("the IR is stateless, so it cannot be batched; export it as stateful")
    if attends and "ScaledDotProductAttention" not in graph.operations:
        findings.fail(
            "the IR has no fused attention (ScaledDotProductAttention), so it cannot be "
            "batched; export it with SDPA attention"
        )
