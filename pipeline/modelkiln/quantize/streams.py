"""Takes the calibration text through the layers in order: the source's, and each file's own."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, suppress
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Tensor

from modelkiln.quantize.matmul_hook import MatmulHook, WeightId
from modelkiln.quantize.products import linear
from modelkiln.source.model import SourceModel


class _Stop(Exception):
    """Ends a call of the model early."""


def hidden_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple | list) else result


def first_hidden(model: SourceModel, ids: Tensor) -> Tensor:
    """Runs the model only as far as its first layer, and returns what that is given."""
    given = []

    def stop(_: Any, args: tuple[Any, ...]) -> None:
        given.append(args[0])
        raise _Stop

    with model.layers[0].register_forward_pre_hook(stop, prepend=True), suppress(_Stop):
        model.module(ids, use_cache=False)
    return given[0]


@dataclass
class LayerRun:
    """What one of the source's layers did with the text."""

    model: SourceModel
    index: int
    arguments: list[tuple[Any, Any]] = field(default_factory=list)
    """For each batch, the arguments beside the hidden states, such as a mask."""
    inputs: dict[WeightId, list[Tensor]] = field(default_factory=lambda: defaultdict(list))
    """For each product that a matrix took part in, its inputs."""

    def record_call(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.arguments.append((args[1:], kwargs))

    def record_product(self, weight_id: WeightId, inputs: Tensor, weights: Tensor) -> Tensor:
        if inputs.numel():
            self.inputs[weight_id].append(inputs)
        return linear(inputs, weights)

    def dense_modules(self, hidden: list[Tensor]) -> dict[WeightId, Any]:
        """Finds the modules whose matrix every token goes through once, unlike an expert's.

        Those after a recurrent layer's scan are left out. A batch that paused there would keep the
        scan's temporary values, which take gigabytes.
        """
        tokens, found = [each.shape[:-1].numel() for each in hidden], {}
        modules = list(self.model.layers[self.index].modules())
        after_scan = {
            child
            for module in modules
            for name, child in module.named_children()
            if hasattr(module, "A_log") and not name.startswith("in_proj")
        }
        for module in (module for module in modules if module not in after_scan):
            if isinstance(weights := getattr(module, "weight", None), Tensor):
                weight_id = WeightId(self.model.names.get(weights, ""))
                if [each.shape[:-1].numel() for each in self.inputs.get(weight_id, ())] == tokens:
                    found[weight_id] = module
        return found

    def rerun(
        self,
        hidden: list[Tensor],
        values: Mapping[WeightId, Tensor],
        solve: Callable[[list[WeightId], list[Tensor]], None],
    ) -> list[Tensor]:
        """Runs the layer on a file's hidden states, with its `values` in place of the source's.

        Every batch pauses before a dense matrix. `solve` is then given that matrix, the others that
        read the same inputs, and those inputs, and adds their `values`.
        """
        layer, waiting = self.model.layers[self.index], self.dense_modules(hidden)
        calls = [
            # A layer may leave its keys in a mapping, which must keep the source's for later ones.
            greenlet(partial(layer.forward, states, *args, **_with_own_mappings(kwargs)))
            for states, (args, kwargs) in zip(hidden, self.arguments, strict=True)
        ]

        def pause(weight_id: WeightId, _: Any, args: tuple[Tensor, ...]) -> None:
            if weight_id in waiting:
                getcurrent().parent.switch(weight_id, args[0])

        def multiply(weight_id: WeightId, inputs: Tensor, weights: Tensor) -> Tensor:
            return linear(inputs, values.get(weight_id, weights))

        with ExitStack() as hooks:
            for weight_id, module in waiting.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(pause, weight_id)))
            while True:
                with MatmulHook(self.model.names, multiply):
                    results = [call.switch() for call in calls]
                if calls[0].dead:
                    return list(map(hidden_of, results))
                first = self.inputs[results[0][0]][0]
                alike = [each for each in waiting if self.inputs[each][0] is first]
                solve(alike, [inputs for _, inputs in results])
                results.clear()
                for each in alike:
                    del waiting[each]


def _with_own_mappings(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {k: copy(v) if isinstance(v, MutableMapping) else v for k, v in kwargs.items()}


def source_layers(model: SourceModel, batches: list[Tensor]) -> Iterator[LayerRun]:
    """Runs the source, and yields each layer while its weights are still held."""

    def stop(*_: Any) -> None:
        raise _Stop

    def call(ids: Tensor) -> None:
        with suppress(_Stop):
            model.module(ids, use_cache=False)

    runs = [LayerRun(model, index) for index in range(len(model.layers))]
    with ExitStack() as hooks:
        for run, layer in zip(runs, model.layers, strict=True):
            hooks.enter_context(layer.register_forward_pre_hook(run.record_call, with_kwargs=True))
        hooks.enter_context(model.layers[-1].register_forward_hook(stop))
        # The model pauses each call before every layer.
        calls = [greenlet(partial(call, ids)) for ids in batches]
        for each in calls:
            each.switch()
        for run in runs:
            with MatmulHook(model.names, run.record_product):
                for each in calls:
                    each.switch()
            yield run
            run.inputs.clear()
            run.arguments.clear()
    model.hold([])
