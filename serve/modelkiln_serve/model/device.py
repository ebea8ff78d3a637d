"""Parses a device string: CPU, GPU.1, NPU, AUTO, AUTO:<list> or HETERO:<list>."""

from dataclasses import dataclass
from typing import Self

from modelkiln_serve.model.settings import Task
from modelkiln_serve.model.task import TASKS


@dataclass(frozen=True)
class Device:
    """A parsed device string."""

    listed: tuple[str, ...]
    """The devices that must be present. Empty for a bare AUTO, which depends on the machine."""
    is_split: bool = False
    """Whether the model is spread over them (HETERO). Otherwise the first one runs it."""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parses a device string. Unknown text becomes one device's name, which no runtime has."""
        if text == "AUTO":
            return cls(())
        combiner, _, names = text.partition(":")
        if combiner not in ("AUTO", "HETERO") or not names:
            return cls((text,))
        listed = tuple(dict.fromkeys(names.split(",")))
        return cls(listed, combiner == "HETERO" and len(listed) > 1)

    @property
    def members(self) -> tuple[str, ...]:
        """Returns the devices that compute."""
        return self.listed if self.is_split else self.listed[:1]

    @property
    def name(self) -> str:
        """Returns the name to give a runtime.

        An AUTO list becomes its first device, since AUTO would start on the CPU and move later.
        """
        return "HETERO:" * self.is_split + ",".join(self.members) if self.listed else "AUTO"

    @property
    def kind(self) -> str | None:
        """Returns CPU, GPU or NPU; or None for a bare AUTO, and a split among unlike devices."""
        kinds = {member.partition(".")[0] for member in self.members}
        return kinds.pop() if len(kinds) == 1 else None

    @property
    def index(self) -> str:
        """Returns the device's number, such as the 1 of GPU.1, or "" if it has none."""
        return "" if self.is_split else self.name.partition(".")[2]

    @property
    def is_npu(self) -> bool:
        return self.kind == "NPU"

    def why_not(self, task: Task) -> str | None:
        """Says why no machine could run this task on this device, or returns None if one could."""
        if task == "vision" and self.is_npu:
            return "a vision model runs on a CPU or GPU only, not on an NPU"
        if self.is_split and self.kind != "GPU" and not TASKS[task].is_encoder:
            return (
                f"OpenVINO GenAI splits a model among GPUs only, so not as {self.name}; name one "
                "device, or several GPUs"
            )
        return None
