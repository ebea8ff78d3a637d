"""Whether this machine has the disk and memory for a plan."""

from collections import Counter
from pathlib import Path

from modelkiln.common.devices import real_device
from modelkiln.common.disks import disk_of, free_bytes
from modelkiln.flow.plan import Plan
from modelkiln.stages.cache import cache_dir, pruning
from modelkiln_serve.common.errors import MachineError
from modelkiln_serve.common.host_memory import host_memory
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.engines.support import require_support


def check_resources(plan: Plan, out: Path, *, deferred: bool) -> None:
    from huggingface_hub.constants import HF_HUB_CACHE

    for target in () if deferred else plan.targets:
        require_support(target.format, real_device(target.format, target.device), plan.info.task)
    found = [
        f"{plan.name}:{target.variant_name} will not fit: {fit.describe()}"
        for target in plan.targets
        # A deferred target runs on another machine, whose memory only the recipe can tell.
        if not (fit := plan.fit(target)).fits and (target.serve.memory or not deferred)
        if "fit" not in target.gates.skip
    ]
    found += [
        f"making {plan.name}:{target.variant_name} takes {format_size(needed)} of memory, and this "
        f"machine has {format_size(host_memory())}; use a larger one, or --ray (with swap space, "
        "gates.skip: fit tries anyway)"
        for target in plan.targets
        if (needed := plan.least_memory(target)) > host_memory()
        if "fit" not in target.gates.skip
    ]
    found += disk_shortages(
        (Path(HF_HUB_CACHE), plan.download_bytes),
        (cache_dir(), plan.cache_bytes(plan.targets)),
        (out, plan.output_bytes),
    )
    if found:
        raise MachineError("\n".join(found))


def disk_shortages(*writes: tuple[Path, int]) -> list[str]:
    """Old results in the cache count as free space, since they give way."""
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
