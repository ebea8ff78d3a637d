"""Proves stored artifacts on this machine's device, and records the results."""

import tempfile
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from modelkiln.cases.model import CASES_FILE
from modelkiln.cases.reading import cases_for, read_stored
from modelkiln.common.devices import check_device, has_device
from modelkiln.common.local_paths import without_folders
from modelkiln.common.progress import SILENT, Progress
from modelkiln.flow.package import serving_files, sized_for, write_trial_configs
from modelkiln.gates.benchmarks import answered_benchmarks
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models, report_on
from modelkiln.gates.runner import (
    Verdict,
    case_results,
    refuse_unused_keys,
    reused_gates,
    run_gates,
)
from modelkiln.gates.subject import Subject
from modelkiln.gates.table import GATES, GateName
from modelkiln.reports.describe import describe, describe_placed
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln.source.reference import SCORES_FILE
from modelkiln.source.small_files import link
from modelkiln.stages.run import Run, start_run
from modelkiln_serve.common.errors import GateError, InputError, MachineError
from modelkiln_serve.model.layout import is_artifact, root_of, waiting_folder
from modelkiln_serve.model.manifest import GateResult, Manifest, read_manifest
from modelkiln_serve.model.settings import Serving
from modelkiln_serve.model.split import Split

_WITHOUT_SOURCE: list[GateName] = [name for name, gate in GATES.items() if gate.runs_on_foreign]


def smoke_path(
    path: Path, asked: CheckOptions, progress: Progress = SILENT, reuse: bool = False
) -> Report:
    """Runs the gates on every model at a path, and records the results in our own artifacts.

    With `reuse`, a gate's earlier pass on the same files, runtime and device is taken instead.
    """
    with start_run(progress) as run:
        found = [_version_to_prove(item, asked, run) for item in find_models(path, asked, run)]
        report = Report()
        models = [item for item in found if isinstance(item, GateContext)]
        absent = [s for s in models if not has_device(s.subject.format, s.subject.device)]
        with report.kept_on_failure():
            for item in found:
                if not isinstance(item, GateContext):
                    report.artifacts.append(item)
                elif item not in absent:
                    report.artifacts.append(_smoke_model(item, reuse))
            report.checked()
            for subject in (ctx.subject for ctx in absent):
                try:
                    check_device(subject.format, subject.device)
                except MachineError as error:
                    raise MachineError(f"cannot smoke {subject.path}: {error}") from error
        return report


def _version_to_prove(
    item: GateContext | ArtifactReport, asked: CheckOptions, run: Run
) -> GateContext | ArtifactReport:
    """Returns the unproven version that waits to replace an artifact, or else the artifact."""
    if isinstance(item, GateContext):
        folder = item.subject.artifact and item.subject.artifact.folder
    else:
        folder = item.path
    if folder and (root := root_of(folder := folder.resolve())):
        waiting = waiting_folder(root, folder.relative_to(root).as_posix())
        if is_artifact(waiting):
            return find_models(waiting, asked, run)[0]
    return item


def with_cases(ctx: GateContext) -> GateContext:
    """Adds the cases that the command names, or else those stored with the artifact.

    They are read before any gate runs, so that a bad file is an input error and not a failed gate.
    """
    stored = None
    if ctx.subject.artifact and (file := ctx.subject.artifact.folder / CASES_FILE).is_file():
        with suppress(GateError):  # The layout gate reports the file.
            stored = read_stored(file)
    if ctx.options.cases:
        task = ctx.subject.task or ctx.subject.served_spec().task
        given = cases_for(task, ctx.options.cases)
        given.source_answers = stored.source_answers if stored else {}
        return replace(ctx, cases=given)
    if not stored and (keys := set(GATES["cases"].limits).intersection(ctx.given_keys)):
        raise InputError(f"gates.{min(keys)} needs the cases too; add --set gates.cases=FILE")
    return replace(ctx, cases=stored)


def _smoke_model(ctx: GateContext, reuse: bool) -> ArtifactReport:
    """Runs the gates on one model. For an artifact of ours, it records their results too."""
    ctx, subject, given = with_cases(ctx), ctx.subject, ctx.given_keys
    if "seed" in given:
        raise InputError("gates.seed needs the source's answers; export again, or run eval --seed")
    if "benchmark_items" in given:
        raise InputError("gates.benchmark_items needs the source's answers; export again")
    if not (stored := subject.artifact):
        refuse_unused_keys(given, _WITHOUT_SOURCE, "needs an artifact that modelkiln exported")
        verdicts = run_gates(ctx, _WITHOUT_SOURCE)
        return report_on(subject, [v.result for v in verdicts]).with_cases(case_results(verdicts))
    if ctx.options.benchmarks:
        answered_benchmarks(ctx)  # A wrong name is no failed gate.
    if ctx.source and (scores := stored.folder / SCORES_FILE).is_file():
        ctx = replace(ctx, source=replace(ctx.source, scores=scores))
    names = [name for name in GATES if _can_run(name, ctx)]
    refuse_unused_keys(given, names, "has nothing of the source's to compare with; export again")
    artifact, verdicts, rewritten = stored, run_gates(ctx, ["layout"]), {}
    if verdicts[0].result.status != "failed":
        artifact = stored.updated(serving=_serving(subject, stored.manifest), device=subject.device)
        rewritten = serving_files(artifact.manifest)
        verdicts += _run_on_trial_copy(ctx, artifact, rewritten, names, reuse)
    elif stored.changes() and not stored.damage():
        # An edited config or licence says nothing against the model, so it stays in service.
        return report_on(subject, [verdicts[0].result])
    gates = {gate.gate: gate for gate in stored.manifest.gates}
    # A gate that was blocked has found nothing, so its earlier result stands.
    for result in (verdict.result for verdict in verdicts if not verdict.blocked):
        # A failure quotes logs, and its message is recorded in the manifest and the card.
        result.message = without_folders(result.message, ctx.run.folder, stored.folder)
        gates[result.gate] = _latest(gates.get(result.gate), result)
    smoked = artifact.updated(gates=list(gates.values()))
    report = _record(stored, smoked, rewritten).with_cases(case_results(verdicts))
    kept = None if report.verified else ctx.run.folder
    return report.model_copy(update={"reused": reused_gates(verdicts), "kept": kept})


def _can_run(name: GateName, ctx: GateContext) -> bool:
    """Tells whether `smoke` runs this gate after `layout`."""
    reference, is_due = ctx.reference, ctx.subject.has_yet_to_pass(name)
    held = {"behaviour": reference and reference.replies, "tasks": reference and reference.tasks}
    if name in held:
        return bool(held[name]) or is_due
    if GATES[name].needs_scores:
        return ctx.can_judge_quality or is_due
    return name not in ("source", "layout") and not GATES[name].export_only


def _latest(earlier: GateResult | None, result: GateResult) -> GateResult:
    """Picks the result to record. Skipping a gate keeps its pass, and warns of its failure."""
    if not earlier or result.status != "skipped" or earlier.status == "deferred":
        return result
    if earlier.status != "failed":
        return earlier
    warnings = [f"it failed when it last ran: {earlier.message}"]
    return result.model_copy(update={"warnings": warnings})


def _serving(subject: Subject, manifest: Manifest) -> Serving:
    """Returns the serving sizes: those that `fit` proved, or else new ones for this device."""
    proven = manifest.serving.model_dump(include={"context", "parallel", *Split._fields})
    options = subject.serve.with_defaults({} if subject.has_yet_to_pass("fit") else proven)
    sizes = sized_for(subject.format, subject.device, subject.path, options, manifest.context_limit)
    max_tokens = options.max_tokens or manifest.serving.max_tokens
    return manifest.serving.model_copy(update=sizes | {"max_tokens": max_tokens})


def _run_on_trial_copy(
    ctx: GateContext,
    artifact: Artifact,
    rewritten: dict[str, bytes],
    names: list[GateName],
    reuse: bool,
) -> list[Verdict]:
    """Runs the gates on links to the files under new configs, so nothing stored changes yet."""
    with tempfile.TemporaryDirectory(dir=ctx.run.folder) as temporary:
        root, device = Path(temporary), artifact.manifest.device
        trial = Artifact(root / artifact.manifest.location, artifact.manifest)
        for file in artifact.manifest.files:
            if file.path not in rewritten:
                link(artifact.folder / file.path, trial.folder / file.path)
        for name, content in rewritten.items():
            (trial.folder / name).write_bytes(content)
        write_trial_configs(root, trial)
        moved = Subject.of_artifact(trial, device, ctx.subject.serve, root, on_trial=True)
        return run_gates(replace(ctx, subject=moved), names, reuse=reuse)


def _record(stored: Artifact, smoked: Artifact, rewritten: dict[str, bytes]) -> ArtifactReport:
    """Seals the artifact with its new results, and promotes a waiting version once proven."""
    repository = Repository.holding(stored)
    # The source's scores are deleted once they have served, since they may hold the user's text.
    passed = any(g.gate == "quality" and g.status == "passed" for g in smoked.manifest.gates)
    is_spent = smoked.manifest.verified and (passed or stored.recipe.own_text)
    spent = dict.fromkeys([SCORES_FILE] if is_spent else [])
    if smoked.manifest.verified and not stored.recipe.gates.get("record_cases"):
        spent[CASES_FILE] = None
    with repository.locked() if repository else nullcontext():
        if read_manifest(stored.folder).to_bytes() != stored.manifest.to_bytes():
            raise GateError(f"{stored.folder} changed while it was smoked; run `smoke` again")
        sealed = seal(smoked, {**rewritten, **spent}, repository)
        report = describe(sealed)
        if repository and report.waiting and report.verified:
            return describe_placed(
                repository.promote(replace(sealed, folder=sealed.folder.resolve()))
            )
        return report
