"""`validate` runs the gates that need no server, and can compare a model with its source."""

from dataclasses import replace
from os import fspath
from pathlib import Path

from modelkiln.commands import Settings, StrPath
from modelkiln.common.devices import has_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.signing import Verifier
from modelkiln.gates.context import GateContext, SourceOutputs
from modelkiln.gates.find_models import CheckOptions, FoundModels, find_models, report_on
from modelkiln.gates.runner import refuse_unused_keys, run_gates
from modelkiln.gates.table import DEVICE_GATES, GATES
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.recipe.model import Recipe
from modelkiln.reports.report import ArtifactReport, Report
from modelkiln.source.describe import tokenize_own_texts
from modelkiln.source.fetch import fetch_source
from modelkiln.source.resolve import open_source
from modelkiln.source.stages import compute_reference, runnable, scores_for
from modelkiln.stages.run import Run, start_run
from modelkiln_serve.common.errors import InputError


def validate(
    path: StrPath,
    *,
    source: StrPath | None = None,
    name: str | None = None,
    device: str | None = None,
    settings: Settings = None,
    verifier: Verifier | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Runs the static gates on anything that `serve` takes, and with `source`, `quality` too."""
    own = {k: v for k, v in (settings or {}).items() if k.startswith("source.")}
    asked = CheckOptions(name, device, {k: v for k, v in (settings or {}).items() if k not in own})
    recipe = load_recipe(fspath(source), Overrides(settings=own)) if source else None
    if "text" in asked.gate_keys and not source:
        raise InputError("gates.text is scored by the source too; give --source")
    with start_run(progress) as run:
        found = find_models(Path(path), asked, run)
        models = _with_source(found, recipe, run) if recipe else found
        reports = [
            _check(model, bool(recipe), verifier) if isinstance(model, GateContext) else model
            for model in models
        ]
        return Report(artifacts=reports).checked()


def _check(ctx: GateContext, has_source: bool, verifier: Verifier | None) -> ArtifactReport:
    # The `source` gate is reported only if this command has read the source.
    static = (name for name, gate in GATES.items() if not gate.serves and not gate.export_only)
    names = [name for name in static if has_source or name != "source"]
    able = [name for name in names if ctx.can_judge_quality or not GATES[name].needs_scores]
    refuse_unused_keys(ctx.given_keys, able, "needs --source here, or is not a part of `validate`")
    subject = ctx.subject
    elsewhere = subject.device != "CPU" and not has_device(subject.format, subject.device)
    deferred = [n for n in DEVICE_GATES if elsewhere and (has_source or not GATES[n].needs_scores)]
    folder = subject.artifact.folder if subject.artifact else subject.path
    signature = [verifier.check(folder)] if verifier else []
    return report_on(subject, [v.result for v in run_gates(ctx, names, deferred)] + signature)


def _with_source(found: FoundModels, recipe: Recipe, run: Run) -> FoundModels:
    with open_source(recipe, run) as opened:
        source = runnable(fetch_source(opened, run), run)
        reference = compute_reference(source, run)

        def compared(ctx: GateContext) -> GateContext:
            scores, context = None, ctx.subject.fit_options.context
            running = (gate for name, gate in GATES.items() if name not in ctx.options.skip)
            if any(gate.needs_scores and gate.applies(ctx) for gate in running):
                scores = scores_for(source, ctx.options.text, context, run)
            changes = source.normalised.changes
            own = tokenize_own_texts(source, ctx.options.text, (), run)
            outputs = SourceOutputs(reference, scores, source.notices, changes, own_texts=own)
            return replace(ctx, source=outputs)

        return [compared(model) if isinstance(model, GateContext) else model for model in found]
