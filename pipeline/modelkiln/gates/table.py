"""Every gate, in the order that they run. A gate is a file with a `check`, and a line here."""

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
    check: Callable[[GateContext, Findings], None]
    needs: tuple[GateName, ...] = ()
    """Once one of these has failed, running it is pointless, or could exhaust the machine."""
    opens_model: bool = True
    """It is not run if `layout` could not open the files."""
    needs_scores: bool = False
    """It needs the source's outputs, which a proven artifact no longer holds."""
    on_device: bool = False
    """`--defer-smoke` leaves it to `modelkiln smoke`."""
    runs_on_foreign: bool = False
    """`smoke` runs it on another tool's model too."""
    applies: Callable[[GateContext], bool] = lambda _: True
    """Where it does not, it is not even listed."""
    export_only: bool = False
    """It needs the unquantized conversion, which no artifact holds."""
    serves: bool = False
    """It starts a server, so `validate` leaves it out."""
    cached: bool = False
    """It is slow, so its pass is reused."""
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
