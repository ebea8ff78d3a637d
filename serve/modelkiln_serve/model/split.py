"""Says which of a GGUF's weights llama.cpp puts on the GPU, and which it leaves on the CPU."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from modelkiln_serve.model.gguf_header import GgufHeader
from modelkiln_serve.model.settings import Format, ServeOptions

EXPERT_TENSORS = r"\.ffn_(up|down|gate|gate_up)_(ch|)exps"
"""What follows `blk.N` in the names of the tensors that llama-server's `--n-cpu-moe` moves."""
_LAYER = re.compile(rf"blk\.(\d+)(?:({EXPERT_TENSORS})|\.)")
_INPUT_TABLES = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")


class Split(NamedTuple):
    """A split as llama.cpp takes it. `ServeOptions` and `Serving` have the same two keys."""

    gpu_layers: int | None = None
    """The last so many layers are on the GPU, of which the output is one. None: all of them."""
    cpu_expert_layers: int = 0
    """The experts of the first so many layers are on the CPU."""

    def cpu_layers(self, layers: int) -> int:
        """Returns how many of a model's `layers` are wholly on the CPU."""
        return max(0, layers + 1 - self.gpu_layers) if self.gpu_layers else 0

    def describe(self, layers: int) -> str:
        said = f"{self.gpu_layers or 'all'}{' of' * bool(self.gpu_layers)} {layers + 1} layers"
        experts = f" and the experts of {self.cpu_expert_layers} on the CPU"
        return f"{said} on the GPU{experts * bool(self.cpu_expert_layers)}"


WHOLE = Split()


class WeightParts(NamedTuple):
    """The sizes of the parts that are placed separately, all in bytes or all in parameters."""

    inputs: int = 0
    """The embedding tables, which are only looked up and so stay on the CPU."""
    outputs: int = 1
    """The head and any projector, which every split puts on the GPU."""
    tied_head: int = 0
    """The GPU's copy of an embedding that is also the head. The file does not hold it."""
    layers: tuple[int, ...] = ()
    experts: tuple[int, ...] = ()
    """The part of each layer that is its routed experts."""

    def shares(self, split: Split) -> tuple[float, float]:
        """Returns the shares of the file's size that the GPU and the CPU hold."""
        first, total = split.cpu_layers(len(self.layers)), self._total
        moved = sum(self.layers[:first]) + sum(self.experts[first : split.cpu_expert_layers])
        on_cpu = self.inputs + moved
        return (total - on_cpu + self.tied_head) / total, on_cpu / total

    @property
    def matrix_share(self) -> float:
        """Estimates the share of the file that its largest matrix takes: a third of a layer."""
        return max(self.layers, default=0) / 3 / self._total

    @property
    def _total(self) -> int:
        return max(1, self.inputs + self.outputs + sum(self.layers))


def parts_of_gguf(header: GgufHeader, layers: int, size: int, projector: int) -> WeightParts:
    """Sorts the `size` bytes of a model's files, of which `projector` are its projector's."""
    whole, experts, outputs = [0] * layers, [0] * layers, projector
    for tensor in header.tensors:
        if (match := _LAYER.match(tensor.name)) and (layer := int(match[1])) < layers:
            whole[layer] += tensor.size
            experts[layer] += tensor.size if match[2] else 0
        elif not tensor.name.startswith(_INPUT_TABLES):
            outputs += tensor.size
    sizes = {tensor.name: tensor.size for tensor in header.tensors}
    tied_head = 0 if "output.weight" in sizes else sizes.get("token_embd.weight", 0)
    # What is left is the tables and the header, whose vocabulary is on the CPU too.
    inputs = size - outputs - sum(whole)
    return WeightParts(inputs, outputs, tied_head, tuple(whole), tuple(experts))


def can_split(format: Format, device: str) -> bool:
    return format == "gguf" and device != "CPU"


def why_no_split(format: Format, device: str, options: ServeOptions) -> tuple[str, str] | None:
    """Returns the key and the reason, if `options` asks for a split that has no meaning here."""
    key = next((key for key in Split._fields if getattr(options, key)), None)
    if not key or can_split(format, device):
        return None
    what = "one on the device CPU" if format == "gguf" else f"a model of the format {format}"
    return key, f"only a GGUF on a GPU can be split, and not {what}"


def allowed_splits(options: ServeOptions, layers: int, parts: WeightParts) -> Iterator[Split]:
    """Yields the splits that `options` leaves open, from the most on the GPU to the least.

    Experts leave first: a token uses only a few of them, so they cost the least time on the CPU.
    """
    asked, experts = options.gpu_layers or "all", options.cpu_expert_layers
    most = asked if isinstance(asked, int) and asked <= layers else None
    if not any(parts.experts):
        counts = [0]
    elif experts is not None or asked == "all":
        counts = [min(experts or 0, layers)]
    else:
        counts = list(range(layers + 1))
    yield from (Split(most, count) for count in counts)
    if asked == "auto":
        yield from (Split(count, counts[-1]) for count in range(layers, 0, -1))
