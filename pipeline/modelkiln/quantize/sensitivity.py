"""Measures how every matrix's errors reach the output: one pass forward and one back.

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

from modelkiln.quantize.decoder import Decoder
from modelkiln.quantize.hessian import Tally
from modelkiln.quantize.layerwise import BATCH, Walk
from modelkiln.quantize.matmul_hook import Site
from modelkiln.quantize.sampling import draw
from modelkiln.stages.children import report_progress

# Going back through a layer takes about this many times as long as going forward.
_BACKWARD_COST = 4


class _Watcher:
    """A `Product` that tallies its inputs when their gradients come back."""

    def __init__(self, windows: Tensor) -> None:
        self.length, self.all_tokens = windows.shape[1], windows.numel()
        self.tallies: dict[Site, Tally] = {}

    def tally(self, site: Site, weights: Tensor) -> Tally:
        if site not in self.tallies:
            self.tallies[site] = Tally(len(weights), weights.shape[1], weights.device)
        return self.tallies[site]

    def __call__(self, site: Site, inputs: Tensor, weights: Tensor) -> Tensor:
        tally, tokens = self.tally(site, weights), inputs.detach().flatten(0, -2)
        window = self.length if site.expert is None else None
        outputs = torch.nn.functional.linear(inputs, weights)
        if outputs.requires_grad:
            outputs.register_hook(lambda back: tally.add(tokens, back.flatten(0, -2), window))
        return outputs

    def save(self, folder: Path) -> None:
        while self.tallies:
            site, tally = self.tallies.popitem()
            tally.moments(self.all_tokens).save(folder, site)


def _back_through(run: Callable[[Tensor], Tensor], hidden: Tensor, gradient: Tensor) -> Tensor:
    hidden = hidden.detach().requires_grad_()
    return torch.autograd.grad(run(hidden), hidden, gradient)[0]


def _back_from_head(walk: Walk, hidden: Tensor, watcher: _Watcher) -> Tensor:
    gradients = []
    for window in hidden.split(1):
        window = window.detach().requires_grad_()
        with walk.products(walk.decoder.outer_parameters(), watcher):
            logits = walk.logits(window)[0]
        surprise = logits.detach().softmax(-1, dtype=torch.float32)
        surprise[torch.arange(len(surprise)), draw(surprise)] -= 1
        gradients += torch.autograd.grad(logits, window, surprise.to(logits.dtype))
    return torch.cat(gradients)


def _back_to_embedding(walk: Walk, windows: Tensor, gradient: Tensor, watcher: _Watcher) -> None:
    """An embedding's row meets the gradient, as a head's row meets the input."""
    embedding, rows = walk.decoder.model.get_input_embeddings(), []

    def keep(_: Any, __: Any, output: Tensor) -> Tensor:
        rows.append(output.detach().requires_grad_())
        return rows[0].clone()

    with embedding.register_forward_hook(keep):
        back = torch.autograd.grad(walk.embed(windows), rows[0], gradient)[0]
    # Gemma scales its rows inside the module.
    back = (back * getattr(embedding, "embed_scale", 1)).flatten(0, 1)
    site = Site(walk.decoder.names[embedding.weight])
    watcher.tally(site, embedding.weight).add_lookups(back, windows.flatten())


def measure_sensitivity(decoder: Decoder, windows: Tensor, folder: Path, seed: int) -> None:
    """Writes each matrix's `Moments` into `folder`."""
    torch.manual_seed(seed)
    walk, layers, batches = Walk(decoder, windows[0]), len(decoder.layers), windows.split(BATCH)
    steps = layers * (1 + _BACKWARD_COST)
    with torch.no_grad():
        with walk.outer():
            hidden = [walk.embed(batch) for batch in batches]
        for index in range(layers):
            report_progress(index, steps)
            torch.save(hidden, folder / f"{index}.pt")
            with walk.layer(index):
                hidden = [walk.run(index, batch) for batch in hidden]

    outer, inner = _Watcher(windows), _Watcher(windows)
    with walk.outer():
        gradients = [_back_from_head(walk, batch, outer) for batch in hidden]
    for index in reversed(range(layers)):
        report_progress(steps - (index + 1) * _BACKWARD_COST, steps)
        hidden = torch.load(folder / f"{index}.pt")
        (folder / f"{index}.pt").unlink()
        with walk.layer(index):
            run = partial(walk.run, index, product=inner)
            gradients = [_back_through(run, *pair) for pair in zip(hidden, gradients, strict=True)]
        inner.save(folder)
    with walk.outer():
        for batch, gradient in zip(batches, gradients, strict=True):
            _back_to_embedding(walk, batch, gradient, outer)
    outer.save(folder)
