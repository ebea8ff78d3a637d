"""Builds the one table of variants that the summary, the page and the cards show."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Annotated, Any, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

from modelkiln.repository.figures import measured_on, recovery_with_interval
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.manifest import GateResult, Manifest

FAULTS = ("failed", "left out", "not made")
"""How the result of a variant that cannot be shipped starts."""

# A broken model's KL can be infinite or NaN.
_Amount = Annotated[float, Field(ge=0, lt=1e30)]
_Count = Annotated[int, Field(ge=0, lt=2**63)]

# Each field of `Variant` that a gate records, with the gate and the figure's key.
_FIGURES = {
    "memory_bytes": ("fit", "total_bytes"),
    "cases_passed": ("cases", "passed"),
    "cases": ("cases", "total"),
    "scored_tokens": ("quality", "tokens"),
    "kl_by_kind": ("quality", "by_kind"),
    "tokens_per_second": ("smoke", "tokens_per_second"),
    **{key: ("fit", key) for key in ("one_request_bytes", "context", "parallel")},
    **{key: ("fit", key) for key in ("gpu_bytes", "budget_bytes", "memory_by_context")},
    **{key: ("quality", key) for key in ("kl", "kl_p99", "text_digest")},
    **{key: ("quality", key) for key in ("cosine", "rank_agreement")},
    **{key: ("tasks", key) for key in ("recovery", "recovery_interval")},
}


class Variant(BaseModel, validate_assignment=True):
    """Holds one row of the table. A figure that its gates did not record is None."""

    label: str
    result: str
    """`proven on CPU`, `not proven yet`, `failed quality`, `left out: failed quality`, `not made`,
    or in a plan `estimate` or `left out: will not fit`."""
    fault: str | None = None
    """Why it failed, or was not made."""
    bytes: int | None = None
    bits_per_weight: float | None = None
    memory_bytes: _Count | None = None
    """The memory to serve `parallel` requests of `context` tokens each."""
    one_request_bytes: _Count | None = None
    gpu_bytes: _Count | None = None
    """For a GGUF on a GPU, what `parallel` requests take there. The host holds the rest."""
    context: _Count | None = None
    parallel: _Count | None = None
    kl: _Amount | None = None
    kl_p99: _Amount | None = None
    cosine: _Amount | None = None
    rank_agreement: _Amount | None = None
    recovery: _Amount | None = None
    recovery_interval: tuple[_Amount, _Amount] | None = None
    cases_passed: _Count | None = None
    cases: _Count | None = None
    tokens_per_second: _Amount | None = None
    measured_on: str | None = None

    source_identity: str | None = Field(None, exclude=True)
    text_digest: str | None = Field(None, exclude=True)
    scored_tokens: _Count | None = Field(None, exclude=True)
    kl_by_kind: dict[str, float] = Field({}, exclude=True)
    budget_bytes: _Count | None = Field(None, exclude=True)
    memory_by_context: list[tuple[_Amount, _Amount]] = Field([], exclude=True)

    @classmethod
    def of_gates(cls, label: str, gates: Sequence[GateResult], **known: Any) -> Self:
        """Makes the row from gate results, and from the fields that are `known` without them."""
        failed = next((gate for gate in gates if gate.status == "failed"), None)
        smoke = next((g for g in gates if g.gate == "smoke" and g.status == "passed"), None)
        if failed:
            state = {"result": f"failed {failed.gate}", "fault": failed.message}
        elif smoke and all(gate.status != "deferred" for gate in gates):
            state = {"result": f"proven on {smoke.device}" if smoke.device else "proven"}
        else:
            state = {"result": "not proven yet"}
        given = {key: value for key, value in known.items() if value}
        variant = cls.model_validate({"label": label} | state | given)
        for gate in gates:
            variant.take_figures(gate.gate, gate.figures)
        with suppress(KeyError, TypeError):
            variant.measured_on = measured_on(smoke.figures) if smoke else None
        return variant

    @classmethod
    def of(cls, manifest: Manifest) -> Self:
        """Makes a card's row. A card is one of the files, so its size is that of the weights."""
        largest_file = max((entry.size for entry in manifest.files), default=0)
        return cls.of_gates(
            manifest.variant,
            manifest.gates,
            bytes=manifest.weight_bytes or largest_file,
            bits_per_weight=manifest.bits_per_weight,
            source_identity=manifest.source.identity,
        )

    def take_figures(self, gate: str, figures: dict[str, Any]) -> None:
        """Sets the fields that this gate measures. A figure that is absent or odd becomes None."""
        for field, (of_gate, key) in _FIGURES.items():
            if of_gate == gate:
                try:
                    setattr(self, field, figures[key])
                except (KeyError, ValidationError):
                    setattr(self, field, Variant.model_fields[field].get_default())

    def has_same_text(self, other: "Variant") -> bool:
        """Tells whether both KLs were scored on the same tokens, and so can be compared."""
        if self.text_digest and other.text_digest:
            return self.text_digest == other.text_digest
        # Earlier releases record no digest. Their `gates.text` shows as the one kind `text`.
        kinds = self.kl_by_kind.keys()
        is_built_in = "text" not in kinds and kinds == other.kl_by_kind.keys()
        return is_built_in and self.scored_tokens == other.scored_tokens


def largest_first(variants: Iterable[Variant]) -> list[Variant]:
    return sorted(variants, key=lambda variant: -(variant.bytes or 0))


class Table(NamedTuple):
    rows: list[list[str]]
    """The first has the headings."""
    notes: list[str]
    """Sentences that explain the columns, and why any variant failed."""


def _shown(field: str, form: Callable[[Any], str]) -> Callable[[Variant], str | None]:
    return lambda variant: None if (value := getattr(variant, field)) is None else form(value)


def _memory(variant: Variant) -> str | None:
    if not variant.memory_bytes:
        return None
    configured = format_size(variant.memory_bytes)
    if (variant.parallel or 1) == 1:
        return configured
    several = f"{configured} for {variant.parallel}"
    alone = variant.one_request_bytes
    return f"{format_size(alone)} ({several})" if alone else several


def _recovery(variant: Variant) -> str | None:
    if variant.recovery is None:
        return None
    return recovery_with_interval(variant.recovery, variant.recovery_interval)


def _cases(variant: Variant) -> str | None:
    is_counted = variant.cases and variant.cases_passed is not None
    return f"{variant.cases_passed} of {variant.cases}" if is_counted else None


class _Column(NamedTuple):
    heading: str
    cell: Callable[[Variant], str | None]
    always: bool = True
    """Whether a language model's table has it even if it is empty."""


_COLUMNS = [
    _Column("Size", _shown("bytes", format_size)),
    _Column("Bits", _shown("bits_per_weight", "{:.2f}".format), always=False),
    _Column("Memory to serve", _memory),
    _Column("KL", _shown("kl", "{:.4f}".format)),
    _Column("KL p99", _shown("kl_p99", "{:.3f}".format)),
    _Column("Least cosine", _shown("cosine", "{:.4f}".format), always=False),
    _Column("Rank agreement", _shown("rank_agreement", "{:.1%}".format), always=False),
    _Column("Task recovery", _recovery),
    _Column("Cases", _cases, always=False),
    _Column("Tokens/s", _shown("tokens_per_second", "{:,.1f}".format)),
]


def variant_table(variants: Sequence[Variant]) -> Table:
    """Lays the variants out in their order, with a dash for each figure that one lacks."""
    has_encoder = any(v.cosine is not None or v.rank_agreement is not None for v in variants)
    columns = [
        column
        for column in _COLUMNS
        if (column.always and not has_encoder) or any(map(column.cell, variants))
    ]
    rows = [[v.label, *(column.cell(v) or "-" for column in columns), v.result] for v in variants]
    headings = ["Variant", *(column.heading for column in columns), "Result"]
    return Table([headings, *rows], [*_faults(variants), *_legend(variants)])


def _faults(variants: Sequence[Variant]) -> Iterator[str]:
    for variant in variants:
        if variant.fault:
            first_line = variant.fault.partition("\n")[0]
            yield f"{variant.label} ({variant.result}): {first_line}"


def _legend(variants: Sequence[Variant]) -> Iterator[str]:
    if context := _each_value(variants, lambda v: v.context and f"{v.context} tokens"):
        several = any((variant.parallel or 1) > 1 for variant in variants)
        more = ' "For N" is with N such requests at once.' * several
        yield f"Memory is for one request of {context}.{more}"
    if on_gpu := [f"{format_size(v.gpu_bytes)} for {v.label}" for v in variants if v.gpu_bytes]:
        yield f"With all its requests at once, the GPU's own part is {', '.join(on_gpu)}."
    if scored := [variant for variant in variants if variant.kl is not None]:
        yield (
            "KL is how far its predictions are from the source's; under 0.05 is close. "
            "One token in a hundred is further off than KL p99."
        )
        if not all(a.has_same_text(b) for a, b in combinations(scored, 2)):
            yield "These KLs were not all scored on the same text, so they do not compare."
    if any(variant.recovery is not None for variant in variants):
        yield (
            "Task recovery is its score on checkable tasks as a share of the source's, with the "
            "95% interval. Where two intervals overlap, the difference may be chance."
        )
    if len({v.source_identity for v in variants} - {None}) > 1:
        yield "They were made from different sources, and each is measured against its own."
    if place := _each_value(variants, lambda variant: variant.measured_on):
        yield f"Speed is for one request, on {place}."


def _each_value(variants: Sequence[Variant], value_of: Callable[[Variant], Any]) -> str:
    """Gives the value that the variants share, or else each value with those that have it."""
    labels = defaultdict(list)
    for variant in variants:
        if value := value_of(variant):
            labels[value].append(variant.label)
    if len(labels) == 1:
        return str(*labels)
    return "; ".join(f"{value} for {', '.join(names)}" for value, names in labels.items())
