"""Chooses OpenVINO Model Server's tool and reasoning parsers by the markers in a chat template.

The markers and their order agree with that server's own detection, which only its latest releases
have (src/llm/io_processing/chat_template/analyzer.cpp).
"""

from typing import NamedTuple

_THINK_TAGS = ("<think>", "</think>")


class _Family(NamedTuple):
    markers: tuple[str, ...]
    """The strings that a template of this family must all contain."""
    tool_parser: str | None
    reasoning_parser: str | None = None
    """The family's own reasoning parser. Without one, think tags are parsed as Qwen3's."""


_FAMILIES = (
    _Family(("<|channel|>",), "gptoss", "gptoss"),
    _Family(("<|start|>", "<|message|>", "<|eom|>", "<|eot|>"), "onyx", "onyx"),
    _Family(("<|tool_call>call:",), "gemma4", "gemma4"),
    _Family(("<function=", "<parameter=", "</parameter>"), "qwen3coder"),
    _Family(('<param name="',), "minicpm5", "minicpm5"),
    _Family(("<|tool_call_start|>", "message.thinking"), "lfm2", "lfm2"),
    _Family(("keep_past_thinking", "message.thinking"), "lfm2", "lfm2"),
    _Family(("<|tool_call_start|>",), "lfm2"),
    _Family(("<|assistant_tool_call|>",), "lfm2"),
    _Family(("keep_past_thinking",), "lfm2"),
    _Family(("functools",), "phi4"),
    _Family(("[TOOL_CALLS]", "[ARGS]"), "devstral"),
    _Family(("[TOOL_CALLS]",), "mistral"),
    _Family(("[AVAILABLE_TOOLS]",), "mistral"),
    # These use another family's marker, but what follows it is not JSON, so they get no parser.
    _Family(("<arg_key>",), None),
    _Family(("<function=",), None),
    _Family(("<|python_tag|>",), "llama3"),
    _Family(("<tool_call>", "</tool_call>"), "hermes3"),
    # Llama 3.2 writes its calls with no marker.
    _Family(("<|start_header_id|>", "ipython"), "llama3"),
    _Family((), None),
)
_FIRST_RELEASES = {
    **dict.fromkeys(("hermes3", "llama3", "mistral", "phi4", "qwen3"), "2025.3"),
    **dict.fromkeys(("gptoss", "qwen3coder"), "2025.4"),
    "devstral": "2026.0",
    **dict.fromkeys(("gemma4", "lfm2"), "2026.2"),
    "minicpm5": "2026.3",
    "onyx": "2026.4",
}
_LFM2_REASONING_RELEASE = "2026.3"


def parsers_for(template: str | None) -> dict[str, str]:
    """Returns the graph's `tool_parser` and `reasoning_parser` fields for a chat template."""
    text = template or ""
    family = next(f for f in _FAMILIES if all(marker in text for marker in f.markers))
    # LFM2's templates name think tags whether or not the model reasons.
    thinks = family.tool_parser != "lfm2" and any(tag in text for tag in _THINK_TAGS)
    reasoning = family.reasoning_parser or ("qwen3" if thinks else None)
    fields = {"tool_parser": family.tool_parser, "reasoning_parser": reasoning}
    return {field: name for field, name in fields.items() if name}


def first_releases(parsers: dict[str, str]) -> list[str]:
    later = [_LFM2_REASONING_RELEASE] if parsers.get("reasoning_parser") == "lfm2" else []
    return later + [_FIRST_RELEASES[name] for name in parsers.values() if name in _FIRST_RELEASES]
