"""`smoke`: proves an artifact on this machine's device and records it, or probes a live server."""

import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from modelkiln.common.devices import check_device, has_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.flow.package import size_serving, write_trial_configs
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models, report_on
from modelkiln.gates.runner import GATES, NOT_RUN, run_gates
from modelkiln.reports.describe import describe
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln.source.reference import SCORES_FILE
from modelkiln.source.small_files import link
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import GateError, MachineError
from modelkiln_serve.model.manifest import GateResult, read_manifest
from modelkiln_serve.model.settings import ServeOptions


def smoke_path(
    path: Path, asked: CheckOptions, progress: Progress = SILENT, reuse: bool = False
) -> Report:
    """With `reuse`, a gate's earlier pass on the same bytes, runtime and device stands."""
    with start_run(progress) as run:
        found, report = find_models(path, asked, run), Report()
        models = [item for item in found if isinstance(item, GateContext)]
        absent = [s for s in models if not has_device(s.format, s.device)]
        with report.kept_on_failure():
            for item in found:
                if not isinstance(item, GateContext):
                    report.artifacts.append(item)
                elif item not in absent:
                    item.reused = [] if reuse else None
                    report.artifacts.append(_smoke_model(item))
            report.checked()
            for ctx in absent:
                try:
                    check_device(ctx.format, ctx.device)
                except MachineError as error:
                    raise MachineError(f"cannot smoke {ctx.path}: {error}") from error
        return report


def _smoke_model(ctx: GateContext) -> ArtifactReport:
    if not ctx.artifact:
        return report_on(ctx, run_gates(ctx, ("layout", "tensors", "fit", "smoke")))
    artifact = ctx.artifact
    before = artifact.manifest.to_bytes()
    results, rewritten = run_gates(ctx, ["layout"]), {}
    if results[0].status != "failed":
        rewritten = size_serving(artifact, _sizes(ctx, artifact))
        results += _run_on_trial_copy(ctx, artifact, rewritten)
    _record(artifact, results, rewritten, before)
    report = describe(artifact)
    report.reused = ctx.reused or []
    report.kept = None if artifact.manifest.verified else ctx.run.folder
    return report


def _sizes(ctx: GateContext, artifact: Artifact) -> ServeOptions:
    """What was proven stays; what was deferred is sized now, for the real device."""
    fit = artifact.manifest.gate("fit")
    if fit and fit.status in ("deferred", "failed"):
        return ctx.serve
    proven = artifact.manifest.serving.model_dump(include={"context", "parallel"})
    return ctx.serve.model_copy(update=proven | ctx.serve.model_dump(exclude_none=True))


def _run_on_trial_copy(
    ctx: GateContext, artifact: Artifact, rewritten: dict[str, bytes]
) -> list[GateResult]:
    """Links the files under new configs, so that nothing real changes before the verdict."""
    settled = {g.gate for g in artifact.manifest.gates if g.status in ("passed", "skipped")}
    names = [name for name in GATES if name not in ("source", "layout", *settled & {"quality"})]
    with tempfile.TemporaryDirectory(dir=ctx.run.folder) as temporary:
        root = Path(temporary)
        trial = Artifact(root / artifact.location, artifact.manifest)
        for file in artifact.manifest.files:
            if file.path not in rewritten:
                link(artifact.folder / file.path, trial.folder / file.path)
        for name, content in rewritten.items():
            (trial.folder / name).write_bytes(content)
        write_trial_configs(root, trial)
        moved = replace(ctx, artifact=trial, path=trial.model_path, root=root, sealed=False)
        moved.scores = artifact.folder / SCORES_FILE
        results = run_gates(moved, names)
    if artifact.manifest.recipe.get("own_server") and not ctx.options.server_command:
        results[-1].warnings.append(
            "the recipe's own server was not tried; give it with --set gates.server_command=..."
        )
    return results


def _record(
    artifact: Artifact, results: list[GateResult], rewritten: dict[str, bytes], before: bytes
) -> None:
    manifest, repository = artifact.manifest, Repository.holding(artifact)
    # A gate that could not run has learned nothing, so its earlier result stands.
    ran = {result.gate: result for result in results if not result.message.startswith(NOT_RUN)}
    manifest.gates = list(({gate.gate: gate for gate in manifest.gates} | ran).values())
    changes: dict[str, bytes | None] = dict(rewritten)
    if manifest.verified:
        # The scores may quote the user's own text, and are of no use once they have passed.
        changes[SCORES_FILE] = None
    with repository.locked() if repository else nullcontext():
        if read_manifest(artifact.folder).to_bytes() != before:
            raise GateError(f"{artifact.folder} changed while it was smoked; run `smoke` again")
        seal(artifact, changes, repository)
