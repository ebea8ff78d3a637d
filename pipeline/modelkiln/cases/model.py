"""Defines a case, which is one request and what its answer must satisfy."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from modelkiln.recipe.errors import OptionError
from modelkiln.recipe.keys import Listed
from modelkiln_serve.model.settings import Task

CASES_FILE = "modelkiln-cases.json"
DEFAULT_MAX_TOKENS = 512
_LONGEST_REGEX = 2000


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("it is empty")
    return text


Text = Annotated[str, AfterValidator(_not_blank)]
Json = dict[str, Any]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class ToolCall(_Part):
    name: Text
    arguments: Json = {}

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value


class Expect(_Part):
    """What an answer must satisfy. Every expectation that is set must hold."""

    answer: Text | None = None
    number: float | None = Field(None, allow_inf_nan=False)
    equals: str | None = None
    contains: Annotated[list[Text], Listed] = []
    not_contains: Annotated[list[Text], Listed] = []
    regex: str | None = Field(None, min_length=1, max_length=_LONGEST_REGEX)
    json_schema: Json | None = None
    tool_call: ToolCall | None = None
    no_tool_call: bool = False
    top: int | str | None = None
    nearest: int | str | None = None

    @field_validator("equals", "contains", "not_contains", mode="before")
    @classmethod
    def _is_no_fraction(cls, value: Any) -> Any:
        if any(isinstance(one, float) for one in (value if isinstance(value, list) else [value])):
            raise ValueError("put this number in quotes, since 47.50 and 47.5 are different texts")
        return value

    @field_validator("regex")
    @classmethod
    def _compiles(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"not a valid regular expression: {error}") from error
        return pattern

    @field_validator("json_schema")
    @classmethod
    def _is_schema(cls, schema: Json | None) -> Json | None:
        from jsonschema import SchemaError, validators

        try:
            validators.validator_for(schema or {}).check_schema(schema or {})
        except (SchemaError, TypeError, AttributeError) as error:
            raise ValueError(f"not a valid JSON Schema: {str(error).splitlines()[0]}") from error
        if outside := next((ref for ref in _references(schema) if not ref.startswith("#")), None):
            raise ValueError(f"$ref {outside!r} leaves the schema; put it under $defs")
        return schema

    @property
    def kinds(self) -> Json:
        return self.model_dump(exclude_defaults=True)


def _references(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and isinstance(node.get("$ref"), str):
        yield node["$ref"]
    for child in (
        node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    ):
        yield from _references(child)


class Case(_Part):
    """One request, and what is expected of its answer."""

    name: str = ""
    prompt: Text | None = None
    system: str | None = None
    messages: list[Json] = []
    images: Annotated[list[Text], Listed] = []
    """The case's images. They are data URLs once the cases file has been read."""
    tools: Annotated[list[Json], Listed] = []
    documents: list[Text] = []
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)
    chat_template_kwargs: Json = {}
    expect: Expect = Expect()
    line: int = 0

    @model_validator(mode="after")
    def _can_be_asked_and_can_fail(self) -> Self:
        expect = self.expect
        if bool(self.prompt) == bool(self.messages):
            raise OptionError("prompt", "give a prompt, or else messages, but not both")
        if self.images and self.messages:
            raise OptionError("images", "with `messages`, an image is an image_url part of one")
        if not expect.kinds:
            raise OptionError(
                "expect", f"nothing is expected; give {', '.join(Expect.model_fields)}"
            )
        offered = [tool.get("function") for tool in self.tools]
        names = [function.get("name") for function in offered if isinstance(function, dict)]
        if expect.tool_call and expect.tool_call.name not in names:
            problem = f"the expected call, {expect.tool_call.name}, is not among the case's tools"
            raise OptionError("tools", problem)
        if expect.no_tool_call and (expect.tool_call or not names):
            raise OptionError("no_tool_call", "it needs `tools`, and no `tool_call` beside it")
        for key in ("top", "nearest"):
            if (wanted := getattr(expect, key)) is not None:
                setattr(expect, key, self._index_of(wanted, key))
        return self

    def _index_of(self, wanted: int | str, key: str) -> int:
        if len(self.documents) < 2:
            raise OptionError("documents", f"`{key}` needs at least two to choose from")
        texts = [document.strip() for document in self.documents]
        if isinstance(wanted, str) and wanted.strip() in texts:
            return texts.index(wanted.strip())
        if str(wanted).strip() in map(str, range(len(texts))):
            return int(wanted)
        problem = f"must be one of the documents, or its index from 0 to {len(texts) - 1}"
        raise OptionError(("expect", key), problem)

    @property
    def id(self) -> str:
        """A digest of the case's content, which does not depend on its name or its line."""
        content = self.model_dump(exclude={"line", "name"}, exclude_defaults=True)
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def chat(self) -> list[Json]:
        parts: list[Json] = [{"type": "image_url", "image_url": {"url": u}} for u in self.images]
        content = [*parts, {"type": "text", "text": self.prompt}] if parts else self.prompt
        system: list[Json] = [{"role": "system", "content": self.system}] if self.system else []
        return system + (self.messages or [{"role": "user", "content": content}])

    @property
    def question(self) -> str:
        """The text that a report shows for the case: its prompt, or its last message."""
        content = self.chat[-1].get("content") or ""
        if isinstance(content, list):
            return " ".join(part.get("text") or "[image]" for part in content)
        return str(content)

    def request(self, model: str, task: Task) -> Json:
        """Builds the chat or completion request. It is greedy, to make the verdict repeatable."""
        body = {"model": model, "temperature": 0, "max_tokens": self.max_tokens}
        if task == "completion":
            return body | {"prompt": self.prompt}
        extras = self.model_dump(include={"tools", "chat_template_kwargs"}, exclude_defaults=True)
        return body | {"messages": self.chat} | extras


class Answer(BaseModel):
    """A model's answer to a case, from a server or from the source."""

    text: str = ""
    """The reply's text, without any reasoning."""
    calls: list[Json] = []
    """The tool calls. Each has `name`, and `arguments` as JSON text."""
    scores: list[float] = []
    """For each document, its relevance or its cosine with the prompt."""
    cut: bool = False
    reasoned: bool = False
    refusal: str | None = None

    @property
    def ran_out_reasoning(self) -> bool:
        """Whether it reasoned, and then had too few tokens left to finish."""
        return self.cut and self.reasoned

    @property
    def best(self) -> int:
        return self.scores.index(max(self.scores))

    def in_words(self, case: Case) -> str:
        if self.scores:
            return f"document {self.best}: {case.documents[self.best]}"
        calls = (f"{call['name']}({call['arguments']})" for call in self.calls)
        return " ".join(filter(None, [self.text, *calls]))


class CaseSet(BaseModel):
    """Cases together with the source's answers to them.

    A deferred artifact stores this, for a machine that has neither the cases file nor the source.
    """

    cases: list[Case]
    source_answers: dict[str, Answer] = {}
    """The source's answers, keyed by `Case.id`."""
