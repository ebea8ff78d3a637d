"""`validate`: the static gates on anything, and with a source the comparisons with it too."""

from pathlib import Path

from pipeline.gates.running import GATES, run_gates
from pipeline.gates.subject import Subject
from pipeline.progress import SILENT, Progress
from pipeline.publish import Verifier
from pipeline.recipe.model import Recipe
from pipeline.report import Report
from pipeline.runs import Run, start_run
from pipeline.sizing import has_device
from pipeline.source.checkout import open_source
from pipeline.source.learning import fetch_source, learn_reference, learn_scores
from pipeline.subjects import Choices, find_subjects, report_on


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
