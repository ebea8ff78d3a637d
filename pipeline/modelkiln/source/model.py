"""`SourceModel`, the only way to run a source.

The model is built without weights, and a layer is read from the checkpoint when its turn comes.
All inputs go through a layer before the next is read, so each is read once. The model's own
`forward` does the work: each input's call is a coroutine that pauses before every layer.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import torch
import transformers.modeling_utils  # Imported here once, not in every forked job.
import transformers.models.auto.modeling_auto
from greenlet import getcurrent, greenlet
from safetensors import safe_open
from torch import Tensor

from modelkiln.common.allocator import return_freed_memory, reuse_freed_memory
from modelkiln.common.wording import grouped
from modelkiln.source.spec import SourceSpec
from modelkiln.source.tensor_names import is_text_tensor
from modelkiln.source.unread import read, unread_tensors
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.children import report_progress
from modelkiln_serve.model.task import TASKS, TaskConfig

T = TypeVar("T")


def model_class(task_config: TaskConfig) -> Any:
    return getattr(transformers, TASKS[task_config.backbone].transformers_class)


def stored_dtype(folder: Path) -> Any:
    """Reads the weights' type from their files, since the config's `dtype` can be stale."""
    with safe_open(min(folder.glob("*.safetensors")), "pt") as file:
        kinds = {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    if {"F16", "BF16"} <= kinds:
        return torch.float32
    return torch.bfloat16 if "BF16" in kinds else torch.float16 if "F16" in kinds else torch.float32


def from_pretrained(kind: Any, folder: Path | None, **options: Any) -> Any:
    """Loads a model, and refuses it where transformers would make a weight up."""
    model, loading = kind.from_pretrained(folder, output_loading_info=True, **options)
    if missing := [name for name in loading["missing_keys"] if not name.startswith("pooler.")]:
        raise SourceError(f"transformers finds no weights for {grouped(missing)}")
    return model.eval()


def _find_layers(module: Any, count: int | None) -> list[Any]:
    """Returns the stack of layers. A model that has none is held whole."""
    stacks = [
        stack
        for name, stack in module.named_modules()
        if isinstance(stack, torch.nn.ModuleList) and len(stack) == count and is_text_tensor(name)
        if not isinstance(stack[0], torch.nn.ModuleList | torch.nn.ModuleDict)
    ]
    return list(max(stacks, key=lambda stack: _count(stack.parameters()), default=[]))


def _count(parameters: Iterable[Tensor]) -> int:
    return sum(parameter.numel() for parameter in parameters)


class SourceModel:
    """Runs a source while holding only one layer, and the weights outside the layers."""

    def __init__(self, module: Any, config: Any, device: str, dtype: Any = torch.float32) -> None:
        self.module, self.config = module, config.get_text_config()
        self.device, self.dtype = torch.device(device), dtype
        self.layers = _find_layers(module, getattr(self.config, "num_hidden_layers", None))
        self._stored = self._take_weights_out()
        self.names = {parameter: name for name, parameter in module.named_parameters()}
        inner = {parameter for layer in self.layers for parameter in layer.parameters()}
        self.outer = [parameter for parameter in self.names if parameter not in inner]
        self._load(self.outer)
        self._held: list[int] = []
        for index, layer in enumerate(self.layers):
            layer.register_forward_pre_hook(partial(self._wait_for_layer, index))

    @classmethod
    def open(cls, spec: SourceSpec, exact: bool = True, config: Any = None) -> Self:
        """Builds the model in float32; or unless `exact`, in bfloat16 where that is faster.

        `config` takes the place of the checkpoint's own.
        """
        reuse_freed_memory()
        trust = {"trust_remote_code": spec.trust_remote_code}
        config = config or transformers.AutoConfig.from_pretrained(spec.folder, **trust)
        with torch.device("meta"):
            empty = model_class(spec.info.task_config).from_config(config, **trust)
        weights = {"state_dict": unread_tensors(spec.folder), "dtype": stored_dtype(spec.folder)}
        module = from_pretrained(type(empty), None, config=empty.config, **weights)
        # The other implementations run all experts in one operation, where none can be watched.
        module.set_experts_implementation("eager")
        narrow = spec.compute.has_bfloat16 and not exact
        dtype = torch.bfloat16 if narrow else torch.float32
        return cls(module, module.config, spec.compute.device, dtype)

    @property
    def needs_cache(self) -> bool:
        """Whether some layers share an earlier one's keys, which they find only in the cache."""
        return bool(getattr(self.config, "num_kv_shared_layers", 0))

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """Makes these calls of `module` together, a layer at a time, and returns their results."""
        results: dict[int, T] = {}
        waiting = deque((number, greenlet(call)) for number, call in enumerate(calls))
        while waiting:
            number, call = waiting.popleft()
            result = call.switch()
            if call.dead:
                results[number] = result
            else:
                waiting.append((number, call))
                if number == len(calls) - 1:
                    report_progress(*self._weights_before(result))
        self.hold([])
        return [results[number] for number in range(len(calls))]

    def logprobs(self, ids: list[int], rows: list[int], use_cache: bool = False) -> Tensor:
        """Returns the log-probabilities of the token after each of these rows of one text."""
        logits = self.module(
            self.tensor([ids]),
            use_cache=use_cache or self.needs_cache,
            logits_to_keep=self.tensor(rows),
        ).logits[0]
        # A model that does not know `logits_to_keep` gives every row.
        return (logits if len(logits) == len(rows) else logits[rows]).float().log_softmax(-1)

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def hold(self, layers: Iterable[int]) -> None:
        """Makes these the only layers in memory."""
        for index in self._held:
            for parameter in self.layers[index].parameters():
                parameter.data = self._placeholder(parameter)
        return_freed_memory()
        self._held = list(layers)
        for index in self._held:
            self._load(self.layers[index].parameters())

    def stored(self, parameter: Tensor) -> Tensor:
        """Reads a parameter as the checkpoint has it, on the CPU."""
        return read(self._stored[parameter])

    def _wait_for_layer(self, index: int, *_: Any) -> None:
        if scheduler := getcurrent().parent:
            scheduler.switch(index)
        if index not in self._held:
            self.hold([index])

    def _weights_before(self, index: int) -> tuple[int, int]:
        """Returns a pass's progress at this layer: the weights that are done, and the total."""
        sizes = [_count(layer.parameters()) for layer in self.layers]
        return sum(sizes[:index]), sum(sizes) + max(map(torch.numel, self.outer), default=0)

    def _load(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            parameter.data = self.stored(parameter).to(self.device, parameter.dtype)

    def _placeholder(self, like: Tensor) -> Tensor:
        """Returns a tensor of this shape that takes no memory. It is NaN, so any use shows."""
        if not like.is_floating_point():
            return torch.zeros((), dtype=like.dtype, device=self.device).expand(like.shape)
        return torch.full((), math.nan, dtype=self.dtype, device=self.device).expand(like.shape)

    def _take_weights_out(self) -> dict[Tensor, Tensor]:
        """Puts a placeholder in each parameter's place, and returns the weights by placeholder."""
        placeholders: dict[Tensor, Tensor] = {}
        for part in self.module.modules():
            for name, weights in list(part.named_parameters(recurse=False, remove_duplicate=False)):
                if weights not in placeholders:
                    placeholders[weights] = torch.nn.Parameter(self._placeholder(weights), False)
                setattr(part, name, placeholders[weights])
            for name, buffer in list(part.named_buffers(recurse=False)):
                setattr(part, name, read(buffer).to(self.device))
        return {placeholder: weights.data for weights, placeholder in placeholders.items()}
