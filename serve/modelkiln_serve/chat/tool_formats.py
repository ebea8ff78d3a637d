"""How a model writes tool calls and reasoning, read from its chat template."""

from dataclasses import dataclass

THINK_START, THINK_END = "<think>", "</think>"


@dataclass(frozen=True)
class ToolCallFormat:
    name: str
    """Also the name of OpenVINO Model Server's `tool_parser` for this form."""
    start: str
    """The marker before a call."""
    opening: str
    """All that the model writes before a call's JSON object."""
    fillers: tuple[str, ...]
    """What may stand between and after calls, besides whitespace."""
    arguments_key: str = "arguments"
    bare: bool = False
    """Whether a reply that starts with a JSON object can be a call, with no marker."""

    @property
    def markers(self) -> tuple[str, ...]:
        return (self.start, *self.fillers)


HERMES = ToolCallFormat("hermes3", "<tool_call>", "<tool_call>\n", ("</tool_call>",))
LLAMA3 = ToolCallFormat("llama3", "<|python_tag|>", "", (";",), "parameters", bare=True)
MISTRAL = ToolCallFormat("mistral", "[TOOL_CALLS]", "[TOOL_CALLS][", (",", "[", "]"))


def tool_form(template: str) -> ToolCallFormat | None:
    """None if the template shows no tool calls, or shows them in a form that is not parsed."""
    # Some families put XML, or the name, where these forms have a JSON object.
    if any(sign in template for sign in ("<function=", "<arg_key>", "[ARGS]")):
        return None
    if HERMES.start in template:
        return HERMES
    if MISTRAL.start in template:
        return MISTRAL
    if "<|start_header_id|>" in template and "ipython" in template:
        return LLAMA3
    return None


def has_think_tags(template: str) -> bool:
    return THINK_END in template or THINK_START in template


def ovms_parsers(template: str | None) -> dict[str, str]:
    """The fields of an OpenVINO Model Server graph that parse replies as this server does."""
    parsers = {}
    if form := tool_form(template or ""):
        parsers["tool_parser"] = form.name
    if has_think_tags(template or ""):
        parsers["reasoning_parser"] = "qwen3"
    return parsers
