"""Builds a task's request for Ray's resources, and tells whether any node can meet it."""

from dataclasses import dataclass
from typing import Any

import ray

from modelkiln_serve.common.sizes import format_size

# Stages use every core that they find, so a few tasks on a large node are enough.
_CORES = 4


def _nodes() -> list[dict[str, float]]:
    return [node["Resources"] for node in ray.nodes() if node["Alive"]]


@dataclass(frozen=True)
class ResourceRequest:
    memory: int
    preferred_memory: int = 0
    """The memory to ask for if a node has that much. `memory` is the minimum."""
    resource: str | None = None

    @classmethod
    def on_device(cls, device: str, memory: int, preferred_memory: int) -> "ResourceRequest":
        """Returns a request for a node that has the device.

        Every node has a CPU, so `device:CPU` is required only if some node advertises it.
        """
        resource = f"device:{device}"
        is_anywhere = device == "CPU" and not any(resource in node for node in _nodes())
        return cls(memory, preferred_memory, None if is_anywhere else resource)

    def _candidates(self) -> list[dict[str, float]]:
        working = (node for node in _nodes() if node.get("CPU", 0) >= 1)
        return [node for node in working if not self.resource or node.get(self.resource, 0) >= 1]

    def _fitting(self) -> list[dict[str, float]]:
        return [node for node in self._candidates() if node.get("memory", 0) >= self.memory]

    def unschedulable_reason(self) -> str | None:
        """Says why no node can run the task, or returns None if one can.

        Ray itself would wait for ever for a node that does not exist.
        """
        if self._fitting():
            return None
        if self.resource and not self._candidates():
            return (
                f"no node advertises {self.resource}; start one with `ray start --resources="
                f"'{{\"{self.resource}\": 1}}'`, or add --defer-smoke"
            )
        most = max((node.get("memory", 0) for node in self._candidates()), default=0)
        return (
            f"it needs {format_size(self.memory)} of memory, and the largest node"
            f"{f' with {self.resource}' if self.resource else ''} offers {format_size(most)}"
        )

    def options(self) -> dict[str, Any]:
        cores = min([_CORES, *(int(node["CPU"]) for node in self._fitting())])
        resources = {self.resource: 1} if self.resource else {}
        room = max((int(node["memory"]) for node in self._fitting()), default=0)
        memory = max(self.memory, min(self.preferred_memory, room))
        return {"memory": memory, "num_cpus": cores, "resources": resources}
