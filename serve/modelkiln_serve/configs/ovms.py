"""Reads an OpenVINO Model Server `config.json` and its graphs, resolving paths as it does."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln_serve.common.documents import read_json, read_text
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.configs.entry import ConfigEntry, pooling_named
from modelkiln_serve.configs.pbtxt import parse_pbtxt, values_of

CONFIG_FILE = "config.json"
GRAPH_FILE = "graph.pbtxt"
MODEL_LIST, GRAPH_LIST = "model_config_list", "mediapipe_config_list"

_ROOT_KEYS = {MODEL_LIST, GRAPH_LIST, "pipeline_config_list", "monitoring"}
_ROOT_KEYS |= {"custom_loader_config_list", "custom_node_library_config_list"}
_GRAPH_KEYS = {"name", "base_path", "graph_path", "subconfig"}
# Each calculator that we know, with the tags of its inputs, outputs and side packets.
_CALCULATORS = {
    "HttpLLMCalculator": (
        {"HTTP_REQUEST_PAYLOAD", "LOOPBACK"},
        {"HTTP_RESPONSE_PAYLOAD", "LOOPBACK"},
        {"LLM_NODE_RESOURCES"},
    ),
    "EmbeddingsCalculatorOV": (
        {"REQUEST_PAYLOAD"},
        {"RESPONSE_PAYLOAD"},
        {"EMBEDDINGS_NODE_RESOURCES"},
    ),
    "RerankCalculatorOV": ({"REQUEST_PAYLOAD"}, {"RESPONSE_PAYLOAD"}, {"RERANK_NODE_RESOURCES"}),
}
_STREAMS = ("input_stream", "output_stream", "input_side_packet")
_LIMITS = {"max_num_seqs": "parallel", "max_tokens_limit": "max_tokens"}
_NARROW_CACHE = re.compile(r"KV_CACHE_PRECISION\W+[ui]8")


def is_server_config(path: Path) -> bool:
    """Tells the server's `config.json` from a model's own, which has the same file name."""
    try:
        return path.is_file() and not {MODEL_LIST, GRAPH_LIST}.isdisjoint(read_json(path))
    except InputError:
        return False


def load_config(path: Path) -> dict[str, Any]:
    """Reads the config, and raises InputError for what the server's schema would refuse."""
    config = read_json(path)
    if MODEL_LIST not in config:
        raise InputError(f"{path} has no {MODEL_LIST}, which OpenVINO Model Server requires")
    if unknown := sorted(config.keys() - _ROOT_KEYS):
        raise InputError(f"{path} has keys that OpenVINO Model Server refuses: {unknown}")
    for key in (MODEL_LIST, GRAPH_LIST):
        if not isinstance(config.get(key, []), list):
            raise InputError(f"{path}: {key} must be a list")
    for item in listed_items(config):
        if not isinstance(item, dict) or not isinstance(item.get("name"), str):
            raise InputError(f"{path}: entry {item!r} has no name where the server looks for it")
        if not all(isinstance(item.get(key, ""), str) for key in _GRAPH_KEYS):
            raise InputError(f"{path}: the paths of entry {item['name']!r} must be text")
    for item in config.get(GRAPH_LIST, []):
        if unknown := sorted(item.keys() - _GRAPH_KEYS):
            raise InputError(f"{path}: entry {item['name']!r} has unknown keys {unknown}")
    return config


def listed_items(config: dict[str, Any]) -> list[Any]:
    wrapped = [i.get("config", [i]) if isinstance(i, dict) else i for i in config[MODEL_LIST]]
    return [*wrapped, *config.get(GRAPH_LIST, [])]


def read_config(path: Path) -> list[ConfigEntry]:
    """Lists the language models, embedders and rerankers of a config that are on this machine."""
    entries = []
    for item in listed_items(load_config(path)):
        if "://" in item.get("base_path", ""):
            continue
        base = path.parent / (item.get("base_path") or item["name"])
        graphs = [base / item.get("graph_path", GRAPH_FILE), base / "1" / GRAPH_FILE]
        graph = next((graph for graph in graphs if graph.is_file()), None)
        entry = read_graph(graph, item["name"]) if graph else graphless_entry(base, item["name"])
        entries += [entry] if entry else []
    return entries


def _generates_text(xml: Path) -> bool:
    with xml.open("rb") as file:
        inputs = file.read(16384)
    return any(name in inputs for name in (b"beam_idx", b"past_key_values"))


def graphless_entry(base: Path, name: str) -> ConfigEntry | None:
    """Describes the fault of an entry that has no graph.

    Returns None for a classic model that needs no graph, such as an image classifier.
    """
    versions = sorted(xml.parent for xml in base.glob("[0-9]*/*.xml") if _generates_text(xml))
    if not versions and any(base.glob("[0-9]*/*")):
        return None
    if not base.is_dir():
        fault = f"{name!r} points at {base}, which does not exist"
    elif versions:
        fault = (
            f"{name!r} has its IR in the classic version folder {versions[-1].name}/ and no "
            f"{GRAPH_FILE}: OpenVINO Model Server would show it as AVAILABLE and answer "
            f"completions with 404; move the files up into {base.name}/, beside a {GRAPH_FILE}"
        )
    else:
        fault = f"{name!r} has no {GRAPH_FILE} in {base}, so completions would answer 404"
    return ConfigEntry([name], "openvino", versions[-1] if versions else base, fault=fault)


def read_graph(graph: Path, name: str) -> ConfigEntry | None:
    """Reads a graph's entry. Returns None if it is no language model, embedder or reranker."""
    try:
        fields = parse_pbtxt(read_text(graph))
    except (ValueError, InputError) as error:
        return ConfigEntry([name], "openvino", graph.parent, fault=f"{graph} is damaged: {error}")
    calculators = values_of(fields, "calculator")
    known = next((name for name in calculators if name in _CALCULATORS), None)
    if calculators and not known:
        return None
    lacking = [key for key in ("calculator", "models_path") if not values_of(fields, key)]
    for key, tags in zip(_STREAMS, _CALCULATORS.get(known or "", ()), strict=False):
        present = {value.partition(":")[0] for value in values_of(fields, key)}
        lacking += [f"{key} {tag}" for tag in sorted(tags - present)]
    if lacking:
        fault = f"{graph} lacks {', '.join(lacking)}"
        return ConfigEntry([name], "openvino", graph.parent, fault=fault)
    path = graph.parent / values_of(fields, "models_path")[0]
    limits = {
        option: int(value)
        for key, option in _LIMITS.items()
        for value in values_of(fields, key)
        if value.isdecimal() and int(value)
    }
    device = next(iter(values_of(fields, "device") + values_of(fields, "target_device")), "CPU")
    # An embeddings graph that names no pooling takes the first token.
    unset = "cls" if known == "EmbeddingsCalculatorOV" else ""
    pooling = pooling_named(next(iter(values_of(fields, "pooling")), unset))
    absent = None if path.exists() else f"{graph} points at {path}, which does not exist"
    narrow = any(map(_NARROW_CACHE.search, values_of(fields, "plugin_config")))
    entry = ConfigEntry([name], "openvino", path, device, limits, absent, pooling=pooling)
    return replace(entry, kv_cache="q8") if narrow else entry
