"""Defines the options of `deploy`. The rest of a deployment follows from the artifact."""

import hashlib
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, IPvAnyAddress

from modelkiln_serve.common.sizes import Size

ServerName = Literal["modelkiln", "ovms", "llama-server"]
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
# A pod's name is this one plus a suffix, and has at most 63 characters.
_LONGEST_NAME = 52


def _form(pattern: str, in_words: str, longest: int = 63) -> Any:
    return Field(pattern=f"^{pattern}$", description=in_words, max_length=longest)


_WORDS = "lower-case letters, digits and inner hyphens"
_IMAGE = _form(r"[\w\[][\w.:/@\[\]-]*", "an image's name, such as registry.example/bot:1", 512)
_NAME = _form(r"[a-z](?:[a-z0-9-]*[a-z0-9])?", f"{_WORDS}, with a letter first")
_SECRET = _form(rf"{_LABEL}(?:\.{_LABEL})*", f"{_WORDS} or dots", 253)
_RESOURCE = _form(r"[a-z0-9.-]+/[A-Za-z0-9_.-]{1,63}", "domain/name, such as amd.com/gpu", 317)


class DeployOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    image: Annotated[str, _IMAGE]
    server: ServerName = "modelkiln"
    server_image: Annotated[str | None, _IMAGE] = None
    name: Annotated[str | None, _NAME] = None
    namespace: Annotated[str | None, _form(_LABEL, _WORDS)] = None
    replicas: int = Field(1, ge=0, le=10_000)
    cpus: int | None = Field(None, ge=1, le=1024)
    memory: Size | None = None
    device_resource: Annotated[str | None, _RESOURCE] = None
    device_group: list[Annotated[int, Field(ge=0, lt=2**31)]] = []
    """The ids of the groups that own the device's files on the nodes."""
    host: IPvAnyAddress = Field("0.0.0.0", validate_default=True)
    port: int = Field(8000, ge=1024, le=65535)
    """The server's port. One below 1024 would need root."""
    api_key_secret: Annotated[str | None, _SECRET] = None
    pull_secret: Annotated[str | None, _SECRET] = None
    plain_http: bool = False


def resource_name(served_name: str) -> str:
    """Turns a served name into a Service's name, with a hash if it is too long or not ASCII."""
    words = re.sub("[^a-z0-9]+", "-", served_name.lower()).strip("-")
    name = words if words[:1].isalpha() else f"model-{words}"
    if served_name.isascii() and len(name) <= _LONGEST_NAME:
        return name.rstrip("-")
    mark = hashlib.sha256(served_name.encode()).hexdigest()[:8]
    return f"{name[: _LONGEST_NAME - 9].rstrip('-')}-{mark}"
