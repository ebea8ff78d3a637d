"""Puts what the gates measured into words, for the card and the reports."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.manifest import GateResult, Quantization, SourceRecord

_HUB_ID = re.compile(r"(?:\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
REPLY_FAULTS = {
    "loop": "fall into a loop",
    "unended": "run on without an end",
    "empty": "are empty",
    "language": "leave the question's language or script",
}
"""The faults that `behaviour` counts, in words, by their names in its figures and limits."""


def _each(values: dict[str, float], form: str) -> str:
    return ", ".join(f"{key} {value:{form}}" for key, value in values.items())


def _speed(figures: dict[str, Any]) -> str:
    kinds = {"": "for one request", "prefill_": "in prefill", "batch_": "in a batch"}
    parts = [
        f"{figures[key]:,.1f} {words}"
        for prefix, words in kinds.items()
        if (key := f"{prefix}tokens_per_second") in figures
    ]
    return f"{', '.join(parts)}; {measured_on(figures)}".replace(" ", " tokens a second ", 1)


def measured_on(figures: dict[str, Any]) -> str:
    threads = figures["threads"]
    load = ", under load from other programs (an idle machine is faster)"
    place = f"{figures['speed_device']}, {threads} thread{'s' * (threads != 1)}"
    return place + (load if figures.get("under_load") else "")


def recovery_with_interval(recovery: float, interval: Sequence[float] | None) -> str:
    bounds = f" ({interval[0] * 100:.0f} to {interval[1]:.0%})" if interval else ""
    return f"{recovery:.0%}{bounds}"


def _scores(figures: dict[str, Any]) -> str:
    return (
        f"{figures['score']:.0%} of {figures['items']} right; "
        f"the source {figures['source_score']:.0%}"
    )


def _scores_by_task(figures: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} {task['score']:.0%} ({task['source_score']:.0%})"
        for name, task in figures["by_task"].items()
    )


def _cases(figures: dict[str, Any]) -> str:
    source = figures.get("source_passed")
    passed = f"{figures['passed']} of {figures['total']}"
    return passed if source is None else f"{passed}; the source {source}"


_ROWS: list[tuple[str, str, Callable[[dict[str, Any]], str]]] = [
    (
        "quality",
        "KL divergence from the source",
        lambda f: f"{f['kl']:.3g} a token, over {f['tokens']} tokens (limit {f['max_kl']:.3g})",
    ),
    ("quality", "KL at the 99th percentile", lambda f: f"{f['kl_p99']:.3g}"),
    ("quality", "KL by kind of text", lambda f: _each(f["by_kind"], ".3g")),
    ("quality", "Same most likely token", lambda f: f"{f['top1']:.1%}"),
    ("quality", "Perplexity against the source's", lambda f: f"{f['perplexity_ratio']:.3f} times"),
    ("quality", "KL deeper in the context", lambda f: _each(f["by_depth"], ".3g")),
    (
        "behaviour",
        "Replies that loop",
        lambda f: (
            f"{f['loop_rate']:.0%} of {f['replies']}; the source's {f['source_loop_rate']:.0%}"
        ),
    ),
    (
        "tasks",
        "Task recovery (95% interval)",
        lambda f: recovery_with_interval(f["recovery"], f["recovery_interval"]),
    ),
    ("tasks", "Tasks", _scores),
    ("tasks", "Score by task (the source's)", _scores_by_task),
    ("tasks", "Left out, since the source lacks them", lambda f: ", ".join(f["left_out"])),
    ("cases", "Cases that pass", _cases),
    ("smoke", "Speed", _speed),
    ("smoke", "Proven with", lambda f: f["runtime"]),
    ("tensors", "Weights by type", lambda f: _each(f["types"], ".1%")),
    (
        "fit",
        "Memory",
        lambda f: (
            f"{format_size(f['total_bytes'])} for {f['parallel']} requests of {f['context']} "
            f"tokens, of which {format_size(f['kv_cache_bytes'])} is KV cache"
        ),
    ),
    (
        "fit",
        "On the GPU",
        lambda f: (
            f"{format_size(f['gpu_bytes'])}, with {f['gpu_layers']} of {f['layers']} layers"
            + f" and without the experts of {f['cpu_expert_layers']}" * bool(f["cpu_expert_layers"])
            + f"; the host holds {format_size(f['host_bytes'])}"
        ),
    ),
]


def measurements(gates: Sequence[GateResult]) -> list[tuple[str, str]]:
    """Lists the recorded figures with their labels. Those that a gate lacks are left out."""
    figures, rows = {gate.gate: gate.figures for gate in gates}, []
    for gate, label, describe in _ROWS:
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            rows.append((label, describe(figures[gate])))
    return [(label, value) for label, value in rows if value]


_KL_IN_WORDS = (
    (0.01, "practically the source"),
    (0.05, "close to the source"),
    (0.15, "near the source, though its wording will often differ"),
    (math.inf, "far from the source, so expect worse answers"),
)
_WORTH_IMPROVING, _VAGUE_INTERVAL = 0.15, 0.5


def in_words(
    gates: Sequence[GateResult], quantization: Quantization | None, *, advise: bool = True
) -> list[str]:
    """Says how a model was quantized and what that cost. `advise` adds how to lose less."""
    lines = [f"Weights: {quantization.note.replace('`', '')}"] if quantization else []
    figures = {gate.gate: gate.figures for gate in gates}
    with suppress(KeyError, TypeError, ValueError, StopIteration):
        kl, top1 = figures["quality"]["kl"], figures["quality"]["top1"]
        words = next(words for below, words in _KL_IN_WORDS if kl < below)
        line = f"Quality: {words}. It picks the source's next token {top1:.0%} of the time."
        lines.append(
            f"{line} {remedy(quantization)}" if advise and kl >= _WORTH_IMPROVING else line
        )
    with suppress(LookupError, TypeError, ValueError):
        lines.append(_tasks_in_words(figures["tasks"]))
    for kind, fault in REPLY_FAULTS.items():
        with suppress(KeyError, TypeError, ValueError):
            keys = f"max_{kind}_rate", f"{kind}_rate", f"source_{kind}_rate"
            limit, ours, theirs = (figures["behaviour"][key] for key in keys)
            lines.append(
                f"Replies: {ours:.0%} {fault}, and {theirs:.0%} of the source's. Its maker "
                f"accepts up to {limit:.0%} (gates.{keys[0]})."
            )
    return lines + [f"{name}: {value}." for name, value in measurements(gates) if name == "Speed"]


def _tasks_in_words(figures: dict[str, Any]) -> str:
    if (recovery := figures["recovery"]) is None:
        return "Tasks: the source can do none of them, so they tell nothing about this file."
    low, high = figures["recovery_interval"]
    is_converted = figures.get("compared_with") == "conversion"
    source = "the source, at 8 bits or more," if is_converted else "the source"
    line = (
        f"Tasks: it gets {recovery:.0%} of what {source} gets right (95% interval: "
        f"{low * 100:.0f} to {high:.0%}, on {figures['items']} items)."
    )
    if low < 1 < high and high - low > _VAGUE_INTERVAL:
        line += " Those are too few to show a loss or a gain, so go by Quality."
    if (limit := figures.get("min_recovery")) is not None:
        line += f" Its maker accepts as little as {limit:.0%} (gates.min_recovery)."
    return line


def date_of(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def hub_id(source: SourceRecord) -> str | None:
    return source.model if source.model and _HUB_ID.fullmatch(source.model) else None


def source_name(source: SourceRecord) -> str:
    commit = f" at commit {source.commit[:12]}" if source.commit else ""
    local = " ".join(filter(None, ["the local checkpoint", source.folder]))
    return f"{hub_id(source) or local}{commit}"


def provenance(source: SourceRecord, created: datetime) -> str:
    adapter = f", with the adapter {source.adapter} merged in" if source.adapter else ""
    return f"Made from {source_name(source)}{adapter}, on {date_of(created)}."


def remedy(quantization: Quantization | None) -> str:
    return quantization.remedy if quantization else "Export it again, or with more bits."
