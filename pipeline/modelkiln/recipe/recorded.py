"""The recipe as a manifest records it. It names no local path and no command."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field

from modelkiln.recipe.keys import TargetKeys

UNRECORDED_GATE_KEYS = {"text", "server_command", "cases", "benchmarks"}


class RecordedTarget(BaseModel, extra="allow"):
    """A target as recorded. Only keys that a gate reads are typed; later releases may add more."""

    ratio: float | None = None
    max_size: int | None = None


class RecordedRecipe(BaseModel, extra="allow"):
    source: dict[str, Any] = {}
    name: str = ""
    target: RecordedTarget = RecordedTarget()
    serve: dict[str, Any] = {}
    gates: dict[str, Any] = {}
    own_text: bool = False
    own_server: bool = False
    keep: int | None = Field(None, ge=0)

    def skips(self, gate: str) -> bool:
        return gate in (self.gates.get("skip") or ())

    @classmethod
    def of(cls, source: dict[str, Any], name: str, target: TargetKeys, keep: int | None) -> Self:
        keys = target.model_dump(exclude={"serve", "gates"}, exclude_none=True)
        recorded = cls(
            source=source,
            name=name,
            target=_without_paths(keys),
            serve=target.serve.model_dump(exclude_none=True),
            gates=target.gates.model_dump(mode="json", exclude=UNRECORDED_GATE_KEYS),
            own_text=bool(target.gates.text),
            own_server=bool(target.gates.server_command),
        )
        return recorded if keep is None else recorded.model_copy(update={"keep": keep})


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_paths(item) for key, item in value.items()}
    return value.name if isinstance(value, Path) else value
