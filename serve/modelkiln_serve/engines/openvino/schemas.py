"""Refuses, before it reaches the pipeline, a JSON schema that GenAI would not enforce.

GenAI compiles a schema in the middle of a step. A keyword that it does not know is ignored, and
an error there would fail every request in the batch.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import openvino
import openvino.opset13 as ops
import openvino_genai
from llguidance import LLMatcher, LLParserLimits

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.openvino.tokenizer import IrTokenizer

# Compiling holds up every running reply, for a time that grows with the bounds of strings.
MAX_STRING_BOUNDS = 20_000

_IGNORED = frozenset({"multipleOf", "minProperties", "maxProperties", "patternProperties"})
_CONSTRAINTS = frozenset(
    {"properties", "required", "additionalProperties", "items", "prefixItems", "minItems"}
    | {"maxItems", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength"}
    | {"maxLength", "pattern", "format", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
)
# GenAI follows one of these and drops the constraints beside it.
_SOLITARY = frozenset({"anyOf", "oneOf", "allOf", "$ref", "pattern", "format"})


class SchemaChecker:
    def __init__(self, tokenizer: IrTokenizer) -> None:
        self._rehearsal = _constant_pipeline(tokenizer)

    def check(self, schema: dict[str, Any]) -> None:
        if fault := _invalid(schema) or _unenforced(schema) or self._uncompilable(schema):
            raise RefusedError(f"The JSON schema cannot be enforced: {fault[:300]}")

    def _uncompilable(self, schema: dict[str, Any]) -> str | None:
        output = openvino_genai.StructuredOutputConfig(json_schema=json.dumps(schema))
        config = openvino_genai.GenerationConfig(max_new_tokens=1, structured_output_config=output)
        try:
            self._rehearsal.generate(openvino.Tensor(np.zeros((1, 1), np.int64)), config)
        except RuntimeError as error:
            return re.split(r"\.(?:cc|cpp|h):\d+:", str(error))[-1].strip()
        return None


def _invalid(schema: dict[str, Any]) -> str | None:
    """What the GGUF engine would refuse, too."""
    try:
        grammar = LLMatcher.grammar_from_json_schema(schema)
    except ValueError as error:
        return str(error)
    return str(LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False)))


def _unenforced(schema: dict[str, Any]) -> str | None:
    bounds = 0
    for node in _subschemas(schema):
        constraints = _CONSTRAINTS & node.keys()
        if ignored := _IGNORED & node.keys():
            return f"OpenVINO GenAI ignores {min(ignored)}"
        if len(constraints) > 1 and constraints & _SOLITARY:
            return f"OpenVINO GenAI cannot combine {' and '.join(sorted(constraints))}"
        if isinstance(node.get("allOf"), list) and len(node["allOf"]) > 1:
            return "OpenVINO GenAI ignores an allOf of several schemas"
        required, properties = node.get("required"), node.get("properties")
        described = list(properties) if isinstance(properties, dict) else []
        if isinstance(required, list) and any(name not in described for name in required):
            return "OpenVINO GenAI ignores a required name that is not in properties"
        repeats = re.findall(r"(\d{1,12}),?\}", str(node.get("pattern", "")))
        lengths = [node.get("minLength"), node.get("maxLength"), *map(int, repeats)]
        bounds += sum(int(length) for length in lengths if isinstance(length, int | float))
    if bounds > MAX_STRING_BOUNDS:
        return f"its string lengths add up to {bounds}, over the limit of {MAX_STRING_BOUNDS}"
    return None


def _subschemas(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for key in ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf"):
            yield from _subschemas(node.get(key))
        for key in ("properties", "$defs", "definitions"):
            if isinstance(node.get(key), dict):
                yield from _subschemas(list(node[key].values()))


def _constant_pipeline(tokenizer: IrTokenizer) -> Any:
    """A model whose logits are all zero. GenAI compiles schemas only while it generates."""
    inputs = [
        ops.parameter([-1, -1], np.int64, name="input_ids"),
        ops.parameter([-1, -1], np.int64, name="attention_mask"),
        ops.parameter([-1], np.int32, name="beam_idx"),
    ]
    shape = ops.concat([ops.shape_of(inputs[0]), ops.constant([tokenizer.size], np.int64)], 0)
    logits = ops.broadcast(ops.constant(np.float32(0)), shape)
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
