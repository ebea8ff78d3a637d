"""Chooses who writes the source's text: the source, or a runtime with a conversion of it.

Decoding takes a pass through all the weights for each token, which a CPU cannot afford for a
large source. Scoring a text takes one pass in all, so the source can still check a stand-in.
"""

import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from modelkiln.flow.method import conversion_key, eight_bit_target
from modelkiln.flow.plan import Plan
from modelkiln.formats import BACKENDS
from modelkiln.formats.base import Build, Converted
from modelkiln.quantize.inputs import WeightFiles
from modelkiln.quantize.kl import measure_kl, scoring_spec
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.small_files import link
from modelkiln.source.spec import StandIn
from modelkiln.source.stages import Author, StandInError, scores_for
from modelkiln.stages.cache.pruning import make_room
from modelkiln.stages.children import blaming_input
from modelkiln.stages.run import Run
from modelkiln_serve.common.errors import InputError
from modelkiln_serve.model.files import engine_path, read_facts
from modelkiln_serve.model.settings import ServeOptions

# The limit of `quality` at 8 bits. A real mixture of experts can come near it.
_AGREEING_KL, _CHECKED_WINDOWS = 0.05, 2


def wide_cache(target: Target) -> ServeOptions:
    """Returns its serving settings with a 16-bit KV cache, for judging the weights alone."""
    return target.serve.model_copy(update={"kv_cache": "f16"})


def measure(
    source: Checkpoint,
    target: Target,
    model: StandIn,
    name: str,
    run: Run,
    windows: int | None = None,
    most_kl: float = math.inf,
) -> dict[str, Any]:
    """Scores a file's weights as `quality` does for this target, with `measure_kl`."""
    scores = scores_for(source, target.gates.text, target.serve.context, run)
    what, label = "the runtime, scoring the text,", f"Measuring {name} against the source"
    job = run.job(measure_kl, what, label, fresh=True, timeout=target.gates.timeout * 4)
    return job(scoring_spec(*model, wide_cache(target)), scores, windows, most_kl)


def gate_author(
    plan: Plan,
    source: Checkpoint,
    target: Target,
    run: Run,
    convert: Callable[[Target], Converted],
) -> Author:
    """Chooses who answers for the source in a target's gates: itself, or `Plan.stand_in`.

    A conversion must first agree with the source's scores, since `eval` has no `conversion` gate,
    and a recipe may have loosened it.
    """
    if not plan.needs_stand_in:
        return Author()
    if not (choice := plan.stand_in(target)):
        return Author("conversion", None, _refuse)
    name = f"the {'8-bit' if choice.is_quantized else 'unquantized'} conversion"

    @contextmanager
    def make() -> Iterator[StandIn]:
        if choice.is_quantized:
            model = _eight_bit_model(plan, source, target, run)
        else:
            model = _unquantized_model(plan, source, target, run, convert(target))
        with model as path:
            stand_in = StandIn(target.format, path, choice.device)
            kl = measure(source, target, stand_in, name, run, _CHECKED_WINDOWS)["kl"]
            if kl > _AGREEING_KL:
                raise StandInError(f"{name} is {kl:.3f} in KL from it")
            yield stand_in

    return Author("conversion", (name, _identity(target)), make)


def _refuse() -> NoReturn:
    raise StandInError("no conversion that is more precise than the file fits in memory here")


def calibration_author(plan: Plan, source: Checkpoint, target: Target, run: Run) -> Author:
    """Chooses who samples calibration text: the source, or else its 8-bit conversion.

    The choice never follows the machine's memory, since the text decides the file's bytes.
    """
    if not plan.needs_stand_in:
        return Author()

    @contextmanager
    def make() -> Iterator[StandIn]:
        if not (device := plan.runtime_device(target, plan.eight_bit_bytes(target))):
            raise StandInError("an 8-bit conversion does not fit in memory here")
        with _eight_bit_model(plan, source, target, run) as path:
            yield StandIn(target.format, path, device)

    return Author("conversion", _identity(target), make)


def _identity(target: Target) -> object:
    backend = BACKENDS[target.format]
    return conversion_key(target), backend.converter_identity()


def _unquantized_model(
    plan: Plan, source: Checkpoint, target: Target, run: Run, converted: Converted
) -> AbstractContextManager[Path]:
    """Gives the conversion as it is, unless it needs a projector beside it to see images."""
    path = converted.model_path
    if plan.info.task != "vision" or read_facts(target.format, path).task_config.task == "vision":
        return nullcontext(path)
    return _temporary_model(plan, source, target, run, lambda _, files: link(path, files.output))


def _eight_bit_model(
    plan: Plan, source: Checkpoint, target: Target, run: Run
) -> AbstractContextManager[Path]:
    def quantize(build: Build, files: WeightFiles) -> None:
        BACKENDS[target.format].quantize(build, replace(files, fits_memory=True))

    make_room(plan.cache_bytes([target]))
    return _temporary_model(plan, source, eight_bit_target(target, plan.info), run, quantize)


@contextmanager
def _temporary_model(
    plan: Plan,
    source: Checkpoint,
    target: Target,
    run: Run,
    write_weights: Callable[[Build, WeightFiles], None],
) -> Iterator[Path]:
    backend = BACKENDS[target.format]
    with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
        (folder := Path(temporary, "files")).mkdir()
        build = Build(source, target, plan.name, folder, folder.parent, run)
        with blaming_input(InputError, f"cannot convert {source.origin.label}: "):
            write_weights(build, files := backend.prepare(build, backend.convert(build).folder))
        yield engine_path(folder, files.output.name)
