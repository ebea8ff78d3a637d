"""Rewrites one target of a recipe so that it means the same on another machine."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from modelkiln.flow.plan import Plan
from modelkiln.recipe.keys import GateOptions
from modelkiln.recipe.loading import is_task_file
from modelkiln.recipe.model import Recipe, Target, is_inline_template
from modelkiln_serve.model.settings import ServeOptions

Model = TypeVar("Model", bound=BaseModel)


def portable_recipe(recipe: Recipe, plan: Plan, target: Target) -> Recipe:
    """Returns a recipe for one target, with absolute paths and a pinned revision.

    `target` must be one of the plan's, which already hold the recipe's `serve` and `gates` keys.
    """
    source = recipe.source.model_copy()
    for key in ("model", "adapter"):
        if (text := getattr(source, key)) and (folder := Path(text).expanduser()).is_dir():
            setattr(source, key, str(folder.absolute()))
    # Pin the commit, since a branch can move between one task and the next.
    adapter = plan.source.adapter
    named = adapter.origin if adapter and not source.adapter else plan.source.origin
    if not Path(source.model).is_dir():
        source.model, source.revision = named.model_id or source.model, named.commit
    if (template := recipe.chat_template) and not is_inline_template(template):
        template = str(Path(template).absolute())
    target, here = _with_absolute_paths(target), Path.cwd()
    target.gates.benchmarks = [
        str(here / Path(name).expanduser()) if is_task_file(name, here) else name
        for name in target.gates.benchmarks
    ]
    return recipe.model_copy(
        update={"source": source, "name": plan.name, "targets": [target]}
        | {"serve": ServeOptions(), "gates": GateOptions(), "publish": []}
        | {"chat_template": template}
    )


def _with_absolute_paths(model: Model) -> Model:
    changes = {
        key: value.absolute() if isinstance(value, Path) else _with_absolute_paths(value)
        for key, value in model
        if isinstance(value, Path | BaseModel)
    }
    return model.model_copy(update=changes)
