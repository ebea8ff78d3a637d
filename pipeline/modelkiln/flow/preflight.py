"""Holds an export's options, and checks them against the machine and the destinations early."""

from dataclasses import dataclass, field
from pathlib import Path

from modelkiln.common.devices import check_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.sending import check_destination
from modelkiln.destinations.signing import Signer
from modelkiln.flow.plan import Plan
from modelkiln.recipe.model import Recipe
from modelkiln.repository.store import Repository
from modelkiln.stages.run import ComputeChoice
from modelkiln_serve.common.errors import InputError, MachineError


@dataclass(frozen=True)
class ExportOptions:
    """The options that one command applies to all its recipes."""

    out: Path
    defer_smoke: bool = False
    reuse: bool = True
    plain_http: bool = False
    signer: Signer | None = None
    progress: Progress = SILENT
    compute: ComputeChoice = "auto"
    public: bool = False
    claimed: set[str] = field(default_factory=set)
    """The names and destination addresses that its earlier recipes have taken."""


def check_machine(recipe: Recipe, defer_smoke: bool) -> None:
    """Refuses a recipe whose runtimes or devices this machine lacks."""
    for target in recipe.targets:
        check_device(target.format, "CPU")
        try:
            check_device(target.format, "CPU" if defer_smoke else target.device)
        except MachineError as error:
            remedy = "to convert here and prove it on another machine, add --defer-smoke"
            raise MachineError(f"{error}; {remedy}") from error


def check_destinations(recipe: Recipe, plan: Plan, options: ExportOptions) -> None:
    """Refuses names and destinations that are taken or unusable, and claims the others."""
    if options.out.is_file():
        raise InputError(f"--out {options.out.absolute()} is a file, not a folder")
    coming = list(map(plan.id_of, plan.targets))
    for artifact in coming:
        if artifact.served_name.lower() in options.claimed:
            raise InputError(
                f"an earlier recipe also makes {artifact.served_name}; set `name` or `variant`"
            )

    (repository := Repository(options.out)).check_names_are_free(coming)
    for artifact in coming:
        repository.check_changeable(artifact)
    places = []
    for address in [] if options.defer_smoke else recipe.publish:
        places += check_destination(
            address,
            plain_http=options.plain_http,
            public=options.public,
            coming=coming,
            terms=plan.source.terms,
        )
    if taken := options.claimed.intersection(places):
        raise InputError(
            f"an earlier recipe is also published to {min(taken)}; give each model its own "
            "repo or tag"
        )
    options.claimed.update(places, (artifact.served_name.lower() for artifact in coming))
