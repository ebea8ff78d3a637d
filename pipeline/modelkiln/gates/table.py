"""Lists the gates in the order that they run. A gate is a file with a `check`, and a line here."""

from collections.abc import Callable
from typing import Literal, NamedTuple

from modelkiln.common.findings import Findings
from modelkiln.gates import (
    behaviour,
    cases,
    config,
    conversion,
    fit,
    layout,
    ovms,
    quality,
    smoke,
    source,
    tasks,
    tensors,
    tokenizer,
)
from modelkiln.gates.context import GateContext
from modelkiln.recipe.keys import OptionalGate

GateName = OptionalGate | Literal["smoke"]


class Gate(NamedTuple):
    """A gate's check, and the rules for when it runs."""

    check: Callable[[GateContext, Findings], None]
    needs: tuple[GateName, ...] = ()
    """It is skipped once one of these gates has failed, as it is then pointless or unsafe."""
    opens_model: bool = True
    """Whether it opens the model's files, and so is skipped if `layout` could not."""
    needs_scores: bool = False
    """Whether it needs the source's scores, which a proven artifact no longer holds."""
    on_device: bool = False
    """Whether it needs the target's device, so that `--defer-smoke` leaves it to `smoke`."""
    runs_on_foreign: bool = False
    """Whether the `smoke` command runs it on another tool's model too."""
    applies: Callable[[GateContext], bool] = lambda _: True
    """If this returns false, the gate is omitted from the report."""
    export_only: bool = False
    """Whether it needs the unquantized conversion, which only an export has."""
    serves: bool = False
    """Whether it starts a server, which `validate` never does."""
    cached: bool = False
    """Whether its pass is cached, because it is slow."""
    limits: tuple[str, ...] = ()
    """The `gates` keys that only it reads."""


GATES: dict[GateName, Gate] = {
    "source": Gate(source.check),
    "conversion": Gate(
        conversion.check,
        opens_model=False,
        applies=conversion.applies,
        export_only=True,
        limits=("max_conversion_kl",),
    ),
    "layout": Gate(layout.check, runs_on_foreign=True),
    "tensors": Gate(tensors.check, runs_on_foreign=True, cached=True),
    "tokenizer": Gate(tokenizer.check, cached=True),
    "config": Gate(config.check, opens_model=False),
    "fit": Gate(fit.check, runs_on_foreign=True, on_device=True),
    "quality": Gate(
        quality.check,
        ("tensors",),
        needs_scores=True,
        on_device=True,
        cached=True,
        limits=quality.LIMITS,
    ),
    "ovms": Gate(ovms.check, ("tensors", "quality"), applies=ovms.applies, needs_scores=True),
    "smoke": Gate(
        smoke.check,
        ("layout", "tensors", "fit"),
        runs_on_foreign=True,
        on_device=True,
        serves=True,
        cached=True,
        limits=("min_tokens_per_second",),
    ),
    "behaviour": Gate(
        behaviour.check,
        ("layout", "tensors", "fit", "smoke"),
        applies=behaviour.applies,
        on_device=True,
        serves=True,
        cached=True,
        limits=behaviour.LIMITS,
    ),
    "tasks": Gate(
        tasks.check,
        ("layout", "tensors", "fit", "smoke"),
        applies=behaviour.applies,
        on_device=True,
        serves=True,
        cached=True,
        limits=tasks.LIMITS,
    ),
    "cases": Gate(
        cases.check,
        ("layout", "tensors", "fit", "smoke"),
        applies=cases.applies,
        runs_on_foreign=True,
        on_device=True,
        serves=True,
        limits=cases.KEYS,
    ),
}
DEVICE_GATES = [name for name, gate in GATES.items() if gate.on_device]
