"""Whether this machine has the disk and memory for a plan, and the `plan` command that shows it."""

from collections import Counter
from pathlib import Path

from pipeline.cache import cache_dir, pruning
from pipeline.disks import disk_of, free_bytes
from pipeline.plan import Plan, artifact_stub, planned
from pipeline.progress import SILENT, Progress
from pipeline.recipe.model import Recipe, Target
from pipeline.report import ArtifactReport, Report
from pipeline.runs import start_run
from pipeline.sizing import has_device
from serve.errors import MachineError
from serve.host_memory import host_memory
from serve.sizes import format_size


def shortages(plan: Plan, out: Path, *, deferred: bool) -> list[str]:
    """What the disks, the memory and the devices lack for this plan."""
    from huggingface_hub.constants import HF_HUB_CACHE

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
    return found + disk_shortages(
        (Path(HF_HUB_CACHE), plan.download_bytes),
        (cache_dir(), plan.cache_bytes(plan.targets)),
        (out, plan.output_bytes),
    )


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


def plan_recipe(recipe: Recipe, out: Path, progress: Progress = SILENT) -> Report:
    with start_run(progress) as run, planned(recipe, run) as plan:
        report = Report(artifacts=[_describe(plan, target, out) for target in plan.targets])
        if lacking := shortages(plan, out, deferred=False):
            raise report.failed_with(MachineError("\n".join(lacking)))
        return report


def _describe(plan: Plan, target: Target, out: Path) -> ArtifactReport:
    fit, blueprint = plan.fit(target), plan.blueprint
    figures, present = fit.figures(), has_device(target.format, target.device)
    free, cached = free_bytes(out), plan.cache_bytes(plan.targets)
    memory, least = plan.export_memory(target), plan.least_memory(target)
    basis = "headers" if plan.source.tensors else "config"
    settings = target.model_dump(mode="json", exclude_none=True, exclude={"serve", "gates"})
    lines = [
        f"{blueprint.architecture} for {blueprint.task}, "
        f"{plan.parameters / 1e6:,.1f}M parameters (from its {basis})",
        f"Disk: {format_size(plan.download_bytes)} to download, {format_size(plan.output_bytes)} "
        f"to write, {format_size(cached)} in the cache, {format_size(free)} free",
        f"Memory to export: {format_size(memory)}, and at least {format_size(least)}",
        f"Memory to serve: {fit.describe()}",
        f"KV cache: {format_size(fit.load.kv_bytes_per_token)} a token; the largest context that "
        f"fits is {figures['largest_context']}, or {figures['largest_parallel']} parallel at "
        f"{fit.context}",
    ]
    if not present:
        lines.append(f"{target.device} is absent here: export with --defer-smoke")
    return artifact_stub(
        plan.name,
        target,
        bytes=fit.load.weights,
        tensors=len(blueprint.untied(blueprint.saved_tensors)),
        lines=lines,
        plan=figures
        | {
            "parameters": plan.parameters,
            "basis": basis,
            "task": blueprint.task,
            "target": settings,
            "fits": fit.fits,
        }
        | {"download_bytes": plan.download_bytes, "disk_bytes": plan.output_bytes}
        | {"cache_bytes": cached, "export_memory_bytes": memory, "least_memory_bytes": least}
        | {"free_disk_bytes": free, "device_present": present},
    )
