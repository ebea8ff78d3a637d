"""Compiles a JSON schema for GenAI ahead of time, on another thread.

GenAI compiles a schema in the middle of a step, which holds up every reply, and an error there
fails them all. But it keeps what it has compiled with the tokenizer, which pipelines can share.
"""

import os
import re
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino.opset13 as ops
import openvino_genai

from modelkiln_serve.engines.json_grammar import UnwritableError
from modelkiln_serve.engines.openvino.ebnf import ebnf_of
from modelkiln_serve.engines.openvino.schema_limits import too_costly
from modelkiln_serve.engines.openvino.tokenizer import IrTokenizer
from modelkiln_serve.engines.schemas import unenforceable

_NICENESS = 10


def _lower_priority() -> None:
    """Lowers this thread's priority on Linux. The compiler's eight threads inherit that."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _NICENESS)


class SchemaChecker:
    """Compiles schemas into the tokenizer's cache, and refuses those that GenAI cannot use."""

    def __init__(self, tokenizer: IrTokenizer) -> None:
        self._tokenizer, self._of_thread = tokenizer, threading.local()
        self._compilers = ThreadPoolExecutor(initializer=_lower_priority)

    def check(self, schema: dict[str, Any]) -> None:
        try:
            fault = too_costly(schema) or self._compile_error(ebnf_of(schema))
        except UnwritableError as error:
            fault = f"OpenVINO GenAI cannot follow {error}"
        if fault:
            raise unenforceable(fault)

    def _compile_error(self, grammar: str) -> str | None:
        """Compiles a grammar by generating one token with it, and returns GenAI's error, if any."""
        if not hasattr(self._of_thread, "pipeline"):
            self._of_thread.pipeline = _constant_pipeline(self._tokenizer)
        output = openvino_genai.StructuredOutputConfig(grammar=grammar)
        config = openvino_genai.GenerationConfig(max_new_tokens=1, structured_output_config=output)
        prompt = openvino.Tensor(np.zeros((1, 1), np.int64))
        try:
            self._compilers.submit(self._of_thread.pipeline.generate, prompt, config).result()
        except RuntimeError as error:
            return re.split(r"\.(?:cc|cpp|h):\d+:", str(error))[-1].strip()
        return None


def _constant_pipeline(tokenizer: IrTokenizer) -> Any:
    """Builds a model whose logits are all zero, as GenAI compiles schemas only to generate."""
    inputs = model_inputs()
    shape = ops.concat([ops.shape_of(inputs[0]), ops.constant([tokenizer.size], np.int64)], 0)
    return pipeline_of(ops.broadcast(ops.constant(np.float32(0)), shape), inputs, tokenizer)


def model_inputs() -> list[Any]:
    return [
        ops.parameter([-1, -1], np.int64, name="input_ids"),
        ops.parameter([-1, -1], np.int64, name="attention_mask"),
        ops.parameter([-1], np.int32, name="beam_idx"),
    ]


def pipeline_of(logits: Any, inputs: list[Any], tokenizer: IrTokenizer) -> Any:
    """Wraps a graph that was built in memory in a GenAI pipeline on the CPU."""
    logits.output(0).set_names({"logits"})
    for parameter in inputs:
        parameter.output(0).set_names({parameter.friendly_name})
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.xml"
        openvino.save_model(openvino.Model([logits], inputs), path, compress_to_fp16=False)
        graph, weights = path.read_text("utf-8"), np.fromfile(path.with_suffix(".bin"), np.uint8)
    return openvino_genai.LLMPipeline(
        graph, openvino.Tensor(weights), tokenizer.genai, "CPU", ATTENTION_BACKEND="SDPA"
    )
