"""`eval` measures how much of its source's score on tasks a model keeps."""

import difflib
from collections.abc import Mapping, Sequence
from os import fspath
from pathlib import Path
from typing import Any

from modelkiln.commands import Settings, StrPath
from modelkiln.common.progress import SILENT, Progress
from modelkiln.flow.evaluation import EvalRequest, check_model, evaluate
from modelkiln.gates.context import GateContext
from modelkiln.gates.find_models import CheckOptions, FoundModels, find_models
from modelkiln.gates.subject import Subject
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.recipe.model import Recipe
from modelkiln.reports.report import Report
from modelkiln.reports.task_scores import with_task_scores
from modelkiln.source.fetch import fetch_source
from modelkiln.source.resolve import open_source
from modelkiln.source.stages import runnable
from modelkiln.stages.cache.pruning import trimmed_afterwards
from modelkiln.stages.run import Run, compute_choice, start_run
from modelkiln.tasks.benchmarks import Benchmarks, has_harness, require_harness
from modelkiln.tasks.items import ABILITIES
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.task import TASKS

_GATE_KEYS = {"min_recovery", "timeout"}
_MOST_ITEMS = 100_000


def eval(
    path: StrPath,
    *,
    source: StrPath | None = None,
    tasks: StrPath | Sequence[StrPath] = (),
    limit: int | None = None,
    seed: int = 0,
    name: str | None = None,
    device: str | None = None,
    compute: str = "auto",
    settings: Settings = None,
    progress: Progress = SILENT,
) -> Report:
    """Asks a model and its source the same tasks, and fails a clear loss. Records nothing."""
    evaluation = _evaluation(tasks, limit, seed)
    own = {k: v for k, v in (settings or {}).items() if k.startswith("source.")}
    asked = CheckOptions(name, device, {k: v for k, v in (settings or {}).items() if k not in own})
    if unused := sorted(asked.gate_keys - _GATE_KEYS):
        raise InputError(
            f"`eval` does not read gates.{unused[0]}; it takes gates.min_recovery and "
            "gates.timeout, and has --tasks, --limit and --seed"
        )
    report = Report()
    with (
        trimmed_afterwards(),
        start_run(progress, compute=compute_choice(compute)) as run,
        report.kept_on_failure(),
    ):
        found = _text_models(Path(path), asked, run)
        models = [model for model in found if isinstance(model, GateContext)]
        recipes = [_source_of(ctx.subject, source, own) for ctx in models]
        for ctx in models:
            check_model(ctx, evaluation)
        report.artifacts += [model for model in found if not isinstance(model, GateContext)]
        for ctx, recipe in zip(models, recipes, strict=True):
            run.progress.note(f"Evaluating {ctx.subject.names[0]}")
            with open_source(recipe, run) as opened:
                checkpoint = runnable(fetch_source(opened, run), run)
                report.artifacts.append(evaluate(ctx, checkpoint, evaluation))
        return with_task_scores(report).checked()


def _evaluation(tasks: StrPath | Sequence[StrPath], limit: int | None, seed: int) -> EvalRequest:
    if limit is not None and not 1 <= limit <= _MOST_ITEMS:
        raise InputError(f"--limit takes a number of items from 1 to {_MOST_ITEMS}, not {limit}")
    if not 0 <= seed < 2**32:
        raise InputError(f"--seed takes a number from 0 to {2**32 - 1}, not {seed}")
    given = tasks if isinstance(tasks, Sequence) and not isinstance(tasks, str) else [tasks]
    parts = (
        part.strip()
        for text in (fspath(each) for each in given)
        for part in ([text] if "," in text and Path(text).exists() else text.split(","))
    )
    names = list(dict.fromkeys(filter(None, parts)))
    if given and not names:
        raise InputError(f"--tasks names no task; the built-in ones are {', '.join(ABILITIES)}")
    abilities = [each for each in ABILITIES if each in names or not names]
    others = [each for each in names if each not in ABILITIES]
    if others and not has_harness():
        if close := difflib.get_close_matches(others[0], ABILITIES, 1, cutoff=0.8):
            raise InputError(f"no built-in task is named {others[0]}; did you mean {close[0]}?")
        require_harness(f"{others[0]} is not a built-in task ({', '.join(ABILITIES)}), so it")
    return EvalRequest(abilities, Benchmarks(others, limit, seed) if others else None, limit, seed)


def _text_models(path: Path, asked: CheckOptions, run: Run) -> FoundModels:
    """Finds the models that generate text, and reports of those too damaged to tell."""
    found: FoundModels = []
    for item in find_models(path, asked, run):
        if not isinstance(item, GateContext):
            found.append(item)
            continue
        model = item.subject
        if asked.name and asked.name not in model.names:
            raise InputError(f"{path} has no model named {asked.name}, but has {model.names[0]}")
        if model.artifact and (asked.device or asked.serve({}).model_fields_set):
            raise InputError(
                f"{model.names[0]} is evaluated as it is configured; --device and serve keys are "
                "for another tool's model"
            )
        if TASKS[model.served_spec().task].is_encoder:
            run.progress.note(f"Leaving out {model.names[0]}, which generates no text")
        else:
            found.append(item)
    if not found:
        raise InputError(
            f"{path} holds no model that generates text; to compare an encoder with its source, "
            "run modelkiln validate --source"
        )
    return found


def _source_of(model: Subject, given: StrPath | None, settings: Mapping[str, Any]) -> Recipe:
    """Returns the source that is given, or else the Hub model and commit of the manifest."""
    recorded = model.recipe.source
    # `trust_remote_code` is left out: a manifest never gets to run code.
    keys = {f"source.{k}": recorded[k] for k in ("text_only", "transformers") if k in recorded}
    if given:
        recipe = load_recipe(fspath(given), Overrides(settings=dict(settings)))
        keys = {k: v for k, v in keys.items() if k[7:] not in recipe.source.model_fields_set}
        return load_recipe(fspath(given), Overrides(settings=keys | dict(settings)))
    if not model.manifest:
        raise InputError(f"{model.path} has no manifest to name its source; give --source MODEL")
    if (record := model.manifest.source).adapter or not record.model:
        made_of = (
            f"the adapter {record.adapter}" if record.adapter else f"the folder {record.folder}"
        )
        raise InputError(
            f"{model.names[0]} was exported from {made_of}, and a manifest holds no local path; "
            "give it, or the recipe, with --source"
        )
    keys |= {"source.revision": record.commit} if record.commit else {}
    # As a URL, the id cannot be taken for a local file or folder.
    address = f"https://huggingface.co/{record.model}"
    return load_recipe(address, Overrides(settings=keys | dict(settings)))
