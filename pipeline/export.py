"""The flow: recipe, plan, fetch, convert, quantize, package, gates, repository, publish."""

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pipeline.formats import get_format
from pipeline.formats.base import Build
from pipeline.gates.running import DEVICE_GATES, GATES, run_gates
from pipeline.gates.subject import Subject
from pipeline.listing import describe
from pipeline.packaging import draft_manifest, package, write_trial_configs
from pipeline.plan import Plan, artifact_stub, planned, shortages
from pipeline.progress import SILENT, Progress
from pipeline.publish import Signer, check_destination, publish_artifacts
from pipeline.recipe.model import Recipe, Target
from pipeline.report import ArtifactReport, Report
from pipeline.repository.artifact import Artifact, describe_files
from pipeline.repository.sealing import seal
from pipeline.repository.store import Repository
from pipeline.runs import Run, start_run
from pipeline.sizing import check_device
from pipeline.source.learning import learn_reference, learn_scores
from pipeline.source.reference import SCORES_FILE, Reference
from pipeline.workers import JobError
from serve.errors import InputError, KilnError, MachineError
from serve.manifest import MANIFEST_FILE, read_manifest


def export_recipe(
    recipe: Recipe,
    out: Path,
    *,
    defer_smoke: bool = False,
    plain_http: bool = False,
    signer: Signer | None = None,
    progress: Progress = SILENT,
) -> Report:
    repository, report = Repository(out), Report()
    destinations = [] if defer_smoke else recipe.publish
    _check_machine(recipe, defer_smoke)
    with start_run(progress) as run, report.kept_on_failure(), planned(recipe, run) as plan:
        _check_room(plan, repository, defer_smoke)
        drafts = [draft_manifest(plan, target) for target in plan.targets]
        for destination in destinations:
            check_destination(destination, plain_http=plain_http, manifests=drafts)
        reference = learn_reference(plan.source, run)
        # Merging an adapter can change what the config implies.
        plan = replace(plan, blueprint=reference.blueprint)
        for target in plan.targets:
            made = _export_target(plan, target, reference, repository, run, defer_smoke)
            report.artifacts.append(made)
        report.checked()
        _publish(report, destinations, plain_http, signer, progress)
    if defer_smoke and recipe.publish:
        progress.note("Not published: run `modelkiln smoke`, then `modelkiln publish`")
    return report


def _export_target(
    plan: Plan, target: Target, reference: Reference, repository: Repository, run: Run, defer: bool
) -> ArtifactReport:
    manifest = draft_manifest(plan, target)
    run.progress.note(f"Exporting {manifest.served_name}")
    scores = None
    if "quality" not in target.gates.skip:
        scores = learn_scores(plan.source, target.gates.text, run)
    with repository.staging() as stage:
        root = stage / "repository"
        artifact = Artifact(root / manifest.name / manifest.variant, manifest)
        notices = _convert(plan, target, artifact, stage / "scratch", run)
        package(artifact, plan, target, reference)
        if defer and scores:
            shutil.copyfile(scores, artifact.folder / SCORES_FILE)
        manifest.files = describe_files(artifact.folder)
        write_trial_configs(root, artifact)
        subject = Subject(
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
            build_notices=notices,
        )
        manifest.gates = run_gates(subject, GATES, DEVICE_GATES if defer else ())
        if any(gate.status == "failed" for gate in manifest.gates):
            return artifact_stub(plan.name, target, gates=manifest.gates, kept=run.folder)
        return describe(_commit(artifact, repository))


def _convert(plan: Plan, target: Target, artifact: Artifact, scratch: Path, run: Run) -> list[str]:
    scratch.mkdir()
    artifact.folder.mkdir(parents=True)
    build = Build(plan.source, plan.blueprint, target, plan.name, artifact.folder, scratch, run)
    try:
        artifact.manifest.entrypoint = get_format(target.format).build(build)
    except JobError as error:
        raise InputError(f"cannot convert {plan.source.origin.label}: {error}") from error
    artifact.manifest.tools |= get_format(target.format).tools(build)
    shutil.rmtree(scratch)
    return build.notices


def _commit(artifact: Artifact, repository: Repository) -> Artifact:
    with repository.locked():
        earlier = repository.root / artifact.location
        if (earlier / MANIFEST_FILE).is_file():
            with suppress(KilnError):  # Exporting again is the remedy for a damaged manifest.
                artifact.manifest.first_created = read_manifest(earlier).first_created
        seal(artifact)
        return repository.add(artifact)


def _check_machine(recipe: Recipe, defer_smoke: bool) -> None:
    for target in recipe.targets:
        check_device(target.format, "CPU")
        try:
            check_device(target.format, "CPU" if defer_smoke else target.device)
        except MachineError as error:
            remedy = "to convert here and prove it on another machine, add --defer-smoke"
            raise MachineError(f"{error}; {remedy}") from error


def _check_room(plan: Plan, repository: Repository, defer_smoke: bool) -> None:
    if repository.root.is_file():
        raise InputError(f"--out {repository.root} is a file, not a folder")
    for target in plan.targets:
        repository.check_room_for(draft_manifest(plan, target))
    if lacking := shortages(plan, repository.root, deferred=defer_smoke):
        raise MachineError("\n".join(lacking))


def _publish(
    report: Report, places: list[str], plain_http: bool, signer: Signer | None, progress: Progress
) -> None:
    artifacts = [Artifact.open(made.path) for made in report.artifacts if made.path]
    if signer:
        for artifact in artifacts:
            signer.sign(artifact.folder)
    for place in places:
        deliveries = publish_artifacts(artifacts, place, plain_http=plain_http, progress=progress)
        for made, delivery in zip(report.artifacts, deliveries, strict=True):
            made.published.append(delivery.address)
