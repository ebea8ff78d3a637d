"""`conversion` checks that the unquantized conversion computes the same function as the source."""

from dataclasses import asdict, dataclass, field

from modelkiln.common.findings import Findings
from modelkiln.gates.context import GateContext
from modelkiln.gates.depth import rope_switch_cause
from modelkiln.recipe.keys import GateOptions

EXACT_KL = 0.002
"""A conversion this close passes without measuring what rounding costs this model."""
_ROUNDING_MARGIN = 3
_REMEDY = (
    "More bits or calibration cannot cure this. Try the other format, or accept it with "
    "gates.max_conversion_kl"
)


@dataclass
class ConversionFigures:
    """The measurements that `flow/conversion.py` takes of the unquantized conversion."""

    device: str
    by_depth: dict[str, float]
    """The mean KL from the source, for each range of token positions in one window."""
    layers: int
    source_layers: int
    """The source's layers. They exceed `layers` if the whole conversion does not fit in memory."""
    rope_switch: int | None = None
    """The length at which LongRoPE switches its factors, if the served context passes it."""
    rounding_kl: float | None = None
    """The KL that bfloat16 activations cost the source itself, if that had to be measured."""
    lost_settings: list[str] = field(default_factory=list)
    unusual_settings: list[str] = field(default_factory=list)
    """Settings that differ from the family's defaults, if the lost ones do not explain it all."""

    @property
    def kl(self) -> float:
        """Returns the worst range's KL, so that a deep fault is not averaged away."""
        return max(self.by_depth.values())

    def limit(self, options: GateOptions) -> float:
        """Returns the recipe's limit, or else max(EXACT_KL, _ROUNDING_MARGIN * rounding_kl)."""
        return options.max_conversion_kl or max(
            EXACT_KL, round(_ROUNDING_MARGIN * (self.rounding_kl or 0), 5)
        )

    def first_wrong_range(self, options: GateOptions) -> str | None:
        return next((span for span, kl in self.by_depth.items() if kl > self.limit(options)), None)


def applies(ctx: GateContext) -> bool:
    return ctx.conversion is not None


def check(ctx: GateContext, findings: Findings) -> None:
    """Copies the findings of `judge`, which the export ran before it quantized.

    They are a pass, since a failure would have ended the export.
    """
    assert ctx.conversion
    findings.summary, findings.figures = ctx.conversion.summary, ctx.conversion.figures
    findings.device = ctx.conversion.device


def judge(figures: ConversionFigures, options: GateOptions, findings: Findings) -> None:
    """Fails a conversion whose KL is over the limit at any depth, and names the likely cause."""
    kl, limit, depth = figures.kl, figures.limit(options), list(figures.by_depth)[-1].split()[-1]
    findings.figures = {"kl": kl, "max_conversion_kl": limit} | asdict(figures)
    findings.device = findings.figures.pop("device")
    findings.summary = f"unquantized, KL {kl:.5f} (limit {limit:g}) to token {depth}"
    if figures.layers < figures.source_layers:
        findings.summary += (
            f", for the first {figures.layers} of {figures.source_layers} layers, which are all "
            "that fit in memory here"
        )
    if not (span := figures.first_wrong_range(options)):
        return
    cause = "No single setting of the source explains it"
    if figures.lost_settings:
        cause = f"It does not carry the source's {' or '.join(figures.lost_settings)}"
    if figures.rope_switch:
        cause = f"The reason is that {rope_switch_cause(figures.rope_switch)}"
    if figures.unusual_settings:
        cause += f". Unlike its family's defaults, it sets {', '.join(figures.unusual_settings)}"
    start = 0 if figures.rope_switch else int(span.split()[0])
    findings.fail(
        f"the conversion is wrong before any quantizing: its KL from the source is "
        f"{figures.by_depth[span]:.4f} at tokens {span}, and the limit is {limit:g}. {cause}. "
        f"{_REMEDY}" + f"; serve.context {start} stays within what is right" * bool(start)
    )
