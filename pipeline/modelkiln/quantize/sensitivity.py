"""Collects every matrix's Hessian in one pass forward and one back.

The gradients are those of tokens drawn from the model's own predictions, so their second
moments are the curvature of the KL divergence from it (the Fisher information). One layer is in
memory at a time; what the others were given waits on disk.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from modelkiln.quantize.accumulator import HessianAccumulator
from modelkiln.quantize.checkpoints import load_checkpoint, save_checkpoint
from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.layerwise import BATCH, LayerwiseRunner
from modelkiln.quantize.matmul_hook import WeightId
from modelkiln.quantize.sampling import draw
from modelkiln.stages.children import report_progress

# Going back through a layer takes about this many times as long as going forward.
_BACKWARD_COST = 4
_REACHED = "reached.safetensors"


class _GradientHook:
    """A `Matmul` that accumulates its inputs when their gradients come back."""

    def __init__(self, windows: Tensor) -> None:
        self.length, self.all_tokens = windows.shape[1], windows.numel()
        self.accumulators: dict[WeightId, HessianAccumulator] = {}

    def accumulator(self, weight_id: WeightId, weights: Tensor) -> HessianAccumulator:
        if weight_id not in self.accumulators:
            self.accumulators[weight_id] = HessianAccumulator(
                len(weights), weights.shape[1], weights.device
            )
        return self.accumulators[weight_id]

    def __call__(self, weight_id: WeightId, inputs: Tensor, weights: Tensor) -> Tensor:
        accumulator, tokens = self.accumulator(weight_id, weights), inputs.detach().flatten(0, -2)
        window = self.length if weight_id.expert is None else None
        # A view has a gradient of its own, apart from other matrices that take these inputs.
        outputs = torch.nn.functional.linear(inputs := inputs.view_as(inputs), weights)
        if outputs.requires_grad:
            outputs.register_hook(lambda back: accumulator.add(tokens, back.flatten(0, -2), window))
            inputs.register_hook(
                lambda back: accumulator.add_rounding(tokens, back.flatten(0, -2), window)
            )
        return outputs

    def save(self, folder: Path) -> None:
        while self.accumulators:
            weight_id, accumulator = self.accumulators.popitem()
            accumulator.stats(self.all_tokens).save(folder, weight_id)


def _back_through(run: Callable[[Tensor], Tensor], hidden: Tensor, gradient: Tensor) -> Tensor:
    hidden = hidden.detach().requires_grad_()
    return torch.autograd.grad(run(hidden), hidden, gradient)[0]


def _back_from_head(runner: LayerwiseRunner, hidden: Tensor, hook: _GradientHook) -> Tensor:
    gradients = []
    for window in hidden.split(1):
        window = window.detach().requires_grad_()
        with runner.hooked(runner.decoder.outer_parameters(), hook):
            logits = runner.logits(window)[0]
        surprise = logits.detach().softmax(-1, dtype=torch.float32)
        surprise[torch.arange(len(surprise)), draw(surprise)] -= 1
        gradients += torch.autograd.grad(logits, window, surprise.to(logits.dtype))
    return torch.cat(gradients)


def _back_to_embedding(
    runner: LayerwiseRunner, windows: Tensor, gradient: Tensor, hook: _GradientHook
) -> None:
    """An embedding's row meets the gradient, as a head's row meets the input."""
    embedding, rows = runner.decoder.model.get_input_embeddings(), []

    def keep(_: Any, __: Any, output: Tensor) -> Tensor:
        rows.append(output.detach().requires_grad_())
        return rows[0].clone()

    with embedding.register_forward_hook(keep):
        back = torch.autograd.grad(runner.embed(0, windows), rows[0], gradient)[0]
    # Gemma scales its rows inside the module.
    back = (back * getattr(embedding, "embed_scale", 1)).flatten(0, 1)
    weight_id = WeightId(runner.decoder.names[embedding.weight])
    hook.accumulator(weight_id, embedding.weight).add_lookups(back, windows.flatten())


def collect_hessians(decoder: Decoder, windows: Tensor, folder: Path, seed: int) -> None:
    """Writes each matrix's `HessianStats` into `folder`, and resumes from the layer reached there.

    The forward pass is always run, since a layer may keep keys for later ones.
    """
    torch.manual_seed(seed)
    runner, layers, batches = (
        LayerwiseRunner(decoder, windows[0]),
        len(decoder.layers),
        windows.split(BATCH),
    )
    steps = layers * (1 + _BACKWARD_COST)
    with torch.no_grad():
        with runner.outer():
            hidden = [runner.embed(*batch) for batch in enumerate(batches)]
        for index in range(layers):
            report_progress(index, steps)
            torch.save(hidden, folder / f"{index}.pt")
            with runner.layer(index):
                hidden = [runner.run(index, *batch) for batch in enumerate(hidden)]

    outer, inner = _GradientHook(windows), _GradientHook(windows)
    with runner.outer():
        gradients = [_back_from_head(runner, batch, outer) for batch in hidden]
    reached = layers
    if saved := load_checkpoint(folder / _REACHED, decoder.device):
        reached, gradients = int(saved["layer"]), list(saved["gradients"].split(BATCH))
    for index in reversed(range(reached)):
        report_progress(steps - (index + 1) * _BACKWARD_COST, steps)
        hidden = torch.load(folder / f"{index}.pt")
        (folder / f"{index}.pt").unlink()
        with runner.layer(index):
            gradients = [
                _back_through(partial(runner.run, index, batch, matmul=inner), hidden[batch], back)
                for batch, back in enumerate(gradients)
            ]
        inner.save(folder)
        state = {"layer": torch.tensor(index), "gradients": torch.cat(gradients)}
        save_checkpoint(folder / _REACHED, state)
    with runner.outer():
        for batch, gradient in zip(batches, gradients, strict=True):
            _back_to_embedding(runner, batch, gradient, outer)
    outer.save(folder)
