"""Holds what an export will do, and estimates the time, disk and memory that it takes."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from modelkiln.cases.model import CaseSet
from modelkiln.common.devices import fit_here, has_device, real_device
from modelkiln.flow.method import (
    Method,
    MethodName,
    choose_method,
    eight_bit_target,
    sampled_tokens,
)
from modelkiln.formats import BACKENDS, RUNTIMES
from modelkiln.quantize.cost import Cost, Workload
from modelkiln.recipe.accuracy import FULL_BITS
from modelkiln.recipe.keys import AUTO
from modelkiln.recipe.model import Target
from modelkiln.reports.report import ArtifactReport
from modelkiln.source.reference import ModelInfo
from modelkiln.source.resolve import Source
from modelkiln.source.spec import Compute
from modelkiln.source.stages import scored_depth
from modelkiln_serve.engines.memory import Fit
from modelkiln_serve.model.manifest import ArtifactId
from modelkiln_serve.model.settings import ServeOptions

# Tokenizer files, the graph's XML and the reference results.
_SMALL_FILES_BYTES = 20 * 10**6
_LIBRARIES_BYTES = 1100 * 10**6
# One tensor at a time is widened to float32, and its result is held beside it.
_WORKING_BYTES_A_WEIGHT = 10
# Converting, stock quantizing and hashing one weight take as long as this many CPU operations.
_STOCK_FLOPS_A_WEIGHT = 8000
# The time to start each target's runtimes and server, and to import torch and the converters once.
_START_UP_SECONDS, _IMPORT_SECONDS = 25, 35
# The tokens in `quality`'s short windows, in the prompts and replies of `smoke`, `behaviour` and
# `tasks`, and in the source's own prompts and replies.
_SCORED_TOKENS, _DECODED_TOKENS, _SOURCE_DECODED_TOKENS = 1800, 9000, 8000
# The mixes that the search for a KL budget is expected to solve.
_KL_TRIALS = 3
_LEAST_SERVING = ServeOptions(context=512, parallel=1)
# Each step reads all the weights, so an unquantized model is quick enough only in a batch.
_BATCHED_SERVING = ServeOptions(context=512, parallel=8, kv_cache="f16")


class StandInChoice(NamedTuple):
    """The conversion that writes a large source's text, and where it runs."""

    is_quantized: bool
    """Whether it has 8 bits, where the unquantized one does not fit."""
    device: str


@dataclass(frozen=True)
class Plan:
    """An export's targets, and the estimates of what each takes."""

    name: str
    source: Source
    info: ModelInfo
    targets: list[Target]
    """The targets, with every unset key resolved."""
    cases: dict[str, CaseSet]
    """The user's cases, by variant."""
    keep: int | None
    compute: Compute
    ladders: list[list[str]] = field(default_factory=list)
    """The variants of each ladder's rungs."""
    notes: list[str] = field(default_factory=list)
    """Why a ladder lacks one of its usual rungs."""

    def is_rung(self, target: Target) -> bool:
        return any(target.variant_name in rungs for rungs in self.ladders)

    def id_of(self, target: Target) -> ArtifactId:
        return ArtifactId(name=self.name, variant=target.variant_name, format=target.format)

    def stub(self, target: Target, **known: object) -> ArtifactReport:
        """Makes the report of a target that has no artifact."""
        return stub_report(self.name, target, **known)

    def fit(self, target: Target) -> Fit:
        weights = BACKENDS[target.format].estimate_bytes(target, self.info)
        return fit_here(target.format, target.device, self.info.shape, weights, target.serve)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of the source's weights, by its headers or else by its config."""
        if self.source.tensors:
            return sum(tensor.size for tensor in self.source.tensors)
        stated = self.source.config.get("dtype") or self.source.config.get("torch_dtype")
        return self.info.parameters * (2 if "16" in str(stated) else 4)

    @property
    def download_bytes(self) -> int:
        files = self.source.weight_files
        absent = sum(not self.source.origin.is_local(name) for name in files)
        return self.checkpoint_bytes * absent // len(files)

    def artifact_bytes(self, target: Target) -> int:
        return BACKENDS[target.format].estimate_bytes(target, self.info) + _SMALL_FILES_BYTES

    @property
    def output_bytes(self) -> int:
        return sum(map(self.artifact_bytes, self.targets))

    @cached_property
    def workload(self) -> Workload:
        return Workload.of(self.info)

    def method(self, target: Target) -> Method:
        """Chooses a target's method as if it were alone, so that others do not change its bytes."""

        def seconds(name: MethodName, tokens: int) -> float:
            return self._cost_alone(target, name, tokens).seconds

        best_stock = BACKENDS[target.format].best_stock_method(target, self.info)
        bits = BACKENDS[target.format].quants.get(target.quant, 0)
        return choose_method(target, self.info, bits, best_stock, seconds)

    def runtime_device(
        self, target: Target, weight_bytes: int, serve: ServeOptions = _LEAST_SERVING
    ) -> str | None:
        """Returns the device on which the build can run such a file: a GPU if one holds it."""
        format, shape = target.format, self.info.shape
        serve = serve.model_copy(update={"context": min(serve.context or 1, shape.max_context)})
        for device in (target.device, *["GPU"] * self.compute.is_gpu, "CPU"):
            if has_device(format, device):
                device = RUNTIMES[format].logits_device(real_device(format, device))
                if fit_here(format, device, shape, weight_bytes, serve).fits:
                    return device
        return None

    @property
    def needs_stand_in(self) -> bool:
        """Tells whether the source is too large for torch to decode."""
        return self.info.is_decoder and not self.compute.can_decode(self.info)

    def eight_bit_bytes(self, target: Target) -> int:
        eight_bits = eight_bit_target(target, self.info)
        return BACKENDS[target.format].estimate_bytes(eight_bits, self.info)

    def is_wide(self, target: Target) -> bool:
        """Tells whether it has 8 bits or more, by its label or because its types fall back."""
        backend = BACKENDS[target.format]
        is_as_large = backend.estimate_bytes(target, self.info) >= self.eight_bit_bytes(target)
        return is_as_large or backend.quants.get(target.quant, 0) >= FULL_BITS

    def stand_in(self, target: Target) -> StandInChoice | None:
        """Chooses the conversion that answers for the source in this target's gates, if any fits.

        The unquantized one comes first, unless only the 8-bit one fits a GPU. A wide target never
        gets the 8-bit one, since it would then be compared with itself.
        """
        own = BACKENDS[target.format].estimate_bytes(target, self.info)
        floats = max(2 * self.info.parameters, self.checkpoint_bytes, own)
        choices = []
        if device := self.runtime_device(target, floats + _LIBRARIES_BYTES, _BATCHED_SERVING):
            choices.append(StandInChoice(False, device))
        device = self.runtime_device(target, self.eight_bit_bytes(target))
        if device and not self.is_wide(target):
            choices.append(StandInChoice(True, device))
        return min(choices, key=lambda choice: choice.device == "CPU", default=None)

    def _calibration_key(self, target: Target) -> object:
        """Returns all that decides a target's Hessians or its importance matrix."""
        method, options = self.method(target), target.calibration
        author = (target.format, target.pre_tokenizer) if self._samples_at_8_bits(target) else None
        return method.name, options.text, method.tokens, options.seed, author

    @cached_property
    def _by_calibration(self) -> dict[object, list[Target]]:
        groups: dict[object, list[Target]] = {}
        for target in self.targets:
            groups.setdefault(self._calibration_key(target), []).append(target)
        return groups

    def _calibrating_alike(self, target: Target) -> list[Target]:
        return self._by_calibration.get(self._calibration_key(target), [target])

    def solved_with(self, target: Target) -> list[Target]:
        """Returns the targets that one pass of the solver serves, this one among them."""
        if target.quant == AUTO or self.method(target).solver == "never":
            return [target]
        return [each for each in self._calibrating_alike(target) if each.quant != AUTO]

    def calibration_cost(self, target: Target) -> Cost:
        """Estimates the cost of calibrating. Work shared with earlier targets takes no time."""
        method, work, compute = self.method(target), self.workload, self.compute
        cost = self._cost_alone(target, method.name, method.tokens)
        if self._calibrating_alike(target)[0] is target or method.name == "nncf":
            return cost
        if method.name != "solver":
            return cost._replace(seconds=0)
        shared = work.weighing_seconds(method.tokens, compute)
        if self.solved_with(target)[0] is not target:
            shared += work.pass_seconds(method.tokens, compute.flops)
        shared += self._runtime_seconds(sampled_tokens(target, method.tokens))
        return cost._replace(seconds=cost.seconds - shared)

    def _cost_alone(self, target: Target, name: MethodName, tokens: int) -> Cost:
        work, compute = self.workload, self.compute
        if name == "solver":
            mixes = _KL_TRIALS if target.max_kl else int(target.quant == AUTO)
            cost = work.solver(tokens, compute, mixes)
        else:
            cost = work.imatrix(tokens, compute) if tokens else Cost()
        sampled = self._runtime_seconds(sampled_tokens(target, tokens))
        return cost._replace(seconds=cost.seconds + sampled)

    def _runtime_seconds(self, tokens: int) -> float:
        return self.workload.pass_seconds(tokens, self.compute.cpu_flops)

    def seconds(self, target: Target) -> float:
        """Estimates what a target adds to a cold export with every gate, without the download.

        Work that targets share counts for the first of them, so the sum is the whole export's time.
        """
        compute, depth = self.compute, scored_depth(self.info, target.serve.context)
        earlier = self.targets[: self.targets.index(target)]
        # Both `conversion` and `quality` read the deep window.
        proven = 0 if any(each.format == target.format for each in earlier) else depth
        gates = self._runtime_seconds(_SCORED_TOKENS + depth + proven + _DECODED_TOKENS)
        stock = _STOCK_FLOPS_A_WEIGHT * self.info.parameters / compute.cpu_flops
        own = _START_UP_SECONDS + stock + gates + self.calibration_cost(target).seconds
        if earlier:
            return own
        exact_flops = compute.flops / 4 if compute.is_gpu else compute.cpu_flops
        source = self.workload.pass_seconds(_SCORED_TOKENS + depth, exact_flops)
        return own + _IMPORT_SECONDS + source + self._runtime_seconds(_SOURCE_DECODED_TOKENS)

    def _samples_at_8_bits(self, target: Target) -> bool:
        """Tells whether an 8-bit conversion writes a part of its calibration text."""
        return self.needs_stand_in and bool(sampled_tokens(target, self.method(target).tokens))

    def _temporary_bytes(self, target: Target) -> int:
        """Estimates the peak of temporary disk use, beside the conversion and the final files."""
        choice = self.stand_in(target) if self.needs_stand_in else None
        samples, stand_in = self._samples_at_8_bits(target), 0
        if samples or (choice and choice.is_quantized):
            # It is gone before the target's own files come, unless another target's pass has
            # written those, or the stock file has been measured before the text is sampled.
            is_late = self.solved_with(target)[0] is not target
            is_late |= samples and self.method(target).solver == "if_far"
            stand_in = self.eight_bit_bytes(target) - (not is_late) * self.artifact_bytes(target)
        scratch = BACKENDS[target.format].scratch_bytes(target, self.info)
        return max(self.calibration_cost(target).disk_bytes, scratch, stand_in)

    def cache_bytes(self, targets: list[Target]) -> int:
        """Adds up the conversions, a rewritten source, the artifacts and the temporary files."""
        copies = len({target.format for target in targets}) + self.source.is_rewritten
        temporary = max(map(self._temporary_bytes, targets), default=0)
        return copies * self.checkpoint_bytes + sum(map(self.artifact_bytes, targets)) + temporary

    @property
    def peak_disk_bytes(self) -> int:
        """The most that the cache and the repository take together, if they share a disk."""
        freed = min(min(self._temporary_bytes(t), self.artifact_bytes(t)) for t in self.targets)
        return self.cache_bytes(self.targets) + self.output_bytes - freed

    def compute_memory(self, target: Target) -> int:
        """Estimates the peak memory of the source and the solver on torch's device."""
        source = self.workload.source_memory(scored_depth(self.info, target.serve.context))
        whole = 4 * self.info.parameters * self.compute.can_decode(self.info)
        decoding = 0 if self.compute.is_gpu else whole
        return max(source + decoding, self.calibration_cost(target).memory_bytes)

    def _holds_checkpoint(self) -> bool:
        """Tells whether a step holds the whole model, as merging and unpickling do."""
        return bool(self.source.adapter) or self.source.weight_files[0].endswith(".bin")

    def least_memory(self, target: Target) -> int:
        """Estimates the peak memory without mapped files, which the system can read again."""
        method, work = self.method(target), self.workload
        steps = [
            8 * work.layer if self.compute.is_gpu else self.compute_memory(target),
            _WORKING_BYTES_A_WEIGHT * work.largest,
            self.checkpoint_bytes * self._holds_checkpoint(),
            # A runtime reads all of a file's weights for each token.
            self.artifact_bytes(target) * (method.solver == "if_far" or self.needs_stand_in),
            self.eight_bit_bytes(target) if self._samples_at_8_bits(target) else 0,
        ]
        return _LIBRARIES_BYTES + max(steps)

    def export_memory(self, target: Target) -> int:
        """Estimates the peak memory with mapped files, up to the device's gates."""
        return self.least_memory(target) + self.checkpoint_bytes * (not self._holds_checkpoint())

    def proving_memory(self, target: Target) -> tuple[int, int]:
        """Estimates the host memory of the device's gates: the least, and with `serve` grown."""
        fit, serve = self.fit(target), target.serve
        sizes = fit.estimate.total(serve.context or 1, serve.parallel or 1), fit.total_bytes
        least, full = sizes if fit.estimate.device == "CPU" else (fit.estimate.weights,) * 2
        return _LIBRARIES_BYTES + least, _LIBRARIES_BYTES + full


def stub_report(name: str, target: Target, **known: object) -> ArtifactReport:
    return ArtifactReport.model_validate(
        {"name": name, "variant": target.variant_name, "path": None}
        | {"served_name": f"{name}:{target.variant_name}"}
        | target.model_dump(include={"format", "quant", "device"})
        | known
    )
