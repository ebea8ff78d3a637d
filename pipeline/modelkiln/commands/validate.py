"""`validate`: the static gates on anything, and with a source the comparisons with it too."""

from os import fspath
from pathlib import Path

from modelkiln.commands.arguments import Place, Settings
from modelkiln.common.devices import has_device
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.signing import Verifier
from modelkiln.gates.context import Subject
from modelkiln.gates.find_models import Choices, find_subjects, report_on
from modelkiln.gates.runner import GATES, run_gates
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.recipe.model import Recipe
from modelkiln.reports.report import Report
from modelkiln.source.resolve import open_source
from modelkiln.source.stages import fetch_source, learn_reference, learn_scores
from modelkiln.stages.run import Run, start_run


def validate_path(
    path: Path,
    source: Recipe | None,
    choices: Choices,
    progress: Progress = SILENT,
    verifier: Verifier | None = None,
) -> Report:
    """Changes nothing at `path`."""
    with start_run(progress) as run:
        found = find_subjects(path, choices, run)
        if source:
            _attach_source([item for item in found if isinstance(item, Subject)], source, run)
        # Only a source that was given now has been looked at now.
        names = [name for name in GATES if name != "smoke" and (source or name != "source")]
        report = Report()
        for item in found:
            if isinstance(item, Subject):
                elsewhere = item.device != "CPU" and not has_device(item.format, item.device)
                deferred = ["fit", *(["quality"] if source else [])] if elsewhere else []
                folder = item.artifact.folder if item.artifact else item.path
                signature = [verifier.check(folder)] if verifier else []
                item = report_on(item, run_gates(item, names, deferred) + signature)
            report.artifacts.append(item)
        return report.checked()


def _attach_source(subjects: list[Subject], recipe: Recipe, run: Run) -> None:
    with open_source(recipe, run) as source:
        reference = learn_reference(source, fetch_source(source, run), run)
        for subject in subjects:
            subject.reference, subject.source_notices = reference, source.notices
            if "quality" not in subject.options.skip:
                subject.scores = learn_scores(
                    source, reference.blueprint, subject.options.text, run
                )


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
    choices = Choices(name, device, {k: v for k, v in (settings or {}).items() if k not in own})
    recipe = load_recipe(fspath(source), Overrides(settings=own)) if source else None
    return validate_path(Path(path), recipe, choices, progress, verifier)
