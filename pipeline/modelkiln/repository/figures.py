"""What the gates measured, in words, for the card and the reports."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.manifest import GateResult


def _each(values: dict[str, float], form: str) -> str:
    return ", ".join(f"{key} {value:{form}}" for key, value in values.items())


_ROWS: list[tuple[str, str, Callable[[dict[str, Any]], str]]] = [
    (
        "quality",
        "KL divergence from the source",
        lambda f: f"{f['kl']:.3g} a token, over {f['tokens']} tokens (limit {f['max_kl']:.3g})",
    ),
    ("quality", "KL by kind of text", lambda f: _each(f["by_kind"], ".3g")),
    ("quality", "Same most likely token", lambda f: f"{f['top1']:.1%}"),
    ("quality", "Perplexity against the source's", lambda f: f"{f['perplexity_ratio']:.3f} times"),
    ("tensors", "Weights by type", lambda f: _each(f["types"], ".1%")),
    (
        "fit",
        "Memory",
        lambda f: (
            f"{format_size(f['total_bytes'])} for {f['parallel']} requests of {f['context']} "
            f"tokens, of which {format_size(f['kv_cache_bytes'])} is KV cache"
        ),
    ),
]


def measurements(gates: Sequence[GateResult]) -> list[tuple[str, str]]:
    """A gate that did not run, or that another release ran, may lack any figure."""
    figures, rows = {gate.gate: gate.figures for gate in gates}, []
    for gate, label, describe in _ROWS:
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            rows.append((label, describe(figures[gate])))
    return [(label, value) for label, value in rows if value]
