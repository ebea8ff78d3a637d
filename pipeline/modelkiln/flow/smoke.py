"""Proves stored artifacts on this machine's device, and records the results."""

import tempfile
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from modelkiln.common.devices import check_device, has_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.flow.package import serving_files, sized_for, write_trial_configs
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models, report_on
from modelkiln.gates.runner import Verdict, reused_gates, run_gates
from modelkiln.gates.table import GATES
from modelkiln.reports.describe import describe
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.repository.artifact import Artifact
from modelkiln.repository.sealing import seal
from modelkiln.repository.store import Repository
from modelkiln.source.reference import SCORES_FILE
from modelkiln.source.small_files import link
from modelkiln.stages.run import start_run
from modelkiln_serve.common.errors import GateError, MachineError
from modelkiln_serve.model.manifest import read_manifest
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
                    report.artifacts.append(_smoke_model(item, reuse))
            report.checked()
            for ctx in absent:
                try:
                    check_device(ctx.format, ctx.device)
                except MachineError as error:
                    raise MachineError(f"cannot smoke {ctx.path}: {error}") from error
        return report


def _smoke_model(ctx: GateContext, reuse: bool) -> ArtifactReport:
    if not (stored := ctx.artifact):
        verdicts = run_gates(ctx, ("layout", "tensors", "fit", "smoke"))
        return report_on(ctx, [verdict.result for verdict in verdicts])
    artifact, verdicts, rewritten = stored, run_gates(ctx, ["layout"]), {}
    if verdicts[0].result.status != "failed":
        sizes = sized_for(ctx.format, ctx.device, ctx.path, _sizes(ctx, stored))
        artifact = stored.updated(serving=stored.manifest.serving.model_copy(update=sizes))
        rewritten = serving_files(artifact.manifest)
        verdicts += _run_on_trial_copy(ctx, artifact, rewritten, reuse)
    # A gate that was blocked has found nothing, so its earlier result stands.
    ran = {verdict.result.gate: verdict.result for verdict in verdicts if not verdict.blocked}
    gates = list(({gate.gate: gate for gate in stored.manifest.gates} | ran).values())
    report = describe(_record(stored, artifact.updated(gates=gates), rewritten))
    kept = None if report.verified else ctx.run.folder
    return report.model_copy(update={"reused": reused_gates(verdicts), "kept": kept})


def _sizes(ctx: GateContext, artifact: Artifact) -> ServeOptions:
    """What was proven stays; what was deferred is sized now, for the real device."""
    fit = artifact.manifest.gate("fit")
    if fit and fit.status in ("deferred", "failed"):
        return ctx.serve
    proven = artifact.manifest.serving.model_dump(include={"context", "parallel"})
    return ctx.serve.model_copy(update=proven | ctx.serve.model_dump(exclude_none=True))


def _run_on_trial_copy(
    ctx: GateContext, artifact: Artifact, rewritten: dict[str, bytes], reuse: bool
) -> list[Verdict]:
    """Links the files under new configs, so that nothing real changes before the verdict."""
    settled = {g.gate for g in artifact.manifest.gates if g.status in ("passed", "skipped")}
    left_out = {"source", "layout", *(n for n in GATES if GATES[n].compares and n in settled)}
    source = ctx.source and replace(ctx.source, scores=artifact.folder / SCORES_FILE)
    with tempfile.TemporaryDirectory(dir=ctx.run.folder) as temporary:
        root = Path(temporary)
        trial = Artifact(root / artifact.manifest.location, artifact.manifest)
        for file in artifact.manifest.files:
            if file.path not in rewritten:
                link(artifact.folder / file.path, trial.folder / file.path)
        for name, content in rewritten.items():
            (trial.folder / name).write_bytes(content)
        write_trial_configs(root, trial)
        moved = replace(
            ctx, artifact=trial, path=trial.model_path, root=root, sealed=False, source=source
        )
        verdicts = run_gates(moved, [name for name in GATES if name not in left_out], reuse=reuse)
    if artifact.recipe.own_server and not ctx.options.server_command:
        warning = (
            "the recipe's own server was not tried; give it with --set gates.server_command=..."
        )
        next(v.result for v in verdicts if v.result.gate == "smoke").warnings.append(warning)
    return verdicts


def _record(stored: Artifact, smoked: Artifact, rewritten: dict[str, bytes]) -> Artifact:
    repository = Repository.holding(stored)
    # The scores may quote the user's own text, and are of no use once they have passed.
    spent = dict.fromkeys([SCORES_FILE] if smoked.manifest.verified else [])
    with repository.locked() if repository else nullcontext():
        if read_manifest(stored.folder).to_bytes() != stored.manifest.to_bytes():
            raise GateError(f"{stored.folder} changed while it was smoked; run `smoke` again")
        return seal(smoked, {**rewritten, **spent}, repository)
