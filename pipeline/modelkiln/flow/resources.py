"""Checks that this machine has the disk and memory for a plan, and says how long it will take."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from modelkiln.common.devices import real_device
from modelkiln.common.disks import disk_of, free_bytes
from modelkiln.common.progress import duration
from modelkiln.flow.plan import Plan
from modelkiln.recipe.keys import AUTO
from modelkiln.recipe.model import Target
from modelkiln.reports.report import ArtifactReport
from modelkiln.stages.cache import cache_dir, pruning
from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines.support import require_support
from modelkiln_serve.model.manifest import GateResult


def _serving_shortages(plan: Plan, target: Target, deferred: bool) -> list[str]:
    # A deferred target runs on another machine, whose memory only the recipe can tell.
    is_known = "fit" not in target.gates.skip and (target.serve.memory or not deferred)
    if not is_known or (fit := plan.fit(target)).fits:
        return []
    return [f"{plan.id_of(target).served_name} will not fit: {fit.describe()}"]


def _making_shortages(plan: Plan, target: Target) -> list[str]:
    if "fit" in target.gates.skip or (needed := plan.least_memory(target)) <= host_memory():
        return []
    return [
        f"making {plan.id_of(target).served_name} takes {format_size(needed)} of memory, and this "
        f"machine has {format_size(host_memory())}; use a larger one, or --ray (with swap space, "
        "gates.skip: fit tries anyway)"
    ]


def split_off_unfit_rungs(
    plan: Plan, shortages: Callable[[Target], list[str]]
) -> tuple[Plan, list[ArtifactReport]]:
    """Takes the rungs that have a shortage out of the plan, each with a failed `fit` gate.

    A ladder of which no rung fits stays whole, for the caller to refuse.
    """
    found = {target.variant_name: shortages(target) for target in plan.targets}
    spare = {rung for rungs in plan.ladders if not all(map(found.get, rungs)) for rung in rungs}
    fitting, unfit = [], []
    for target in plan.targets:
        if target.variant_name in spare and (reasons := found[target.variant_name]):
            gates = [GateResult(gate="fit", status="failed", message=reasons[0])]
            unfit.append(plan.stub(target, gates=gates))
        else:
            fitting.append(target)
    return replace(plan, targets=fitting), unfit


def check_resources(plan: Plan, out: Path, *, deferred: bool) -> tuple[Plan, list[ArtifactReport]]:
    """Refuses a plan that this machine cannot carry out.

    A ladder needs only one rung to fit. Returns the plan without the others, and their reports.
    """
    from huggingface_hub.constants import HF_HUB_CACHE

    plan, unfit = split_off_unfit_rungs(
        plan, lambda each: _serving_shortages(plan, each, deferred) + _making_shortages(plan, each)
    )
    for target in () if deferred else plan.targets:
        require_support(target.format, real_device(target.format, target.device), plan.info.task)
    found = [each for target in plan.targets for each in _making_shortages(plan, target)]
    found += [
        f"running {plan.name} on {plan.compute.device} takes {format_size(needed)} of its memory, "
        f"and it has {format_size(plan.compute.memory_bytes)}; use --compute cpu"
        for needed in {plan.compute_memory(target) for target in plan.targets}
        if plan.compute.is_gpu and needed > plan.compute.memory_bytes
    ]
    cached, shared = plan.cache_bytes(plan.targets), disk_of(out) == disk_of(cache_dir())
    found += disk_shortages(
        (Path(HF_HUB_CACHE), plan.download_bytes),
        (cache_dir(), cached),
        (out, plan.peak_disk_bytes - cached if shared else plan.output_bytes),
    )
    if found and any(plan.method(target).solver != "never" for target in plan.targets):
        found.append("Calibrating is a part of that, and --effort fast leaves it out.")
    serving = [each for t in plan.targets for each in _serving_shortages(plan, t, deferred)]
    if serving or found:
        raise MachineError("\n".join(serving + found))
    return plan, unfit


def expected_time(plan: Plan) -> str:
    """Says how long the export should take, and how to make it faster."""
    variants = ", ".join(target.variant_name for target in plan.targets)
    said = (
        f"{plan.name}:{variants} should take about "
        f"{duration(sum(map(plan.seconds, plan.targets)))} on {plan.compute.device}, "
        "or less if the cache holds some of the work"
    )
    if not (solved := [t for t in plan.targets if plan.method(t).solver != "never"]):
        return f"{said}."
    calibrating = sum(plan.calibration_cost(target).seconds for target in solved)
    may_stop = any(plan.method(target).solver == "if_far" for target in solved)
    unless = " unless the stock file is close to the source" * may_stop
    sooner = "--effort fast (a less accurate file), " * all(t.quant != AUTO for t in solved)
    index = "0" if len(plan.targets) == 1 else "N"
    gpu = "" if plan.compute.is_gpu else ", or a machine with a GPU"
    return (
        f"{said}. Calibrating is {duration(calibrating)} of that{unless}. To have it sooner: "
        f"{sooner}--set targets.{index}.calibration.max_time=TIME{gpu}."
    )


def disk_shortages(*writes: tuple[Path, int]) -> list[str]:
    """Names each disk that lacks room for its writes. Old results in the cache count as free."""
    needs: Counter[int] = Counter()
    found = {}
    for path, size in writes:
        disk, free = disk_of(path), free_bytes(path)
        needs[disk] += size
        if needs[disk] > free and disk == disk_of(cache_dir()):
            free += sum(entry.size for entry in pruning.results())
        if size and needs[disk] > free:
            found[disk] = (
                f"the disk of {path} has {format_size(free)} free, and the export needs "
                f"{format_size(needs[disk])}; free some space, or move --out, MODELKILN_CACHE or "
                "HF_HOME"
            )
    return list(found.values())
