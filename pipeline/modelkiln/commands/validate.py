"""`validate`: the static gates on anything, and with a source the comparisons with it too."""

from dataclasses import replace
from os import fspath
from pathlib import Path

from modelkiln.commands.arguments import Place, Settings
from modelkiln.common.devices import has_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.signing import Verifier
from modelkiln.gates.context import GateContext, SourceOutputs
from modelkiln.gates.find_models import CheckOptions, Found, find_models, report_on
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
    path: Place,
    *,
    source: Place | None = None,
    name: str | None = None,
    device: str | None = None,
    settings: Settings = None,
    verifier: Verifier | None = None,
    progress: Progress = SILENT,
) -> Report:
    """The static gates, on anything that `serve` takes; with `source`, `quality` too."""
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
    # Only a source that was given now has been looked at now.
    static = (name for name, gate in GATES.items() if not gate.serves and not gate.export_only)
    names = [name for name in static if has_source or name != "source"]
    able = [name for name in names if ctx.can_judge_quality or not GATES[name].compares]
    refuse_unused_keys(ctx.asked, able, "needs --source here, or is not a part of `validate`")
    elsewhere = ctx.device != "CPU" and not has_device(ctx.format, ctx.device)
    deferred = [n for n in DEVICE_GATES if elsewhere and (has_source or not GATES[n].compares)]
    folder = ctx.artifact.folder if ctx.artifact else ctx.path
    signature = [verifier.check(folder)] if verifier else []
    return report_on(ctx, [v.result for v in run_gates(ctx, names, deferred)] + signature)


def _with_source(found: Found, recipe: Recipe, run: Run) -> Found:
    with open_source(recipe, run) as opened:
        source = runnable(fetch_source(opened, run), run)
        reference = compute_reference(source, run)

        def compared(ctx: GateContext) -> GateContext:
            scores, context = (
                None,
                ctx.manifest.serving.context if ctx.manifest else ctx.serve.context,
            )
            running = (gate for name, gate in GATES.items() if name not in ctx.options.skip)
            if any(gate.compares and gate.applies(ctx) for gate in running):
                scores = scores_for(source, ctx.options.text, context, run)
            changes = source.normalised.changes
            own = tokenize_own_texts(source, ctx.options.text, (), run)
            outputs = SourceOutputs(reference, scores, source.notices, changes, own_texts=own)
            return replace(ctx, source=outputs)

        return [compared(model) if isinstance(model, GateContext) else model for model in found]
