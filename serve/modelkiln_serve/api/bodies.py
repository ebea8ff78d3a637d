"""Parses and validates a request's body. Its values are counted before any object is built."""

import codecs
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from modelkiln_serve.api.errors import ApiError, quoted

# A parsed value takes far more memory than its text. Only token ids come by the million.
MAX_CONTAINERS, MAX_STRINGS, MAX_VALUES = 50_000, 250_000, 1_200_000


class Part(BaseModel):
    """A JSON object in a request, where null means unset and unknown keys are ignored.

    Clients send messages back with whatever keys they were given.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_unset(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be a JSON object")
        return {key: value for key, value in data.items() if value is not None}

    def require(self, kind: str, *keys: str) -> None:
        """Raises ValueError if a key is missing that an object of the type `kind` needs."""
        if missing := [key for key in keys if key not in self.model_fields_set]:
            raise ValueError(f"type {kind} needs the key {missing[0]}")


class ModelRequest(Part):
    """The body of a request to a model. An unknown setting is refused, never ignored."""

    model_config = ConfigDict(extra="forbid")

    # These are for a provider's billing, storage and routing, or only hint at speed or style.
    without_effect: ClassVar[frozenset[str]] = frozenset(
        {"user", "store", "metadata", "service_tier", "safety_identifier", "verbosity"}
        | {"prompt_cache_options", "prompt_cache_retention", "prediction"}
    )

    model: str
    prompt_cache_key: str | None = Field(None, max_length=1024)
    cache_prompt: bool = True


Body = TypeVar("Body", bound=ModelRequest)


def parse_body(kind: type[Body], data: bytes) -> Body:
    """Parses a body as `kind`. Raises a 400 for bad JSON, an unknown key or an invalid value."""
    _require_few_values(data)
    try:
        # Unlike `json`, this parser limits nesting and refuses NaN and lone surrogates.
        text = data.removeprefix(codecs.BOM_UTF8)
        document = from_json(text, allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.", code="invalid_json") from error
    if not isinstance(document, dict):
        raise ApiError(400, "The body must be a JSON object.", code="invalid_json")
    fields = kind.model_fields
    for key, value in document.items():
        if key not in fields and key not in kind.without_effect and value is not None:
            message = f"{quoted(key)} is not a setting that this server supports."
            raise ApiError(400, message, key[:100], "unknown_parameter")
    return validated(kind, {key: value for key, value in document.items() if key in fields})


def validated(kind: type[Body], document: dict[str, Any]) -> Body:
    """Validates a document as `kind`, and turns the first error into a 400 that names its key."""
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))[:100]
        message = f"{param}: {first['msg'].removeprefix('Value error, ')[:300]}."
        raise ApiError(400, message, param, "invalid_value") from error


def _require_few_values(data: bytes) -> None:
    """Refuses a body with too many strings, containers or values, without parsing it."""

    def require(count: int, most: int, what: str) -> None:
        if count > most:
            message = f"The body holds {count} {what}, over the limit of {most}."
            raise ApiError(400, message, code="too_many_values")

    if len(data) > 2 * MAX_CONTAINERS:
        # Without escapes, every second piece between quotes is the inside of a string.
        plain = data.replace(b"\\\\", b"").replace(b'\\"', b"")
        require(plain.count(b'"') // 2, MAX_STRINGS, "strings and keys")
        signs = b"".join(plain.split(b'"')[::2])
        require(signs.count(b"[") + signs.count(b"{"), MAX_CONTAINERS, "lists and objects")
        require(signs.count(b","), MAX_VALUES, "values")
