"""`validate`: the static gates on anything, and with a source the comparisons with it too."""

from os import fspath
from pathlib import Path

from modelkiln.commands.arguments import Place, Settings
from modelkiln.common.devices import has_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.signing import Verifier
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, find_models, report_on
from modelkiln.gates.runner import GATES, run_gates
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.recipe.model import Recipe
from modelkiln.reports.report import Report
from modelkiln.source.resolve import open_source
from modelkiln.source.stages import compute_reference, compute_source_outputs, fetch_source
from modelkiln.stages.run import Run, start_run


def validate_path(
    path: Path,
    source: Recipe | None,
    asked: CheckOptions,
    progress: Progress = SILENT,
    verifier: Verifier | None = None,
) -> Report:
    """Changes nothing at `path`."""
    with start_run(progress) as run:
        found = find_models(path, asked, run)
        if source:
            _attach_source([item for item in found if isinstance(item, GateContext)], source, run)
        # Only a source that was given now has been looked at now.
        names = [name for name in GATES if name != "smoke" and (source or name != "source")]
        report = Report()
        for item in found:
            if isinstance(item, GateContext):
                elsewhere = item.device != "CPU" and not has_device(item.format, item.device)
                deferred = ["fit", *(["quality"] if source else [])] if elsewhere else []
                folder = item.artifact.folder if item.artifact else item.path
                signature = [verifier.check(folder)] if verifier else []
                item = report_on(item, run_gates(item, names, deferred) + signature)
            report.artifacts.append(item)
        return report.checked()


def _attach_source(models: list[GateContext], recipe: Recipe, run: Run) -> None:
    with open_source(recipe, run) as source:
        reference = compute_reference(source, fetch_source(source, run), run)
        for ctx in models:
            ctx.reference, ctx.source_notices = reference, source.notices
            if "quality" not in ctx.options.skip:
                ctx.scores = compute_source_outputs(source, reference.info, ctx.options.text, run)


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
    return validate_path(Path(path), recipe, asked, progress, verifier)
