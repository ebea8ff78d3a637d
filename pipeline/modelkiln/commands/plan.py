"""`plan` says what an export would need."""

from collections.abc import Sequence
from os import fspath
from pathlib import Path

from modelkiln.commands import Settings, StrPath
from modelkiln.common.devices import has_device
from modelkiln.common.disks import free_bytes
from modelkiln.common.progress import SILENT, Progress, duration
from modelkiln.flow.method import CLOSE_KL
from modelkiln.flow.plan import Plan
from modelkiln.flow.planning import planned
from modelkiln.flow.resources import check_resources
from modelkiln.formats import BACKENDS
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.recipe.model import Target
from modelkiln.reports.report import ArtifactReport, Report, rows_of
from modelkiln.repository.artifact import readable
from modelkiln.repository.variants import Variant, largest_first
from modelkiln.stages.run import Run, compute_choice, start_run
from modelkiln_serve.common.sizes import format_size
from modelkiln_serve.model.layout import is_artifact


def plan(
    source: StrPath,
    *,
    format: str | None = None,
    quant: str | Sequence[str] | None = None,
    device: str | None = None,
    effort: str | None = None,
    name: str | None = None,
    out: StrPath = "models",
    settings: Settings = None,
    compute: str = "auto",
    progress: Progress = SILENT,
) -> Report:
    """Reports what `export` would need, in each artifact's `plan`. Downloads no weights."""
    overrides = Overrides(format, quant, device, effort, name, settings or {})
    recipe = load_recipe(fspath(source), overrides)
    with start_run(progress, compute=compute_choice(compute)) as run, planned(recipe, run) as plan:
        free = free_bytes(Path(out))
        report = Report(artifacts=[_describe(plan, target, free, run) for target in plan.targets])
        if len(plan.targets) > 1:
            report.lines += _take_common_lines(report.artifacts)
        report.lines += plan.notes
        stored = _stored_variants(Path(out) / plan.name)
        report.variants = largest_first([*rows_of(report.artifacts), *stored])
        with report.kept_on_failure():
            fitting, unfit = check_resources(plan, Path(out), deferred=False)
        if len(plan.targets) > 1:
            whole = duration(sum(map(fitting.seconds, fitting.targets)))
            report.lines.append(f"Time: about {whole} in all. Shared work counts for the first.")
        reasons = {rung.variant: rung.gates[0].message for rung in unfit}
        for row in (row for row in report.variants if row.label in reasons):
            row.result, row.fault = "left out: will not fit", reasons[row.label]
        return report


def _take_common_lines(artifacts: list[ArtifactReport]) -> list[str]:
    """Takes the lines that they all have out of each, and returns those."""
    common = [line for line in artifacts[0].lines if all(line in each.lines for each in artifacts)]
    for each in artifacts:
        each.lines = [line for line in each.lines if line not in common]
    return common


def _stored_variants(folder: Path) -> list[Variant]:
    """Gives the rows of the model's variants that the repository holds already.

    They stand beside the estimates, since they may come from another source or effort.
    """
    stored = readable(filter(is_artifact, sorted(folder.glob("*"))))
    reports = (ArtifactReport.of(artifact.manifest, artifact.folder) for artifact in stored)
    return [report.row(f"{report.variant} (stored)") for report in reports]


def _describe(plan: Plan, target: Target, free: int, run: Run) -> ArtifactReport:
    fit, info = plan.fit(target), plan.info
    transformers = BACKENDS[target.format].transformers_version(plan.source, info, run)
    figures, present = fit.figures(), has_device(target.format, target.device)
    # If `parallel` is unset, give the largest context that fits with one request at a time.
    figures["largest_context"] = largest = fit.estimate.largest_context(target.serve.parallel or 1)
    beside = target.serve.parallel or fit.estimate.largest_parallel(largest)
    cached = plan.cache_bytes(plan.targets)
    memory, least = plan.export_memory(target), plan.least_memory(target)
    basis = "headers" if plan.source.tensors else "config"
    settings = target.model_dump(mode="json", exclude_none=True, exclude={"serve", "gates"})
    lines = [
        f"{info.architecture} for {info.task}, "
        f"{plan.info.parameters / 1e6:,.1f}M parameters (from its {basis})",
        f"Disk: {format_size(plan.download_bytes)} to download, {format_size(plan.output_bytes)} "
        f"to write, {format_size(cached)} in the cache, "
        f"{format_size(plan.peak_disk_bytes)} of those two at once, {format_size(free)} free",
        f"Toolchain: transformers {transformers}",
        *(f"Normalised: {change}" for change in plan.source.normalised.changes),
        f"Memory to export: {format_size(memory)}, and at least {format_size(least)}",
        f"Memory to serve: {fit.describe()}",
        f"KV cache: {format_size(fit.estimate.kv_bytes_per_token)} a token; the largest context "
        f"that fits is {largest} ({beside} parallel), and {figures['largest_parallel']} parallel "
        f"fit at {fit.context}",
    ]
    if target.max_size:
        lines.append(f"Budget: at most {format_size(target.max_size)} of weights")
    method, cost = plan.method(target), plan.calibration_cost(target)
    if method.tokens:
        needed = f", if the stock file's KL is over {CLOSE_KL}" * (method.solver == "if_far")
        lines.append(
            f"Calibration: {method.name} on {method.tokens} tokens{needed}; about "
            f"{duration(cost.seconds)}, and {format_size(cost.disk_bytes)} of disk while it runs"
        )
    else:
        lines.append(f"Calibration: none added, since {method.reason}")
    lines.append(
        f"Time: about {duration(plan.seconds(target))}, with torch on {plan.compute.device}"
    )
    if not present:
        lines.append(f"{target.device} is absent here: export with --defer-smoke")
    return plan.stub(
        target,
        bytes=fit.estimate.weights,
        tensors=len(info.untied(info.saved_tensors)),
        lines=lines,
        plan=figures
        | {
            "parameters": plan.info.parameters,
            "basis": basis,
            "task": info.task,
            "target": settings,
            "fits": fit.fits,
        }
        | {"download_bytes": plan.download_bytes, "disk_bytes": plan.output_bytes}
        | {"cache_bytes": cached, "export_memory_bytes": memory, "least_memory_bytes": least}
        | {"calibration": method.name, "calibration_seconds": round(cost.seconds)}
        | {"seconds": round(plan.seconds(target)), "compute": plan.compute.device}
        | {"calibration_bytes": cost.disk_bytes, "transformers": transformers}
        | {"changes": plan.source.normalised.changes}
        | {
            "peak_disk_bytes": plan.peak_disk_bytes,
            "free_disk_bytes": free,
            "device_present": present,
        },
    )
