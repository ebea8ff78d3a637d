"""Defines the settings of the server as a whole. One model's are in `model/settings.py`."""

import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, field_validator

from modelkiln_serve.common.sizes import Size

Seconds = Annotated[float, Field(gt=0, le=86400)]


class ServerOptions(BaseModel):
    """The `serve` keys that apply to the whole server. docs/server.md describes each."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True
    )

    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    """0 takes any free port."""
    api_key: str | None = Field(
        default_factory=lambda: os.environ.get("MODELKILN_API_KEY") or None,
        validate_default=True,
        min_length=1,
        repr=False,
    )
    """The key of every route but the health checks."""
    allow_anonymous: bool = False
    """Lets the server listen beyond loopback without a key."""
    allowed_origins: list[str] = []
    """The web origins whose pages may call the server, each as `scheme://host[:port]`, or `*`."""
    allowed_hosts: list[str] = []
    """Names that `Host` may hold, besides loopback's own. Empty: any, if it listens elsewhere."""
    max_connections: int = Field(1024, ge=1, le=65535)
    max_queue: int = Field(128, ge=0)
    """Choices that may wait for each model, besides those that run. More get a 429."""
    max_body: Size = 8 * 2**20
    threads: int | None = Field(None, ge=1, le=1024)
    """CPU threads of each engine. Unset: one for each physical core that may be used."""
    total_memory: Size | None = None
    """The budget of all models together. Unset: the machine's memory."""
    idle_timeout: Annotated[float, Field(gt=0, le=365 * 86400)] | None = None
    """A model that gets no request for this many seconds is unloaded, until it gets one."""
    stream_interval: float = Field(0.06, ge=0, le=0.25)
    """Seconds over which a stream's tokens are gathered; more when over four streams run."""
    speculate: Literal["auto", "off"] = "auto"
    """`auto` checks guessed tokens in each step, where that pays. Replies stay the same."""
    prompt_cache: Literal["private", "shared"] = "private"
    """`shared` lets requests without a `prompt_cache_key` reuse any start of one another's."""
    repeatable: bool = False
    """Runs each request alone, with no drafts and an empty cache, so that it rounds alike."""
    load_timeout: Seconds = 1800
    hang_timeout: Seconds = Field(120, ge=1)
    """An engine that finishes no step for this long is killed and started again."""
    template_timeout: Seconds = 10
    """How long rendering one chat, or checking one JSON schema, may take."""
    prepare_timeout: Seconds = 120
    """How long a request may wait to be tokenized, and for its JSON schema to be compiled."""
    header_timeout: Seconds = 10
    client_timeout: Seconds = 60
    """How long a client may stall while it sends a request or reads a reply."""
    drain_timeout: Seconds = 30
    """How long running requests get to finish after SIGTERM."""
    max_images: int = Field(8, ge=0)
    """Images in one request, those of earlier turns included."""
    max_image_pixels: int = Field(4096 * 4096, ge=1)
    image_hosts: list[str] = []
    """The hosts that image URLs may name, each as `host` or `host:port`. Empty: data URLs only."""
    image_timeout: Seconds = 10
    """How long one of those hosts may take over an image."""

    @field_validator("api_key", mode="before")
    @classmethod
    def _stripped(cls, key: Any) -> Any:
        """Strips the key, since one that was read from a file ends with a newline."""
        return key.strip() if isinstance(key, str) else key

    @field_validator("speculate", mode="before")
    @classmethod
    def _yaml_off(cls, value: Any) -> Any:
        """Takes false for `off`, since that is how YAML reads the word."""
        return "off" if value is False else value

    @field_validator("allowed_origins")
    @classmethod
    def _are_origins(cls, origins: list[str]) -> list[str]:
        origins = [origin.lower().removesuffix("/") for origin in origins]
        for origin in origins:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*@?#]+", origin):
                raise ValueError(f"{origin!r} must be like https://app.example.com, or *")
        return origins

    @field_validator("allowed_hosts")
    @classmethod
    def _are_names(cls, hosts: list[str]) -> list[str]:
        cls._are_hosts([host for host in hosts if host != "*"])
        return [host.lower() for host in hosts]

    @field_validator("image_hosts", "allowed_origins", "allowed_hosts", mode="before")
    @classmethod
    def _split_at_commas(cls, hosts: Any) -> Any:
        return hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts

    @field_validator("image_hosts")
    @classmethod
    def _are_hosts(cls, hosts: list[str]) -> list[str]:
        for host in hosts:
            parts = urlsplit(f"//{host}")
            if parts.netloc != host or not parts.hostname or parts.port == 0 or {*"*@"} & {*host}:
                raise ValueError(
                    f"{host!r} must be a host or host:port, with no scheme or wildcard"
                )
        return hosts
