"""Translates the tools of a Responses request into functions, which are all a template knows."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationError,
    field_validator,
    model_validator,
)

from modelkiln_serve.api.bodies import Part
from modelkiln_serve.api.errors import ApiError, quoted
from modelkiln_serve.api.openai.requests import FREE_TEXT, MAX_TOOLS, ToolName
from modelkiln_serve.api.reply import Json

SEARCH = "tool_search"
_TYPES = ("function", "custom", "namespace", SEARCH)


def shown_name(namespace: str | None, name: str) -> str:
    """Returns the name under which the model sees a tool, with its namespace as a prefix."""
    # Some templates write a call as Python, or give a dot a meaning of their own.
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def _is_needless(tool: Any) -> bool:
    """Tells whether to drop a tool silently: web search, or a tool search run by the server.

    Codex always offers web search. A tool search is needless, since all tools are shown.
    """
    match tool:
        case {"type": "tool_search"}:
            return bool(tool.get("execution") != "client")
        case {"type": str(kind)}:
            return kind.startswith("web_search")
    return False


def _without_needless(tools: Any) -> Any:
    return [tool for tool in tools if not _is_needless(tool)] if isinstance(tools, list) else tools


Tools = Annotated[list["Tool"], Field(fail_fast=True), BeforeValidator(_without_needless)]


class Format(Part):
    type: Literal["text", "grammar"] = "text"
    syntax: str = ""
    definition: str = ""


class Tool(Part):
    """A function, a custom tool with free text as its input, a namespace or a tool search."""

    type: str
    name: ToolName = SEARCH
    description: str | None = None
    parameters: Json | None = None
    format: Format = Format()
    tools: Tools = Field([], max_length=MAX_TOOLS)
    _namespace: str | None = PrivateAttr(None)

    @field_validator("type")
    @classmethod
    def _is_client_tool(cls, kind: str) -> str:
        if kind not in _TYPES:
            raise ValueError(f"this server has no tool {quoted(kind)}; give it as a function")
        return kind

    @model_validator(mode="after")
    def _has_required_keys(self) -> Self:
        self.require(self.type, *["name"] * (self.type != SEARCH))
        if any(member.type not in ("function", "custom") for member in self.tools):
            raise ValueError("a namespace holds only function and custom tools")
        return self

    @property
    def namespace(self) -> str | None:
        return self._namespace

    @property
    def shown_name(self) -> str:
        return shown_name(self.namespace, self.name)

    def members(self) -> list["Tool"]:
        """Returns a namespace's tools, or else this tool. The first also describes the group."""
        if self.type != "namespace":
            return [self]
        members = [member.model_copy() for member in self.tools]
        for member in members:
            member._namespace = self.name
        if members and self.description:
            group = f"About all {shown_name(self.name, '*')} tools: {self.description}"
            members[0].description = _lines(members[0].description, group)
        return members

    def as_chat(self) -> Json:
        description, parameters = self.description, self.parameters
        if self.type == "custom":
            text = {"type": "string", "description": "The tool's whole input, as plain text."}
            parameters = {"type": "object", "properties": {FREE_TEXT: text}}
            parameters |= {"required": [FREE_TEXT], "additionalProperties": False}
            if grammar := self.format.definition:
                rule = f"The input must match this {self.format.syntax} grammar:"
                description = _lines(description, rule, grammar)
        function = {"name": self.shown_name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}


def _lines(*lines: str | None) -> str:
    return "\n".join(filter(None, lines))


class Reference(Part):
    """A pointer to one tool, or to all tools of a namespace."""

    type: str
    name: str = ""
    namespace: str | None = None

    def covers(self, tool: Tool) -> bool:
        if self.type == "namespace":
            return tool.namespace == self.name
        return tool.name == (self.name or self.type) and self.namespace in (None, tool.namespace)


class ToolChoice(Reference):
    """A `tool_choice` that names a tool, or lists the allowed ones."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[Reference] = Field([], max_length=MAX_TOOLS, fail_fast=True)

    def as_chat(self, offered: dict[str, Tool]) -> Json:
        def function(name: str) -> Json:
            return {"type": "function", "function": {"name": name}}

        def named(wanted: Reference) -> list[Json]:
            exact = shown_name(wanted.namespace, wanted.name or wanted.type)
            found = [name for name, tool in offered.items() if wanted.covers(tool)]
            return list(map(function, [exact] if exact in found or not found else found))

        if self.type != "allowed_tools":
            mode, tools = "required", named(self)
            if len(tools) == 1:
                return tools[0]
        else:
            wanted = (one for one in self.tools if not one.type.startswith("web_search"))
            mode, tools = self.mode, [tool for one in wanted for tool in named(one)]
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


class Entry(Part):
    """A tool that the history adds: a new definition, or a reference to an earlier one."""

    definition: Json | None = None
    reference: Reference | None = None


class ToolChanges(Part):
    """What an item of the history does to the tools. A plain list of tools adds them."""

    add: list[Entry] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    remove: list[Reference] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    replace: list[Entry] | None = Field(None, max_length=MAX_TOOLS, fail_fast=True)

    @model_validator(mode="wrap")
    @classmethod
    def _from_list(cls, data: Any, validate: Any) -> Any:
        is_list = isinstance(data, list)
        return validate({"add": [{"definition": tool} for tool in data]} if is_list else data)


class Toolbox:
    """Tracks the tools that a request defines, and which of them are on offer."""

    def __init__(self, tools: list[Tool]) -> None:
        self._defined: dict[str, Tool] = {}
        self._removed: set[str] = set()
        for tool in tools:
            self._define(tool)

    def update(self, changes: ToolChanges | None) -> None:
        if changes is None:
            return
        if changes.replace is not None:
            self._removed = set(self._defined)
        for reference in changes.remove:
            self._removed |= self._covered(reference)
        for entry in changes.replace or changes.add:
            if entry.reference:
                self._removed -= self._covered(entry.reference)
            elif not _is_needless(entry.definition):
                # History may define a tool that another provider ran.
                with suppress(ValidationError):
                    self._define(Tool.model_validate(entry.definition))

    def offered(self) -> dict[str, Tool]:
        return {name: tool for name, tool in self._defined.items() if name not in self._removed}

    def _covered(self, reference: Reference) -> set[str]:
        return {name for name, tool in self._defined.items() if reference.covers(tool)}

    def _define(self, tool: Tool) -> None:
        for member in tool.members():
            name = member.shown_name
            if self._defined.get(name, member).namespace != member.namespace:
                raise ApiError(400, f"Two tools would both be named {quoted(name)}.", "tools")
            if name not in self._defined and len(self._defined) == MAX_TOOLS:
                message = f"The tools, with those in namespaces, are over the limit of {MAX_TOOLS}."
                raise ApiError(400, message, "tools", "invalid_value")
            self._defined[name] = member
            self._removed.discard(name)
