"""What a user chooses of a deployment. The rest follows from the artifact."""

import hashlib
import re
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, IPvAnyAddress

from modelkiln_serve.common.sizes import Size

ServerName = Literal["modelkiln", "ovms", "llama-server"]
_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_Image = Annotated[str, Field(pattern=r"^[\w\[][\w.:/@\[\]-]*$", max_length=512)]
_Secret = Annotated[str, Field(pattern=rf"^{_LABEL}(?:\.{_LABEL})*$", max_length=253)]
# A pod's name adds to it.
_LONGEST_NAME = 52


class DeployOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, str_strip_whitespace=True)

    image: _Image
    server: ServerName = "modelkiln"
    server_image: _Image | None = None
    name: Annotated[str, Field(pattern=r"^[a-z](?:[a-z0-9-]{0,61}[a-z0-9])?$")] | None = None
    namespace: Annotated[str, Field(pattern=f"^{_LABEL}$")] | None = None
    replicas: int = Field(1, ge=0, le=10_000)
    cpus: int | None = Field(None, ge=1, le=1024)
    memory: Size | None = None
    device_resource: Annotated[str, Field(pattern=r"^[a-z0-9.-]+/[A-Za-z0-9_.-]{1,63}$")] | None = (
        None
    )
    host: IPvAnyAddress = Field("0.0.0.0", validate_default=True)
    port: int = Field(8000, ge=1024, le=65535)
    """A lower one would need root."""
    api_key_secret: _Secret | None = None
    pull_secret: _Secret | None = None
    plain_http: bool = False


def resource_name(served_name: str) -> str:
    """A Service's name for it. A hash stands in for whatever such a name cannot hold."""
    words = re.sub("[^a-z0-9]+", "-", served_name.lower()).strip("-")
    name = words if words[:1].isalpha() else f"model-{words}"
    if served_name.isascii() and len(name) <= _LONGEST_NAME:
        return name.rstrip("-")
    mark = hashlib.sha256(served_name.encode()).hexdigest()[:8]
    return f"{name[: _LONGEST_NAME - 9].rstrip('-')}-{mark}"
