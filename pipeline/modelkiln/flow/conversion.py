"""Converts a source without quantizing it, and proves that conversion before any slow step."""

import copy
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

from modelkiln.common.devices import fit_here
from modelkiln.common.findings import Findings
from modelkiln.flow.method import conversion_key
from modelkiln.flow.plan import Plan
from modelkiln.formats import BACKENDS, RUNTIMES
from modelkiln.formats.base import Build, Converted
from modelkiln.gates.conversion import EXACT_KL, ConversionFigures, judge
from modelkiln.gates.reuse import runtime_identity
from modelkiln.quantize.kl import score_window, scoring_spec
from modelkiln.recipe.model import Target
from modelkiln.source import jobs
from modelkiln.source.describe import get_model_info
from modelkiln.source.fetch import Checkpoint
from modelkiln.source.outputs import ReferenceLogprobs
from modelkiln.source.small_files import linked_copy
from modelkiln.source.stages import scored_depth, scores_for
from modelkiln.stages.cache.pruning import make_room
from modelkiln.stages.children import LibraryError, blaming_input
from modelkiln.stages.run import Run
from modelkiln_serve.common.errors import GateError, InputError, KilnError, MachineError
from modelkiln_serve.model.settings import ServeOptions
from modelkiln_serve.model.split import WHOLE

# The share of tokens that is trimmed from a mixture's mean KL. Any rounding sends a few tokens to
# another expert, and those would dominate it.
_REROUTED = 1 / 8
_FEWEST_TOKENS = 64
_TOO_LARGE = (
    "the unquantized conversion does not fit in memory here, nor can a part of it stand for it, "
    "so it cannot be proven; use a larger machine, or put conversion in gates.skip"
)
_LAYER_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers")


@dataclass(frozen=True)
class Conversions:
    """Makes and proves the conversion of each of a plan's targets, when it is first asked for."""

    plan: Plan
    source: Checkpoint
    run: Run
    _made: dict[object, tuple[str, Converted]] = field(default_factory=dict)
    """Each conversion with the variant that first asked for it. This saves hashing it again."""

    def of(self, target: Target) -> Converted:
        """Returns a target's conversion, and makes it if no earlier target has."""
        plan, variant = self.plan, target.variant_name
        make_room(plan.cache_bytes([target]) + plan.artifact_bytes(target))
        if (key := conversion_key(target)) not in self._made:
            self._made[key] = variant, convert(plan, self.source, target, self.run)
        first, converted = self._made[key]
        return converted if first == variant else converted._replace(reused=["conversion"])

    def prove(self, target: Target) -> Findings | None:
        """Measures and judges a target's conversion. Returns None for an encoder."""
        if not self.source.info.is_decoder:
            return None
        findings, converted = Findings(), partial(self.of, target)
        if "conversion" not in target.gates.skip:
            try:
                figures = _figures(self.plan, self.source, target, self.run, converted)
                judge(figures, target.gates, findings)
            except GateError as error:
                findings.fail(str(error))
        return findings

    def is_sound(self, target: Target) -> bool:
        return not ((findings := self.prove(target)) and findings.problems)


def convert(plan: Plan, source: Checkpoint, target: Target, run: Run) -> Converted:
    """Returns the source in the target's format, unquantized."""
    try:
        with (
            tempfile.TemporaryDirectory(dir=run.folder) as scratch,
            blaming_input(InputError, f"cannot convert {source.origin.label}: "),
        ):
            build = Build(source, target, plan.name, Path(scratch), Path(scratch), run)
            return BACKENDS[target.format].convert(build)
    except InputError as error:
        if not isinstance(error.__cause__, LibraryError):
            raise
        raise _with_unusual_settings(error, source, run) from error


def _with_unusual_settings(error: KilnError, source: Checkpoint, run: Run) -> KilnError:
    """Adds the source's non-default settings to an error, since the defaults are known to work."""
    ask = run.job(jobs.suspects.unusual_settings, "reading the config", paths=source.paths)
    if not (settings := ask(source.spec(run))):
        return error
    return type(error)(f"{error}\nUnlike its family's defaults, it sets {', '.join(settings)}")


def _figures(
    plan: Plan, source: Checkpoint, target: Target, run: Run, converted: Callable[[], Converted]
) -> ConversionFigures:
    """Measures the conversion once for all variants of a format that are served alike."""
    backend, serve = BACKENDS[target.format], _scored_settings(plan, target)
    layers, device = _layers_that_fit(plan, target, serve)

    def measure() -> object:
        if layers == source.info.shape.layers:
            return asdict(_measured(source, target, converted().model_path, device, serve, run))
        with tempfile.TemporaryDirectory(dir=run.folder) as scratch:
            cut = _first_layers(source, layers, Path(scratch), run)
            make_room(plan.cache_bytes([target]))
            path = convert(plan, cut, target, run).model_path
            figures = _measured(cut, target, path, device, serve, run)
        return asdict(replace(figures, source_layers=source.info.shape.layers))

    inputs = (
        (source.identity, layers, source.spec(run).compute.device),
        (backend.converter_identity(), conversion_key(target)),
        runtime_identity(target.format, device),
        (
            serve.model_dump(),
            target.serve.context,
            target.gates.text,
            target.gates.max_conversion_kl,
        ),
    )
    return ConversionFigures(**run.cached_json(inputs, measure))


def _scored_settings(plan: Plan, target: Target) -> ServeOptions:
    """Returns one request's settings, as deep as the source is scored and the target is served."""
    served = max((fit := plan.fit(target)).context, _FEWEST_TOKENS)
    context = min(served, scored_depth(plan.info, served))
    serve = ServeOptions(context=context, parallel=1, kv_cache="f16", **fit.split_settings)
    if fit.estimate.split in (None, WHOLE):
        return serve
    # The unquantized file is larger, so more of it may have to leave the GPU.
    weights = max(2 * plan.info.parameters, plan.checkpoint_bytes)
    fits = fit_here(target.format, target.device, plan.info.shape, weights, serve).fits
    return serve if fits else ServeOptions(gpu_layers="auto").with_defaults(dict(serve))


def _layers_that_fit(plan: Plan, target: Target, serve: ServeOptions) -> tuple[int, str]:
    """Returns how many unquantized layers the runtime can hold, and on which device."""
    layers, work = plan.info.shape.layers, plan.workload
    bytes_a_weight = max(2, plan.checkpoint_bytes / plan.info.parameters)
    for count in range(layers, 0, -1):
        weights = int(bytes_a_weight * min(work.outer + count * work.layer, plan.info.parameters))
        if device := plan.runtime_device(target, weights, serve):
            return count, device
        if RUNTIMES[target.format].runs_from_disk:
            return layers, "CPU"
    raise MachineError(_TOO_LARGE)


def _first_layers(source: Checkpoint, count: int, scratch: Path, run: Run) -> Checkpoint:
    """Returns the checkpoint as a model of only its first layers."""
    config = copy.deepcopy(source.config)
    text = config.get("text_config") or config
    for key, value in text.items():
        if isinstance(value, list) and len(value) == source.info.shape.layers:
            text[key] = value[:count]
        elif key in _LAYER_COUNTS:
            text[key] = count
    # The layers that reuse another's KV cache are the last ones, which are cut off.
    if text.get("num_kv_shared_layers"):
        text["num_kv_shared_layers"] = 0
    cut = replace(
        source,
        folder=linked_copy(source.folder, scratch, {"config.json": config}),
        config=config,
        fingerprint=f"{source.fingerprint} {count}",
        settings_fingerprint=f"{source.settings_fingerprint} {count}",
    )
    info = get_model_info(cut, run)
    # Gemma's small models have tables outside the layers with a part for each layer.
    if not info.saved_tensors.items() <= source.info.saved_tensors.items():
        raise MachineError(_TOO_LARGE)
    return replace(cut, info=info)


def _measured(
    source: Checkpoint, target: Target, path: Path, device: str, serve: ServeOptions, run: Run
) -> ConversionFigures:
    """Compares the runtime with the source on one long window.

    1. Score the window with the serving engine, as far as it will be served.
    2. If that is not plainly exact, find what rounding alone costs this model.
    3. If rounding does not explain it, find the settings that do.
    """
    spec, paths, gates = source.spec(run), source.paths, target.gates
    scores = ReferenceLogprobs.load(scores_for(source, gates.text, target.serve.context, run))
    what, label = "the runtime, scoring the conversion,", "Checking the unquantized conversion"
    score = run.job(score_window, what, label, fresh=True, timeout=gates.timeout * 4)
    try:
        served, context = scoring_spec(target.format, path, device, serve), serve.context or 0
        # A file that is read from the disk leaves more room than `scoring_spec` counts on.
        serving = served.serving.model_copy(update={"context": context})
        served = served.model_copy(update={"serving": serving})
        if not target.serve.context:
            limit = BACKENDS[target.format].context_limit(source.info, path, run)
            context = min(context, limit.tokens) if limit else context
        logprobs = score(served, window := scores.longest_window(context))
    except (GateError, InputError) as error:
        failure = GateError(f"the unquantized conversion does not run: {error}")
        raise _with_unusual_settings(failure, source, run) from error
    except MachineError as error:  # llama.cpp also reports a size that it cannot take in this way.
        raise _with_unusual_settings(error, source, run) from error
    layers, trim = source.info.shape.layers, _REROUTED if source.info.experts_per_token else 0
    figures = ConversionFigures(device, window.kl_by_depth(logprobs, trim), layers, layers)
    if figures.kl > EXACT_KL and not gates.max_conversion_kl:
        names = "scoring the source", "Measuring what rounding costs the source"
        rounded = run.job(jobs.suspects.rounded_logprobs, *names, paths=paths)(spec, window)
        figures.rounding_kl = max(window.kl_by_depth(rounded, trim).values())
    if (switch := source.info.shape.rope_switch) and len(window.tokens) > switch:
        figures.rope_switch = switch
    elif span := figures.first_wrong_range(gates):
        names = "scoring the source", "Finding the settings that the conversion lost"
        window = window.up_to(int(span.split()[-1]))
        find = run.job(jobs.suspects.lost_settings, *names, paths=paths)
        found = find(spec, window, logprobs[: len(window.rows)])
        figures.lost_settings, figures.unusual_settings = found
    return figures
