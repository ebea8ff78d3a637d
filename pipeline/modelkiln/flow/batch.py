"""Exports many recipes in one command. A failure stops only its own recipe."""

from collections.abc import Callable, Sequence
from pathlib import Path

from modelkiln.recipe.loading import RECIPE_SUFFIXES
from modelkiln.reports.report import RecipeOutcome, Report, combined
from modelkiln.source.adapter import ADAPTER_CONFIG
from modelkiln_serve.common.errors import InputError, KilnError, MachineError

StartExport = Callable[[str], Callable[[], Report]]
"""Begins a recipe's export, and returns a function that waits for its report."""

_MODEL_MARKS = ("config.json", ADAPTER_CONFIG)


def expand(sources: Sequence[str]) -> list[str]:
    """Replaces each folder that holds recipes, and is no model, with those recipes by name."""
    if not sources:
        raise InputError("give a recipe file, a folder of them, a Hub id or a model folder")
    found: list[str] = []
    for source in sources:
        folder, recipes = Path(source.strip()).expanduser(), []
        if source.strip() and folder.is_dir():
            visible = (f for f in sorted(folder.iterdir()) if not f.name.startswith("."))
            recipes = [str(f) for f in visible if f.suffix.lower() in RECIPE_SUFFIXES]
        is_model = bool(recipes) and any((folder / mark).exists() for mark in _MODEL_MARKS)
        found += recipes if recipes and not is_model else [source]
    return list(dict.fromkeys(found))


def export_each(sources: list[str], start: StartExport) -> Report:
    """Exports each source. All are begun first, so that a cluster works on them at once."""
    begun = [_begin(start, source) for source in sources]
    report = Report()
    errors: list[KilnError] = []
    for source, finish in zip(sources, begun, strict=True):
        outcome = _outcome(finish)
        if isinstance(outcome, KilnError):
            errors.append(type(outcome)(f"{source}: {outcome}"))
            outcome = outcome.report or Report(ok=False, error=str(outcome))
        report.artifacts += outcome.artifacts
        report.lines += outcome.lines
        names = [artifact.served_name for artifact in outcome.artifacts]
        report.recipes.append(
            RecipeOutcome(source=source, ok=outcome.ok, error=outcome.error, artifacts=names)
        )
    if errors:
        raise report.failed_with(combined(errors))
    return report


def _begin(start: StartExport, source: str) -> Callable[[], Report] | KilnError:
    try:
        return start(source)
    except Exception as error:
        return _expected(error)


def _outcome(finish: Callable[[], Report] | KilnError) -> Report | KilnError:
    try:
        return finish if isinstance(finish, KilnError) else finish()
    except Exception as error:
        return _expected(error)


def _expected(error: Exception) -> KilnError:
    if isinstance(error, KilnError):
        return error
    return MachineError(f"unexpected {type(error).__name__}: {error}; export it alone with --debug")
