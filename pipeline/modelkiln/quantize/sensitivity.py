"""Collects every matrix's Hessian in one pass forward and one back, a layer at a time.

The gradients are those of tokens drawn from the model's own predictions, so their second
moments are the curvature of the KL divergence from it (the Fisher information). What each layer
was given waits on disk until the backward pass reaches it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelkiln.quantize.accumulator import HessianAccumulator
from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.hessian import stats_folder
from modelkiln.quantize.inputs import BATCH, Layer, UnsolvableError
from modelkiln.quantize.matmul_hook import MatmulHook, WeightId
from modelkiln.quantize.products import linear
from modelkiln.source.model import SourceModel
from modelkiln.source.source_engine import draw

_REACHED, _COLLECTED = "reached.safetensors", "collected"


class _GradientHook:
    """A `Matmul` that accumulates its inputs when their gradients come back."""

    def __init__(self, model: SourceModel, windows: Tensor) -> None:
        self.model, self.length, self.all_tokens = model, windows.shape[1], windows.numel()
        self.accumulators: dict[WeightId, HessianAccumulator] = {}

    def accumulator(self, weight_id: WeightId, weights: Tensor) -> HessianAccumulator:
        if weight_id not in self.accumulators:
            rows, columns = weights.shape[-2:]
            self.accumulators[weight_id] = HessianAccumulator(rows, columns, weights.device)
        return self.accumulators[weight_id]

    def __call__(self, weight_id: WeightId, inputs: Tensor, weights: Tensor) -> Tensor:
        accumulator, tokens = self.accumulator(weight_id, weights), inputs.detach().flatten(0, -2)
        window = self.length if weight_id.expert is None else None
        # A view has a gradient of its own, apart from other matrices that take these inputs.
        outputs = linear(inputs := inputs.view_as(inputs), weights)
        # Granite also calls the experts that no token was sent to.
        if outputs.requires_grad and len(tokens):
            outputs.register_hook(lambda back: accumulator.add(tokens, back.flatten(0, -2), window))
            inputs.register_hook(
                lambda back: accumulator.add_rounding(tokens, back.flatten(0, -2), window)
            )
        return outputs

    def save(self, folder: Path) -> None:
        for name in {key.parameter for key in self.accumulators if key.expert is not None}:
            stack = self.model.module.get_parameter(name)
            experts = [self.accumulator(WeightId(name, n), stack) for n in range(len(stack))]
            HessianAccumulator.share_among(experts)
        folder.mkdir(exist_ok=True)
        while self.accumulators:
            weight_id, accumulator = self.accumulators.popitem()
            accumulator.stats(self.all_tokens).save(folder, weight_id)


class _ReachedLayers(Exception):
    """Ends a call of the model at its first layer."""


def _hidden_of(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple | list) else result


def dropped_layers(model: SourceModel, folder: Path) -> list[Layer]:
    """Lists the layers whose Hessians a pass in `folder` has collected, and no longer holds."""
    saved, count = load_checkpoint(folder / _REACHED), len(model.layers)
    passed: list[Layer] = list(range(int(saved["layer"]) if saved else count, count))
    passed += [None] * (folder / _COLLECTED).exists()
    return [layer for layer in passed if not stats_folder(folder, layer).exists()]


class HessianPass:
    """Writes each matrix's `HessianStats` under `folder`, and resumes from the layer reached."""

    def __init__(self, model: SourceModel, windows: Tensor, folder: Path, seed: int) -> None:
        self._model, self._folder, self._seed = model, folder, seed
        self._batches = windows.to(model.device).split(BATCH)
        self._layer_hook = _GradientHook(model, windows)
        self._vocabulary_hook = _GradientHook(model, windows)
        """It collects the Hessians of the embedding and the head."""
        self.is_collected = (folder / _COLLECTED).exists()
        self._reached = 0 if self.is_collected else len(model.layers)
        self._gradients: list[Tensor] = []
        # For each layer and batch, the arguments beside the hidden states, such as a mask.
        self._arguments: defaultdict[int, list[tuple[Any, Any]]] = defaultdict(list)

    def forward(self) -> None:
        """Runs the text through the model, and takes the gradients back to the last layer.

        A resumed pass does so again, since a layer may keep keys for later ones.
        """
        model = self._model
        if not model.layers:
            raise UnsolvableError("it has no single stack of layers")
        torch.manual_seed(self._seed)
        saved = load_checkpoint(self._folder / _REACHED)
        self._reached = int(saved["layer"]) if saved else self._reached
        with ExitStack() as hooks:
            for index, layer in enumerate(model.layers):
                record = partial(self._record, index)
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            hooks.enter_context(model.layers[-1].register_forward_hook(self._start_head))
            hooks.enter_context(MatmulHook(model.names, lambda _, *factors: linear(*factors)))
            self._gradients = model.run([partial(self._to_head, ids) for ids in self._batches])
        if any(len(self._arguments[n]) < len(self._batches) for n in range(len(model.layers))):
            raise UnsolvableError("a text does not go through all of its layers")
        if saved:
            self._gradients = list(saved["gradients"].to(model.device).split(BATCH))

    def backward(self) -> Iterator[Layer]:
        """Yields each layer once its Hessians are saved: the last one first, and None at the end.

        The next layer's are not collected until the caller is done with these.
        """
        for index in reversed(range(len(self._model.layers))):
            if index < self._reached:
                self._collect_layer(index)
            yield index
        if not self.is_collected:
            for ids, gradient in zip(self._batches, self._gradients, strict=True):
                self._collect_embedding(ids, gradient)
            self._vocabulary_hook.save(stats_folder(self._folder, None))
            (self._folder / _COLLECTED).touch()
        yield None

    def _inputs_file(self, index: int, batch: int) -> Path:
        return self._folder / f"inputs-{index}-{batch}.safetensors"

    def _record(self, index: int, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch = len(self._arguments[index])
        if not args or batch == len(self._batches):
            raise UnsolvableError("its layers are not each given the hidden states once")
        if self._model.needs_cache and "shared_kv_states" not in kwargs:
            raise UnsolvableError("its layers share keys only through a cache")
        self._arguments[index].append((args[1:], kwargs))
        if index < self._reached:
            save_checkpoint(self._inputs_file(index, batch), {"hidden": args[0].bfloat16()})

    def _start_head(self, _: Any, __: Any, result: Any) -> None:
        """Follows the last layer, after which a call goes on to its end without a pause."""
        self._last_hidden = _hidden_of(result).requires_grad_()
        self._head_hook = ExitStack()
        self._head_hook.enter_context(MatmulHook(self._model.names, self._vocabulary_hook))

    def _to_head(self, ids: Tensor) -> Tensor:
        logits = self._model.module(ids, use_cache=False).logits.flatten(0, 1)
        self._head_hook.close()
        surprise = logits.detach().softmax(-1, dtype=torch.float32)
        surprise[torch.arange(len(surprise), device=surprise.device), draw(surprise)] -= 1
        return torch.autograd.grad(logits, self._last_hidden, surprise.to(logits.dtype))[0]

    def _collect_layer(self, index: int) -> None:
        model = self._model
        for batch, (args, kwargs) in enumerate(self._arguments.pop(index)):
            stored = load_checkpoint(file := self._inputs_file(index, batch))["hidden"]
            hidden = stored.to(model.device, model.dtype, copy=True).requires_grad_()
            with MatmulHook(model.names, self._layer_hook):
                output = _hidden_of(model.layers[index](hidden, *args, **kwargs))
            (self._gradients[batch],) = torch.autograd.grad(output, hidden, self._gradients[batch])
            del stored, output
            file.unlink()
        model.hold([])
        self._layer_hook.save(stats_folder(self._folder, index))
        state = {"layer": torch.tensor(index), "gradients": torch.cat(self._gradients)}
        save_checkpoint(self._folder / _REACHED, state)

    def _collect_embedding(self, ids: Tensor, gradient: Tensor) -> None:
        """Accumulates the embedding's Hessian from gradients, since its inputs are one-hot."""
        model, rows, given = self._model, [], []
        embedding = model.module.get_input_embeddings()

        def keep(_: Any, __: Any, output: Tensor) -> Tensor:
            rows.append(output.detach().requires_grad_())
            return rows[-1].clone()

        def stop(_: Any, args: tuple[Any, ...]) -> None:
            given.append(args[0])
            raise _ReachedLayers

        with (
            embedding.register_forward_hook(keep),
            model.layers[0].register_forward_pre_hook(stop, prepend=True),
            suppress(_ReachedLayers),
        ):
            model.module(ids, use_cache=False)
        back = torch.autograd.grad(given[0], rows[0], gradient)[0]
        # Gemma scales its rows inside the module.
        back = (back * getattr(embedding, "embed_scale", 1)).flatten(0, 1)
        weight_id = WeightId(model.names[embedding.weight])
        self._vocabulary_hook.accumulator(weight_id, embedding.weight).add_lookups(
            back, ids.flatten()
        )
