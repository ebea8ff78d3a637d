"""Runs an encoder's requests in batches, which take inputs from several requests."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.engines.encoder import Encoder, Input, unit_length
from modelkiln_serve.worker.messages import Encoded, EncoderRequest, EngineUpdate, RequestError


@dataclass(eq=False)
class _OpenRequest:
    """A request whose inputs have not all been run yet."""

    id: int
    inputs: list[Input]
    waiting: list[int]
    """The indices of the inputs not yet run, longest last, so that a batch needs little padding."""
    dimensions: int | None
    rows: dict[int, bytes] = field(default_factory=dict)
    finite: bool = True


class EncoderScheduler:
    """Batches the inputs of embedding and rerank requests.

    Requests take turns, so a short one does not wait for the whole of a long one.
    """

    waiting_streams = 0

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._requests: deque[_OpenRequest] = deque()
        self._update = EngineUpdate(generates=False)
        self._width: int | None = None
        """The length of an output row, which is known from the warm-up on."""
        self.urgent = False

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def submit(self, request_id: int, request: EncoderRequest) -> None:
        try:
            inputs = self._inputs(request)
        except RefusedError as error:
            self._end(RequestError(request_id, 400, str(error), error.param, error.code))
        except Exception as error:
            self._end(RequestError.unreadable(request_id, error))
        else:
            by_length = sorted(range(len(inputs)), key=lambda index: len(inputs[index].ids))
            self._requests.append(_OpenRequest(request_id, inputs, by_length, request.dimensions))

    def cancel(self, request_id: int) -> None:
        self._requests = deque(request for request in self._requests if request.id != request_id)

    def step(self) -> None:
        batch: list[tuple[_OpenRequest, int]] = []
        for request in self._requests:
            while request.waiting and len(batch) < self._encoder.spec.serving.parallel:
                batch.append((request, request.waiting.pop()))
        rows = self._encoder.run([request.inputs[index] for request, index in batch])
        self._width = rows.shape[1]
        self._update.batch_sizes.append(len(batch))
        for (request, index), row in zip(batch, rows, strict=True):
            if request.dimensions not in (None, len(row)):
                row = row[: request.dimensions]
                row = unit_length(row) if self._encoder.spec.serving.normalize else row
            request.rows[index] = row.astype("<f4").tobytes()
            request.finite &= bool(np.isfinite(row).all())
        self._requests.rotate(-1)
        for request in [request for request in self._requests if not request.waiting]:
            self._end(_result(request))

    def take_update(self) -> EngineUpdate:
        update, self._update = self._update, EngineUpdate(generates=False)
        update.running = sum(bool(request.rows) for request in self._requests)
        update.queued = len(self._requests) - update.running
        self.urgent = False
        return update

    def _inputs(self, request: EncoderRequest) -> list[Input]:
        asked, shortens = request.dimensions, self._encoder.steps.matryoshka
        if (
            asked
            and self._width
            and (asked > self._width or (asked < self._width and not shortens))
        ):
            remedy = (
                "Ask for that or fewer."
                if shortens
                else "It was not trained to give fewer. Leave dimensions out."
            )
            raise RefusedError(
                f"This model's vectors have {self._width} dimensions. {remedy}",
                "dimensions",
                "unsupported_parameter",
            )
        if request.query is None:
            return self._encoder.text_inputs(request.inputs, request.prompt_name)
        documents = list(map(str, request.inputs))
        return self._encoder.pair_inputs(request.query, documents, request.max_document_tokens)

    def _end(self, event: Encoded | RequestError) -> None:
        self.cancel(event.request_id)
        self._update.events.append(event)
        self.urgent = True


def _result(request: _OpenRequest) -> Encoded | RequestError:
    if not request.finite:
        return RequestError(
            request.id, 500, "The model's output is not finite.", code="generation_failed"
        )
    rows = [request.rows[index] for index in range(len(request.inputs))]
    return Encoded(request.id, rows, sum(len(one.ids) for one in request.inputs))
