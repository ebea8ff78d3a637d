"""Collects every matrix's `Sensitivity` in one pass forward and one back, a layer at a time.

The gradients are those of tokens drawn from the model's own predictions, so their second
moments are the curvature of the KL divergence from it (the Fisher information). What each layer
was given waits on disk until the backward pass reaches it.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.inputs import BATCH, UnsolvableError
from modelkiln.quantize.matching import embedding_of
from modelkiln.quantize.matmul_hook import MatmulHook, WeightId
from modelkiln.quantize.products import linear
from modelkiln.quantize.smoothing import NormWatcher
from modelkiln.quantize.stats import SensitivityAccumulator, stats_folder
from modelkiln.quantize.streams import first_hidden, hidden_of
from modelkiln.source.model import SourceModel
from modelkiln.source.source_engine import draw

_REACHED, _COLLECTED = "reached.safetensors", "collected"


class _GradientHook:
    """A `Matmul` that accumulates its inputs, and the gradients that come back to them."""

    def __init__(self, model: SourceModel, windows: Tensor, is_outer: bool = False) -> None:
        self.model, self.length, self.all_tokens = model, windows.shape[1], windows.numel()
        self.is_outer, self.norms = is_outer, NormWatcher()
        self.accumulators: dict[WeightId, SensitivityAccumulator] = {}

    def accumulator(self, weight_id: WeightId, weights: Tensor) -> SensitivityAccumulator:
        if weight_id not in self.accumulators:
            window = self.length if weight_id.expert is None else None
            self.accumulators[weight_id] = SensitivityAccumulator(weights, window, self.is_outer)
        return self.accumulators[weight_id]

    def __call__(self, weight_id: WeightId, inputs: Tensor, weights: Tensor) -> Tensor:
        # Granite also calls the experts that no token was sent to.
        if not inputs.numel():
            return linear(inputs, weights)
        accumulator, tokens = self.accumulator(weight_id, weights), inputs.detach().flatten(0, -2)
        number = accumulator.add_inputs(tokens)
        # Rescaling a tied head's columns would change the embedding too.
        if weight_id != embedding_of(self.model):
            inputs = self.norms.bypassed(weight_id, inputs)
        # A view has a gradient of its own, apart from other matrices that take these inputs.
        outputs = linear(inputs := inputs.view_as(inputs), weights)
        if outputs.requires_grad:
            outputs.register_hook(lambda b: accumulator.add_gradients(number, b.flatten(0, -2)))
            inputs.register_hook(lambda b: accumulator.add_rounding(tokens, b.flatten(0, -2)))
        return outputs

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.norms.save(folder, self.model)
        while self.accumulators:
            weight_id, accumulator = self.accumulators.popitem()
            accumulator.sensitivity(self.all_tokens).save(folder, weight_id)


class SensitivityPass:
    """Writes each matrix's `Sensitivity` under `folder`, and resumes from the layer reached."""

    def __init__(self, model: SourceModel, windows: Tensor, folder: Path, seed: int) -> None:
        self._model, self._folder, self._seed = model, folder, seed
        self._batches = windows.to(model.device).split(BATCH)
        self._layer_hook = _GradientHook(model, windows)
        self._vocabulary_hook = _GradientHook(model, windows, is_outer=True)
        """It collects for the embedding and the head."""
        self.is_collected = (folder / _COLLECTED).exists()
        self._reached = len(model.layers)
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

    def backward(self) -> Iterator[int]:
        """Saves each layer's statistics, the last layer's first, and yields how many are done."""
        for index in reversed(range(self._reached)):
            self._collect_layer(index)
            yield len(self._model.layers) - index
        for ids, gradient in zip(self._batches, self._gradients, strict=True):
            self._collect_embedding(ids, gradient)
        self._vocabulary_hook.save(stats_folder(self._folder, None))
        (self._folder / _COLLECTED).touch()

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
            # They are not rounded, so that a router sends each token where it will in later passes.
            save_checkpoint(self._inputs_file(index, batch), {"hidden": args[0]})

    def _start_head(self, _: Any, __: Any, result: Any) -> None:
        """Follows the last layer, after which a call goes on to its end without a pause."""
        self._last_hidden = hidden_of(result).requires_grad_()
        self._head_hook, hook, model = ExitStack(), self._vocabulary_hook, self._model
        self._head_hook.enter_context(MatmulHook(model.names, hook))
        self._head_hook.enter_context(hook.norms.watching(model.module.modules()))

    def _to_head(self, ids: Tensor) -> Tensor:
        logits = self._model.module(ids, use_cache=False).logits.flatten(0, 1)
        self._head_hook.close()
        surprise = logits.detach().softmax(-1, dtype=torch.float32)
        surprise[torch.arange(len(surprise), device=surprise.device), draw(surprise)] -= 1
        return torch.autograd.grad(logits, self._last_hidden, surprise.to(logits.dtype))[0]

    def _collect_layer(self, index: int) -> None:
        model, hook, layer = self._model, self._layer_hook, self._model.layers[index]
        for batch, (args, kwargs) in enumerate(self._arguments.pop(index)):
            stored = load_checkpoint(file := self._inputs_file(index, batch))["hidden"]
            hidden = stored.to(model.device, model.dtype, copy=True).requires_grad_()
            with MatmulHook(model.names, hook), hook.norms.watching(layer.modules()):
                output = hidden_of(layer(hidden, *args, **kwargs))
            (self._gradients[batch],) = torch.autograd.grad(output, hidden, self._gradients[batch])
            del stored, output
            file.unlink()
        hook.save(stats_folder(self._folder, index))
        model.hold([])
        state = {"layer": torch.tensor(index), "gradients": torch.cat(self._gradients)}
        save_checkpoint(self._folder / _REACHED, state)

    def _collect_embedding(self, ids: Tensor, gradient: Tensor) -> None:
        """Accumulates the embedding's Hessian from gradients, since its inputs are one-hot."""
        model, rows = self._model, []
        embedding = model.module.get_input_embeddings()

        def keep(_: Any, __: Any, output: Tensor) -> Tensor:
            rows.append(output.detach().requires_grad_())
            return rows[-1].clone()

        with embedding.register_forward_hook(keep):
            hidden = first_hidden(model, ids)
        back = torch.autograd.grad(hidden, rows[0], gradient)[0]
        # Gemma scales its rows inside the module.
        back = (back * getattr(embedding, "embed_scale", 1)).flatten(0, 1)
        accumulator = self._vocabulary_hook.accumulator(embedding_of(model), embedding.weight)
        accumulator.add_lookups(back, ids.flatten())
