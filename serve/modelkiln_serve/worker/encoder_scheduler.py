"""Runs an encoder's jobs in batches, which take inputs from several requests."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.encoder import Encoder, Input
from modelkiln_serve.worker.messages import Encoded, EncoderJob, JobError, Report


@dataclass(eq=False)
class _Open:
    id: int
    inputs: list[Input]
    waiting: list[int]
    """The inputs not yet run, longest last, so that a batch needs little padding."""
    rows: dict[int, bytes] = field(default_factory=dict)
    finite: bool = True


class EncoderScheduler:
    """Jobs take turns, so a short request does not wait for the whole of a long one."""

    waiting_streams = 0

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._jobs: deque[_Open] = deque()
        self._report = Report(generates=False)
        self._width: int | None = None
        """Of a row. Known from the warm-up on."""
        self.urgent = False

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, job_id: int, job: EncoderJob) -> None:
        try:
            inputs = self._inputs(job)
        except RefusedError as error:
            self._end(JobError(job_id, 400, str(error), error.param, error.code))
        except Exception as error:
            self._end(JobError.unreadable(job_id, error))
        else:
            by_length = sorted(range(len(inputs)), key=lambda index: len(inputs[index].ids))
            self._jobs.append(_Open(job_id, inputs, by_length))

    def cancel(self, job_id: int) -> None:
        self._jobs = deque(job for job in self._jobs if job.id != job_id)

    def step(self) -> None:
        batch: list[tuple[_Open, int]] = []
        for job in self._jobs:
            while job.waiting and len(batch) < self._encoder.spec.serving.parallel:
                batch.append((job, job.waiting.pop()))
        rows = self._encoder.run([job.inputs[index] for job, index in batch])
        self._width = rows.shape[1]
        self._report.batch_sizes.append(len(batch))
        for (job, index), row in zip(batch, rows, strict=True):
            job.rows[index] = row.astype("<f4").tobytes()
            job.finite &= bool(np.isfinite(row).all())
        self._jobs.rotate(-1)
        for job in [job for job in self._jobs if not job.waiting]:
            self._end(_result(job))

    def take_report(self) -> Report:
        report, self._report = self._report, Report(generates=False)
        report.running = sum(bool(job.rows) for job in self._jobs)
        report.queued = len(self._jobs) - report.running
        self.urgent = False
        return report

    def _inputs(self, job: EncoderJob) -> list[Input]:
        if job.dimensions not in (None, self._width):
            raise RefusedError(
                f"This model's vectors have {self._width} dimensions, and the server does not "
                "shorten them. Leave dimensions out.",
                "dimensions",
                "unsupported_parameter",
            )
        if job.query is None:
            return self._encoder.text_inputs(job.inputs)
        return self._encoder.pair_inputs(job.query, list(map(str, job.inputs)))

    def _end(self, event: Encoded | JobError) -> None:
        self.cancel(event.job_id)
        self._report.events.append(event)
        self.urgent = True


def _result(job: _Open) -> Encoded | JobError:
    if not job.finite:
        return JobError(job.id, 500, "The model's output is not finite.", code="generation_failed")
    rows = [job.rows[index] for index in range(len(job.inputs))]
    return Encoded(job.id, rows, sum(len(one.ids) for one in job.inputs))
