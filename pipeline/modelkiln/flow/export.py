"""The flow: recipe, plan, fetch, convert, quantize, package, gates, repository, publish."""

import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

from modelkiln.common.devices import check_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.sending import check_destination, publish_artifacts
from modelkiln.destinations.signing import Signer
from modelkiln.flow.build import Built, build_target
from modelkiln.flow.package import draft_manifest, package, write_trial_configs
from modelkiln.flow.plan import Plan, artifact_stub, planned
from modelkiln.flow.resources import shortages
from modelkiln.gates.context import GateContext
from modelkiln.gates.runner import DEVICE_GATES, GATES, run_gates
from modelkiln.recipe.model import Recipe, Target
from modelkiln.reports.describe import describe
from modelkiln.reports.report import ArtifactReport, Report, combined
from modelkiln.repository.admission import admit
from modelkiln.repository.artifact import Artifact, describe_files
from modelkiln.repository.store import Repository
from modelkiln.source.reference import SCORES_FILE, Reference
from modelkiln.source.stages import compute_reference, compute_source_outputs, fetch_source
from modelkiln.source.weight_files import SourceError
from modelkiln.stages.cache.pruning import trimmed_afterwards
from modelkiln.stages.run import Run, start_run
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.common.errors import InputError, KilnError, MachineError


@dataclass(frozen=True)
class ExportOptions:
    """What one command asks of all its recipes."""

    out: Path
    defer_smoke: bool = False
    reuse: bool = True
    plain_http: bool = False
    signer: Signer | None = None
    progress: Progress = SILENT
    claimed: set[str] = field(default_factory=set)
    """The artifacts of its earlier recipes."""


def export_recipe(recipe: Recipe, export: ExportOptions) -> Report:
    report = Report()
    errors: list[KilnError] = []
    _check_machine(recipe, export.defer_smoke)
    with (
        trimmed_afterwards(),
        start_run(export.progress, export.reuse) as run,
        report.kept_on_failure(),
        planned(recipe, run) as plan,
    ):
        check_destinations(recipe, plan, export)
        if lacking := shortages(plan, export.out, deferred=export.defer_smoke):
            raise MachineError("\n".join(lacking))
        plan = replace(plan, info=fetch_source(plan.source, run))
        for target in plan.targets:
            try:
                report.artifacts.append(_export_target(plan, target, run, export))
            except SourceError:
                raise
            except KilnError as error:
                errors.append(error)
                report.artifacts.append(artifact_stub(plan.name, target, error=str(error)))
        sign_and_publish(recipe, report, errors, export)
    return report


def _build(plan: Plan, target: Target, run: Run) -> tuple[Reference, Path | None, Built]:
    # A broken source must not wait for minutes of calibration to end.
    at_once = plan.overlaps_stages and target.effort == "fast"
    # Threads that share a core spend their time waiting for one another.
    threads = max(1, usable_cores() // 2) if at_once else None
    source, info, gates = plan.source, plan.info, target.gates

    def score() -> Path | None:
        if "quality" in gates.skip:
            return None
        return compute_source_outputs(source, info, gates.text, run, threads=threads)

    def score_and_build() -> tuple[Path | None, Built]:
        return run.run_in_parallel(score, lambda: build_target(plan, target, run), at_once)

    reference, made = run.run_in_parallel(
        lambda: compute_reference(source, info, run, threads), score_and_build, at_once
    )
    return reference, *made


def _export_target(plan: Plan, target: Target, run: Run, export: ExportOptions) -> ArtifactReport:
    manifest, repository = draft_manifest(plan, target), Repository(export.out)
    run.progress.note(f"Exporting {manifest.served_name}")
    reference, scores, built = _build(plan, target, run)
    manifest.entrypoint = built.record.entrypoint
    manifest.tools |= built.record.tools
    with repository.staging() as root:
        artifact = Artifact(root / manifest.name / manifest.variant, manifest)
        digests = built.copy_to(artifact.folder)
        package(artifact, plan, target, reference)
        if export.defer_smoke and scores:
            shutil.copyfile(scores, artifact.folder / SCORES_FILE)
        manifest.files = describe_files(artifact.folder, digests)
        write_trial_configs(root, artifact)
        ctx = GateContext(
            run=run,
            format=target.format,
            path=artifact.model_path,
            device=target.device,
            options=target.gates,
            serve=target.serve,
            artifact=artifact,
            sealed=False,
            root=root,
            reference=reference,
            scores=scores,
            source_notices=plan.source.notices,
            build_notices=built.record.notices,
            reused=built.reused,
            overlap=plan.overlaps_stages,
        )
        manifest.gates = run_gates(ctx, GATES, DEVICE_GATES if export.defer_smoke else ())
        if any(gate.status == "failed" for gate in manifest.gates):
            return artifact_stub(plan.name, target, gates=manifest.gates, kept=run.folder)
        reused = sorted(built.reused)
        return describe(admit(artifact, repository)).model_copy(update={"reused": reused})


def _check_machine(recipe: Recipe, defer_smoke: bool) -> None:
    for target in recipe.targets:
        check_device(target.format, "CPU")
        try:
            check_device(target.format, "CPU" if defer_smoke else target.device)
        except MachineError as error:
            remedy = "to convert here and prove it on another machine, add --defer-smoke"
            raise MachineError(f"{error}; {remedy}") from error


def check_destinations(recipe: Recipe, plan: Plan, export: ExportOptions) -> None:
    """Raises if the repository or a destination would refuse the artifacts."""
    if export.out.is_file():
        raise InputError(f"--out {export.out.absolute()} is a file, not a folder")
    drafts = [draft_manifest(plan, target) for target in plan.targets]
    for draft in drafts:
        if draft.served_name.lower() in export.claimed:
            raise InputError(
                f"an earlier recipe also makes {draft.served_name}; set `name` or `variant`"
            )
        Repository(export.out).check_name_is_free(draft)
    export.claimed.update(draft.served_name.lower() for draft in drafts)
    for destination in [] if export.defer_smoke else recipe.publish:
        check_destination(destination, plain_http=export.plain_http, manifests=drafts)


def sign_and_publish(
    recipe: Recipe, report: Report, errors: list[KilnError], export: ExportOptions
) -> None:
    """Raises unless every target came through; then signs and publishes them."""
    if failures := errors + report.gate_failures():
        raise report.failed_with(combined(failures))
    if export.defer_smoke:
        if recipe.publish:
            export.progress.note("Not published: run `modelkiln smoke`, then `modelkiln publish`")
        return
    artifacts = [Artifact.open(made.path) for made in report.artifacts if made.path]
    if export.signer:
        for artifact in artifacts:
            export.signer.sign(artifact.folder)
    for place in recipe.publish:
        syncs = publish_artifacts(
            artifacts, place, plain_http=export.plain_http, progress=export.progress
        )
        for made, sync in zip(report.artifacts, syncs, strict=True):
            made.published.append(sync.address)
