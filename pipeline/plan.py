"""Everything that can be known, and refused, before a weight is downloaded."""

import math
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.formats import FORMATS, get_format
from pipeline.progress import SILENT, Progress
from pipeline.quantize.overlap import check_calibration_text
from pipeline.recipe.model import Recipe, Target
from pipeline.report import ArtifactReport, Report
from pipeline.runs import Run, start_run
from pipeline.sizing import fit_here, has_device
from pipeline.source.checkout import Source, open_source
from pipeline.source.checkpoint import SourceError
from pipeline.source.headers import check_headers
from pipeline.source.learning import learn_blueprint, quality_texts
from pipeline.source.reference import Blueprint
from serve.engines import require_library
from serve.errors import InputError, MachineError
from serve.manifest import GateResult
from serve.memory import Fit
from serve.names import name_from
from serve.sizes import format_size

# Tokenizer files, the graph's XML and the reference results.
_SMALL_FILES_BYTES = 20 * 10**6


@dataclass(frozen=True)
class Plan:
    name: str
    source: Source
    blueprint: Blueprint
    targets: list[Target]
    """With every unset key chosen."""

    def fit(self, target: Target) -> Fit:
        weights = get_format(target.format).estimate_bytes(target, self.blueprint)
        return fit_here(target.format, target.device, self.blueprint.shape, weights, target.serve)

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.blueprint.untied(self.blueprint.loaded_tensors).values()))

    @property
    def checkpoint_bytes(self) -> int:
        """From the headers; without them, from the config."""
        if self.source.tensors:
            return sum(tensor.size for tensor in self.source.tensors)
        stated = self.source.config.get("dtype") or self.source.config.get("torch_dtype")
        return self.parameters * (2 if "16" in str(stated) else 4)

    @property
    def download_bytes(self) -> int:
        files = self.source.weight_files
        absent = sum(not self.source.origin.is_local(name) for name in files)
        return self.checkpoint_bytes * absent // len(files)

    @property
    def output_bytes(self) -> int:
        """At the peak: all the artifacts, and one intermediate file of floats."""
        artifacts = sum(self.fit(t).load.weights + _SMALL_FILES_BYTES for t in self.targets)
        return artifacts + self.checkpoint_bytes


def artifact_stub(name: str, target: Target, **known: object) -> ArtifactReport:
    return ArtifactReport.model_validate(
        {"name": name, "variant": target.variant_name, "path": None}
        | {"served_name": f"{name}:{target.variant_name}"}
        | target.model_dump(include={"format", "quant", "device"})
        | known
    )


@contextmanager
def planned(recipe: Recipe, run: Run) -> Iterator[Plan]:
    """Opens the source for the block. A `SourceError` in it becomes a failed `source` gate."""
    targets, options = recipe.merged_targets(), recipe.source
    name = recipe.name or name_from(Path(options.model).name)
    for target in targets:
        quality_texts(target.gates.text)
        check_calibration_text(target)
    try:
        with open_source(recipe, run) as source:
            name = recipe.name or (source.adapter or source).origin.default_name
            blueprint = learn_blueprint(source, run)
            check_headers(source.tensors, blueprint)
            _refuse_unsupported(targets, source, blueprint, run)
            fitted = [_fitted(target, blueprint) for target in targets]
            yield Plan(name, source, blueprint, fitted)
    except SourceError as error:
        gates = [GateResult(gate="source", status="failed", message=str(error))]
        stubs = [artifact_stub(name, target, gates=gates, kept=run.folder) for target in targets]
        failure = SourceError(f"{options.model} failed the source gate: {error}")
        raise Report(artifacts=stubs).failed_with(failure) from error


def _fitted(target: Target, blueprint: Blueprint) -> Target:
    if (tuned_for := blueprint.purpose.max_input) and not target.serve.context:
        context = min(tuned_for, blueprint.shape.max_context)
        target = target.model_copy(
            update={"serve": target.serve.model_copy(update={"context": context})}
        )
    return get_format(target.format).fit_to_model(target, blueprint)


def _refuse_unsupported(
    targets: list[Target], source: Source, blueprint: Blueprint, run: Run
) -> None:
    for format in dict.fromkeys(target.format for target in targets):
        require_library(format)
        if not (reason := get_format(format).refusal(source, blueprint, run)):
            continue
        for other in (name for name in FORMATS if name != format):
            try:
                require_library(other)
                refused = get_format(other).refusal(source, blueprint, run)
            except MachineError:
                reason += f"; whether --format {other} can take it could not be checked here"
            else:
                reason += (
                    f"; --format {other} {'cannot take it either' if refused else 'can take it'}"
                )
        raise InputError(reason)


def _existing(path: Path) -> Path:
    return next(place for place in (path, *path.absolute().parents) if place.exists())


def shortages(plan: Plan, out: Path, *, deferred: bool) -> list[str]:
    """What the disks and the devices lack for this plan."""
    from huggingface_hub.constants import HF_HUB_CACHE

    found = [
        f"{plan.name}:{target.variant_name} will not fit: {fit.describe()}"
        for target in plan.targets
        # A deferred target runs on another machine, whose memory only the recipe can tell.
        if not (fit := plan.fit(target)).fits and (target.serve.memory or not deferred)
        if "fit" not in target.gates.skip
    ]
    needs: Counter[int] = Counter()
    for path, size in ((Path(HF_HUB_CACHE), plan.download_bytes), (out, plan.output_bytes)):
        disk = _existing(path).stat().st_dev
        needs[disk] += size
        if size and needs[disk] > (free := shutil.disk_usage(_existing(path)).free):
            found.append(
                f"the disk of {path} has {format_size(free)} free, and the export needs "
                f"{format_size(needs[disk])}; free some space, or move --out or HF_HOME"
            )
    return found


def plan_recipe(recipe: Recipe, out: Path, progress: Progress = SILENT) -> Report:
    with start_run(progress) as run, planned(recipe, run) as plan:
        report = Report(artifacts=[_describe(plan, target, out) for target in plan.targets])
        if lacking := shortages(plan, out, deferred=False):
            raise report.failed_with(MachineError("\n".join(lacking)))
        return report


def _describe(plan: Plan, target: Target, out: Path) -> ArtifactReport:
    fit, blueprint = plan.fit(target), plan.blueprint
    figures, present = fit.figures(), has_device(target.format, target.device)
    free = shutil.disk_usage(_existing(out)).free
    basis = "headers" if plan.source.tensors else "config"
    settings = target.model_dump(mode="json", exclude_none=True, exclude={"serve", "gates"})
    lines = [
        f"{blueprint.architecture} for {blueprint.task}, "
        f"{plan.parameters / 1e6:,.1f}M parameters (from its {basis})",
        f"Disk: {format_size(plan.download_bytes)} to download, {format_size(plan.output_bytes)} "
        f"to write, {format_size(free)} free",
        f"Memory: {fit.describe()}",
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
        | {"free_disk_bytes": free, "device_present": present},
    )
