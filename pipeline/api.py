"""The functions of `import modelkiln`, one for each verb.

Each returns a `Report`, or raises a `KilnError` whose `report` holds what was done by then.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from pipeline.batch import Start, expand, export_each
from pipeline.export import Export, export_recipe
from pipeline.listing import list_artifacts as list_path
from pipeline.listing import remove_artifact
from pipeline.needs import plan_recipe
from pipeline.progress import SILENT, Progress
from pipeline.publish import Signer, Verifier
from pipeline.recipe.loading import Overrides, load_recipe
from pipeline.recipe.model import Recipe
from pipeline.report import Report
from pipeline.smoke import smoke_path
from pipeline.smoke_url import smoke_url
from pipeline.subjects import Choices
from pipeline.validate import validate_path
from serve.errors import InputError

Place = str | PathLike[str]
Settings = Mapping[str, Any] | None


def export(
    source: Place | Sequence[Place],
    *,
    format: str | None = None,
    quant: str | None = None,
    device: str | None = None,
    effort: str | None = None,
    name: str | None = None,
    out: Place = "models",
    settings: Settings = None,
    publish: Place | Sequence[Place] | None = None,
    plain_http: bool = False,
    signer: Signer | None = None,
    defer_smoke: bool = False,
    reuse: bool = True,
    ray: str | None = None,
    exchange: Place | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Converts a recipe file, Hub id, Hub URL or model folder, and proves each artifact.

    Given several, or a folder of recipes, it carries on past a failure and raises at the end.
    `settings` takes any recipe key by its dotted path, such as {"serve.context": 2048}.
    `publish` adds to the recipe's destinations. Without `reuse`, every stage and gate runs again.
    `ray` is a Ray cluster's address, and `exchange` a folder or S3 prefix that its nodes share.
    """
    overrides = Overrides(format, quant, device, effort, name, settings or {})
    destinations, given = _listed(publish or []), _listed(source)
    if (destinations or signer) and defer_smoke:
        raise InputError(
            "a deferred artifact cannot be published or signed; run `smoke`, then `publish`"
        )
    if exchange and not ray:
        raise InputError("--exchange is for a cluster; give --ray too")
    sources = expand(given)
    options = Export(Path(out), defer_smoke, reuse, plain_http, signer, progress)

    def recipe_of(text: str) -> Recipe:
        recipe = load_recipe(text, overrides)
        recipe.publish = [*recipe.publish, *destinations]
        return recipe

    def finish(start: Start) -> Report:
        is_one = len(given) == 1 and sources == given
        return start(sources[0])() if is_one else export_each(sources, start)

    if not ray:
        return finish(lambda text: partial(export_recipe, recipe_of(text), options))
    from pipeline.cluster.driver import connect

    with connect(ray, fspath(exchange or ""), options) as cluster:
        return finish(lambda text: cluster.start(recipe_of(text)))


def _listed(places: Place | Sequence[Place]) -> list[str]:
    return [fspath(p) for p in ([places] if isinstance(places, str | PathLike) else places)]


def plan(
    source: Place,
    *,
    format: str | None = None,
    quant: str | None = None,
    device: str | None = None,
    effort: str | None = None,
    name: str | None = None,
    out: Place = "models",
    settings: Settings = None,
    progress: Progress = SILENT,
) -> Report:
    """What `export` would need, in each artifact's `plan`. Downloads no weights."""
    overrides = Overrides(format, quant, device, effort, name, settings or {})
    return plan_recipe(load_recipe(fspath(source), overrides), Path(out), progress)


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


def smoke(
    path: Place | None = None,
    *,
    url: str | None = None,
    name: str | None = None,
    device: str | None = None,
    settings: Settings = None,
    progress: Progress = SILENT,
) -> Report:
    """Proves the models at `path` on their devices; with `url`, probes that server instead."""
    choices = Choices(name, device, settings or {})
    if url:
        return smoke_url(url, Path(path) if path else None, choices, progress)
    if not path:
        raise InputError("give the PATH of a model or repository, or the --url of a server")
    return smoke_path(Path(path), choices, progress)


def list_artifacts(path: Place = "models") -> Report:
    """The artifacts of a repository, with their recorded gate results."""
    return list_path(Path(path))


def remove(path: Place, name: str) -> Report:
    """Takes `name:variant` out of a repository and its configs."""
    return remove_artifact(Path(path), name)
