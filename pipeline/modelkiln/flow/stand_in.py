"""Who writes the source's text: the source itself, or a runtime with a conversion of it.

Decoding takes a pass through all the weights for each token, which a CPU cannot afford for a
large source. Scoring a text takes one pass in all, so the source can still check a stand-in.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelkiln.common.devices import fit_here, has_device, real_device
from modelkiln.flow.method import eight_bit_target
from modelkiln.flow.plan import Plan
from modelkiln.formats import BACKENDS, RUNTIMES
from modelkiln.formats.base import Build
from modelkiln.quantize.kl import measure_kl, scoring_spec
from modelkiln.recipe.model import Target
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.spec import StandIn
from modelkiln.source.stages import Author, scores_for
from modelkiln.stages.cache import code_of
from modelkiln.stages.cache.pruning import make_room
from modelkiln.stages.children import blaming_input
from modelkiln.stages.run import Run
from modelkiln_serve.common.errors import GateError, InputError, KilnError, MachineError
from modelkiln_serve.model.files import engine_path
from modelkiln_serve.model.settings import ServeOptions

# The limit of `quality` at 8 bits. A real mixture of experts can come near it.
_AGREEING_KL, _CHECKED_WINDOWS = 0.05, 2
_LEAST_SERVING = ServeOptions(context=512, parallel=1)


class StandInError(MachineError):
    """No conversion can stand in for the source here."""


def runtime_device(
    plan: Plan, target: Target, weight_bytes: int, serve: ServeOptions = _LEAST_SERVING
) -> str | None:
    """Returns the device on which the build can run such a file: a GPU if it can, else the CPU."""
    format = target.format
    for device in (target.device, *["GPU"] * plan.compute.is_gpu, "CPU"):
        if has_device(format, device):
            device = RUNTIMES[format].logits_device(real_device(format, device))
            if fit_here(format, device, plan.info.shape, weight_bytes, serve).fits:
                return device
    return None


def wide_cache(target: Target) -> ServeOptions:
    """Returns its serving settings with a 16-bit KV cache, for judging the weights alone."""
    return target.serve.model_copy(update={"kv_cache": "f16"})


def measure(
    source: Checkpoint, target: Target, model: StandIn, run: Run, windows: int | None = None
) -> dict[str, Any]:
    """Scores a file as the target is served, as `quality` does; or on so many short windows."""
    scores = scores_for(source, target.gates.text, target.serve.context, run)
    what, label = "the runtime, scoring the text,", f"Measuring {target.quant} against the source"
    job = run.job(measure_kl, what, label, fresh=True, timeout=target.gates.timeout * 4)
    serve = target.serve.model_copy(update={"kv_cache": target.serve.kv_cache or "f16"})
    return job(scoring_spec(*model, serve), scores, windows)


@contextmanager
def _eight_bit_file(plan: Plan, source: Checkpoint, target: Target, run: Run) -> Iterator[Path]:
    backend = BACKENDS[target.format]
    make_room(plan.cache_bytes([target]))
    with tempfile.TemporaryDirectory(dir=run.folder) as temporary:
        (folder := Path(temporary, "files")).mkdir()
        eight_bits = eight_bit_target(target, plan.info)
        build = Build(source, eight_bits, plan.name, folder, folder.parent, run)
        with blaming_input(InputError, f"cannot convert {source.origin.label}: "):
            files = backend.prepare(build, backend.convert(build).folder)
            backend.quantize(build, replace(files, fits_memory=True))
        yield engine_path(folder, files.output.name)


@contextmanager
def _failing_as(kind: type[KilnError], context: str) -> Iterator[None]:
    """Keeps a runtime's failure from being blamed on the source."""
    try:
        yield
    except GateError as error:
        raise kind(f"{context}: {error}") from error


def source_author(
    plan: Plan,
    source: Checkpoint,
    target: Target,
    run: Run,
    artifact: Callable[[], Path] | None = None,
) -> Author:
    """Chooses the source if it can decode, else a conversion of 8 bits or more.

    `artifact` gives the target's own file, which serves if it has that many bits. With it, the
    conversion must also agree with the source's scores; calibration text needs no such check.
    """
    if not plan.info.is_decoder or plan.compute.can_decode(plan.info):
        return Author()
    backend = BACKENDS[target.format]
    is_own = artifact and plan.is_wide(target)
    written = target if is_own else eight_bit_target(target, plan.info)

    @contextmanager
    def open_conversion() -> Iterator[StandIn]:
        if not (device := runtime_device(plan, target, backend.estimate_bytes(written, plan.info))):
            raise StandInError(f"a conversion to {written.quant} does not fit in memory here")
        own = nullcontext(artifact()) if artifact and is_own else None
        failing = _failing_as(StandInError, f"a conversion to {written.quant} does not run")
        with own or _eight_bit_file(plan, source, target, run) as path, failing:
            stand_in = StandIn(target.format, path, device)
            judged = target.model_copy(update={"quant": written.quant, "serve": wide_cache(target)})
            kl = measure(source, judged, stand_in, run, _CHECKED_WINDOWS)["kl"] if artifact else 0
            if kl > _AGREEING_KL:
                raise StandInError(f"a conversion to {written.quant} is {kl:.3f} in KL from it")
            yield stand_in

    tools = backend.converter_identity(), code_of(type(backend).__module__)
    return Author("conversion", (written.quant, target.pre_tokenizer, tools), open_conversion)


def artifact_author(plan: Plan, target: Target, path: Path, digests: dict[str, str]) -> Author:
    """Has the artifact write the replies, which the source then scores."""
    device = runtime_device(plan, target, plan.artifact_bytes(target)) or "CPU"

    @contextmanager
    def open_artifact() -> Iterator[StandIn]:
        with _failing_as(GateError, "the artifact does not run"):
            yield StandIn(target.format, path, device)

    return Author("artifact", digests, open_artifact)
