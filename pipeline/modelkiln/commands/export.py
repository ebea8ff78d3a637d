"""`export` runs the flow of `flow/export.py` for each recipe, here or on a cluster."""

from collections.abc import Sequence
from functools import partial
from os import PathLike, fspath
from pathlib import Path

from modelkiln.commands import Settings, StrPath
from modelkiln.common.progress import SILENT, Progress
from modelkiln.destinations.signing import Signer
from modelkiln.flow.batch import StartExport, expand, export_each
from modelkiln.flow.export import export_recipe
from modelkiln.flow.preflight import ExportOptions
from modelkiln.recipe.loading import Overrides, load_recipe
from modelkiln.recipe.model import Recipe
from modelkiln.reports.report import Report
from modelkiln.stages.run import compute_choice
from modelkiln_serve.common.errors import InputError


def export(
    source: StrPath | Sequence[StrPath],
    *,
    format: str | None = None,
    quant: str | Sequence[str] | None = None,
    device: str | None = None,
    effort: str | None = None,
    name: str | None = None,
    out: StrPath = "models",
    settings: Settings = None,
    publish: StrPath | Sequence[StrPath] | None = None,
    public: bool = False,
    plain_http: bool = False,
    signer: Signer | None = None,
    defer_smoke: bool = False,
    reuse: bool = True,
    compute: str = "auto",
    ray: str | None = None,
    exchange: StrPath | None = None,
    progress: Progress = SILENT,
) -> Report:
    """Converts a recipe file, Hub id, Hub URL or model folder, and proves each artifact.

    Given several, or a folder of recipes, it carries on past a failure and raises at the end.
    `quant` is one quant, several, or "ladder" for the format's usual sizes. A rung of a ladder that
    fails a gate raises nothing: it stays in the report, as `dropped`.
    `settings` takes any recipe key by its dotted path, such as {"serve.context": 2048}.
    `publish` adds to the recipe's destinations. Without `reuse`, every stage and gate runs again.
    `public` allows places that others can read, even if the source is private or gated.
    `compute` is where torch runs the source and the solver: auto, cpu, cuda, xpu or mps.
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
    if ray and compute_choice(compute) not in ("auto", "cpu"):
        raise InputError(
            "Ray's tasks are given no GPU, so --ray computes on the CPU; drop --compute"
        )
    sources = expand(given)
    options = ExportOptions(
        Path(out), defer_smoke, reuse, plain_http, signer, progress, compute_choice(compute), public
    )

    def recipe_of(text: str) -> Recipe:
        recipe = load_recipe(text, overrides)
        recipe.publish = [*recipe.publish, *destinations]
        return recipe

    def finish(start: StartExport) -> Report:
        is_one = len(given) == 1 and sources == given
        return start(sources[0])() if is_one else export_each(sources, start)

    if not ray:
        return finish(lambda text: partial(export_recipe, recipe_of(text), options))
    from modelkiln.cluster.driver import connect

    with connect(ray, fspath(exchange or ""), options) as cluster:
        return finish(lambda text: cluster.start(recipe_of(text)))


def _listed(places: StrPath | Sequence[StrPath]) -> list[str]:
    return [fspath(p) for p in ([places] if isinstance(places, str | PathLike) else places)]
