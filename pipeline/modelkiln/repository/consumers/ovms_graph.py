"""Writes OpenVINO Model Server's `graph.pbtxt`."""

import json
import math
from typing import Any

from modelkiln_serve.model.manifest import Manifest
from modelkiln_serve.model.task import TASKS

_GRAPH = """\
# Written by modelkiln from modelkiln.json. Needs OpenVINO Model Server {release} or later.
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node {{
  name: "llm"
  calculator: "HttpLLMCalculator"
  input_side_packet: "LLM_NODE_RESOURCES:llm"
  input_stream: "LOOPBACK:loopback"
  input_stream: "HTTP_REQUEST_PAYLOAD:input"
  output_stream: "LOOPBACK:loopback"
  output_stream: "HTTP_RESPONSE_PAYLOAD:output"
  input_stream_info {{
    tag_index: "LOOPBACK:0"
    back_edge: true
  }}
  input_stream_handler {{
    input_stream_handler: "SyncSetInputStreamHandler"
    options {{
      [mediapipe.SyncSetInputStreamHandlerOptions.ext] {{
        sync_set {{
          tag_index: "LOOPBACK:0"
        }}
      }}
    }}
  }}
  node_options {{
    [type.googleapis.com/mediapipe.LLMCalculatorOptions] {{
{options}
    }}
  }}
}}
"""
_ENCODER_GRAPH = """\
# Written by modelkiln from modelkiln.json. Needs OpenVINO Model Server {release} or later.
input_stream: "REQUEST_PAYLOAD:input"
output_stream: "RESPONSE_PAYLOAD:output"
node {{
  name: "{task}"
  calculator: "{kind}CalculatorOV"
  input_side_packet: "{packet}_NODE_RESOURCES:{task}_servable"
  input_stream: "REQUEST_PAYLOAD:input"
  output_stream: "RESPONSE_PAYLOAD:output"
  node_options {{
    [type.googleapis.com/mediapipe.{kind}CalculatorOVOptions] {{
{options}
    }}
  }}
}}
"""


def minimum_release(manifest: Manifest) -> str:
    if TASKS[manifest.task].is_encoder:
        return {None: "2025.2", "mean": "2025.4"}.get(manifest.serving.pooling, "2025.3")
    if manifest.serving.parsers:
        return "2025.3"
    return "2025.1" if manifest.device == "NPU" or manifest.task == "vision" else "2024.5"


def _graph_options(manifest: Manifest) -> dict[str, Any]:
    serving = manifest.serving
    options: dict[str, Any] = {"models_path": "./", "device": manifest.device}
    if manifest.device == "NPU":
        options["plugin_config"] = json.dumps({"MAX_PROMPT_LEN": serving.context})
    else:
        properties = {"KV_CACHE_PRECISION": "u8"} if serving.kv_cache == "q8" else {}
        if manifest.device.startswith("HETERO"):
            properties["MODEL_DISTRIBUTION_POLICY"] = "PIPELINE_PARALLEL"
        if properties:
            options["plugin_config"] = json.dumps(properties)
        options["cache_size"] = max(1, math.ceil(serving.kv_cache_bytes / 2**30))
        options["max_num_seqs"] = serving.parallel
        options["enable_prefix_caching"] = True
    if serving.max_tokens:
        options["max_tokens_limit"] = serving.max_tokens
    return options | serving.parsers


def _encoder_options(manifest: Manifest) -> dict[str, Any]:
    serving = manifest.serving
    options: dict[str, Any] = {"models_path": "./", "target_device": manifest.device}
    if manifest.task == "rerank":
        return options | {"max_position_embeddings": serving.context}
    # Left out, pooling is by the first token, which gives wrong vectors and no error.
    return options | {"normalize_embeddings": serving.normalize, "pooling": serving.pooling}


def render_graph(manifest: Manifest) -> bytes:
    task, is_encoder = manifest.task, TASKS[manifest.task].is_encoder
    options = _encoder_options(manifest) if is_encoder else _graph_options(manifest)
    lines = (
        f"      {key}: {value.upper() if key == 'pooling' else json.dumps(value)}"
        for key, value in options.items()
    )
    names = {"task": task, "kind": task.title(), "packet": task.upper()}
    template = _ENCODER_GRAPH if is_encoder else _GRAPH
    return template.format(
        release=minimum_release(manifest), options="\n".join(lines), **names
    ).encode()
