"""Describes a source to a job: its files, and the device that torch computes on."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from modelkiln.source import jobs
from modelkiln.source.reference import ModelInfo
from modelkiln.stages.cache import installed
from modelkiln.stages.run import Run
from modelkiln_serve.common.cores import usable_cores
from modelkiln_serve.model.settings import Format

# A CPU holds a model of this size whole, in 600 MB. A runtime decodes a larger one sooner.
_SMALL_MODEL_WEIGHTS = 150 * 10**6
# For each weight: two bytes of its own, and room for the KV cache.
_DECODING_BYTES = 2.5
_DEVICE_SETTINGS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


class Compute(NamedTuple):
    """The device that torch runs the source and the solver on."""

    device: str = "cpu"
    memory_bytes: int = 0
    """A GPU's memory, or zero for the CPU."""
    has_bfloat16: bool = False
    flops: float = 0
    """Its measured speed at matrix products, in bfloat16 if it has that."""
    cpu_flops: float = 0
    """The CPU's measured speed at matrix products, in float32."""

    @property
    def is_gpu(self) -> bool:
        return self.device != "cpu"

    def can_decode(self, info: ModelInfo) -> bool:
        """Tells whether torch should decode this source, which means holding all its weights."""
        fits_gpu = _DECODING_BYTES * info.parameters < self.memory_bytes and self.has_bfloat16
        return info.parameters < _SMALL_MODEL_WEIGHTS or fits_gpu


def find_compute(run: Run) -> Compute:
    """Resolves `--compute`. Asking torch takes seconds, so it is asked once for each boot."""
    describe = run.job(jobs.torch_device.describe, "torch")
    visible = [os.environ.get(name) for name in _DEVICE_SETTINGS]
    inputs = run.compute, installed("torch"), visible, usable_cores(), psutil.boot_time()
    return Compute(*run.cached_json(inputs, lambda: describe(run.compute)))


@dataclass(frozen=True)
class SourceSpec:
    folder: Path
    info: ModelInfo
    trust_remote_code: bool = False
    compute: Compute = Compute()  # noqa: RUF009  (it is immutable)
    can_decode: bool = True


class StandIn(NamedTuple):
    """A converted model that a runtime decodes in the place of a large source."""

    format: Format
    path: Path
    device: str
