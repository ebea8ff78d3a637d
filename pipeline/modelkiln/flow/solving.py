"""Runs the solver's jobs: one pass for several targets, or the search of one `quant: auto`."""

from functools import partial

from modelkiln.common.wording import grouped
from modelkiln.flow.memory_budget import check_smallest_mix
from modelkiln.flow.quantize import Quantizing
from modelkiln.flow.stand_in import wide_cache
from modelkiln.formats import BACKENDS
from modelkiln.quantize import jobs
from modelkiln.quantize.inputs import SEARCH_TEXTS, Calibration, SolverOutput
from modelkiln.quantize.kl import mean_kl
from modelkiln.recipe.keys import AUTO
from modelkiln.source.prompts import quality_texts
from modelkiln.source.stages import compute_outputs
from modelkiln.stages.cache import installed, key_of
from modelkiln.stages.children import JobError
from modelkiln_serve.common.errors import KilnError, MachineError

_NAMES = "the solver", "Finding the file's matrices in the source"


def run_solver(steps: list[Quantizing]) -> None:
    """Solves targets that calibrate alike, and gives each its `outcome`.

    An error is the outcome of them all, so that none repeats a pass that has just failed.
    """
    try:
        lefts = [_search(steps[0])] if steps[0].build.target.quant == AUTO else _one_pass(steps)
    except KilnError as error:
        for step in steps:
            step.outcome = error
    else:
        for step, left in zip(steps, lefts, strict=True):
            step.outcome = _notices(left)


def _notices(left: dict[str, str]) -> list[str]:
    return [
        f"the stock quantizer did {len(tensors)} tensors, since {reason}: {grouped(tensors)}"
        for reason in dict.fromkeys(left.values())
        if (tensors := [name for name in left if left[name] == reason])
    ]


def _output(step: Quantizing) -> SolverOutput:
    return SolverOutput(step.files, BACKENDS[step.build.target.format].writer, step.work)


def _calibration(step: Quantizing) -> Calibration:
    """Gives the pass its text, and the folder that all targets with that text share."""
    build, windows, seed = step.build, step.windows, step.build.target.calibration.seed
    tools = installed("torch", "transformers", "numba", "scipy"), step.plan.compute.device
    key = key_of((build.source.identity, windows, seed, tools), "weights")
    return Calibration(
        build.source.spec(build.run), windows, seed, build.run.unfinished.folder(key)
    )


def _one_pass(steps: list[Quantizing]) -> list[dict[str, str]]:
    build, calibration = steps[0].build, _calibration(steps[0])
    job = build.run.job(jobs.steps.solve, *_NAMES, paths=build.source.paths)
    try:
        return job(calibration, list(map(_output, steps)))
    except (JobError, MachineError) as error:
        remedy = "--effort fast gives the stock quantizer's less accurate file instead"
        raise type(error)(f"{error}; {remedy}") from error


def _search(step: Quantizing) -> dict[str, str]:
    source, target, run = step.build.source, step.build.target, step.build.run
    if target.max_size:
        names = "the solver", "Checking the budget"
        smallest = run.job(jobs.steps.smallest_size, *names, paths=source.paths)
        no_text = Calibration(source.spec(run), [], 0, step.work)
        check_smallest_mix(target, step.plan.info, smallest(no_text, _output(step)))
    calibration, kl_of = _calibration(step), None
    if target.max_kl:
        scores = compute_outputs(source, quality_texts(None, SEARCH_TEXTS), run)
        kl_of = partial(mean_kl, target.format, step.device, wide_cache(target), scores)
    search = run.job(jobs.steps.solve_for_budget, *_NAMES, paths=source.paths)
    return search(calibration, _output(step), kl_of)
