"""Runs an engine process: loads one model, checks that it answers, then steps it for ever."""

import os
import time
import traceback
from dataclasses import replace

from modelkiln_serve.common.errors import GateError, KilnError
from modelkiln_serve.engines import load_encoder, load_engine
from modelkiln_serve.engines.base import ChatFormat, ImagePrompt, Sampling
from modelkiln_serve.model.spec import ModelSpec
from modelkiln_serve.model.task import TASKS
from modelkiln_serve.worker.channel import Channel
from modelkiln_serve.worker.encoder_scheduler import EncoderScheduler
from modelkiln_serve.worker.intake import Intake
from modelkiln_serve.worker.messages import (
    Cancel,
    Crashed,
    EncoderRequest,
    EngineRequest,
    LoadModel,
    Ready,
    RequestError,
)
from modelkiln_serve.worker.pinning import pinned, require_unchanged
from modelkiln_serve.worker.scheduler import Scheduler

HEARTBEAT_SECONDS = 0.25
_WARM_UP = EngineRequest(["Hello"], Sampling(temperature=0, ignore_eos=True), max_tokens=2)


def serve(channel: Channel, load: LoadModel) -> None:
    """Loads the model, then loops: takes requests, runs one step, and reports to the front."""
    spec, stamp = pinned(load.spec, load.stamp)
    scheduler, chat_format = start(spec, load.threads, load.speculate)
    warm_up(scheduler)
    require_unchanged(spec, stamp)
    channel.send(Ready(chat_format, spec.digest, stamp))
    reported, intake = time.monotonic(), _intake_for(scheduler, load, channel)
    while True:
        for message in channel.receive(0 if scheduler.busy else HEARTBEAT_SECONDS):
            if isinstance(message, Cancel):
                intake.cancel(message.request_id)
            else:
                intake.submit(message.request_id, message.request)
        if isinstance(intake, Intake):
            intake.hand_over()
        if scheduler.busy:
            scheduler.step()
        interval = report_interval(scheduler.waiting_streams, load.stream_interval)
        if scheduler.urgent or time.monotonic() - reported >= interval:
            channel.send(scheduler.take_update())
            reported = time.monotonic()


def _intake_for(
    scheduler: Scheduler | EncoderScheduler, load: LoadModel, channel: Channel
) -> Intake | EncoderScheduler:
    """Returns what takes new requests. An encoder's scheduler takes them itself."""
    if isinstance(scheduler, EncoderScheduler):
        return scheduler
    return Intake(scheduler, load.prepare_timeout, channel.wake)


def report_interval(streams: int, stream_interval: float) -> float:
    """Returns how many seconds to gather tokens before they are sent to the front.

    Each chunk wakes the front, which takes a core from the engine and stalls all its threads. So
    the interval grows with the number of streams.
    """
    if streams == 0:
        return HEARTBEAT_SECONDS
    return min(HEARTBEAT_SECONDS, stream_interval * max(1, streams / 4))


def start(
    spec: ModelSpec, threads: int | None, speculate: bool = False
) -> tuple[Scheduler | EncoderScheduler, ChatFormat]:
    """Loads the model, and queues the warm-up request."""
    if TASKS[spec.task].is_encoder:
        encoding = EncoderScheduler(load_encoder(spec, threads))
        encoding.submit(-1, EncoderRequest(["Hello"], "Hello" if spec.task == "rerank" else None))
        return encoding, ChatFormat(None)
    engine = load_engine(spec, threads)
    # The number of drafts depends on measured step times, so speculation is not repeatable.
    if speculate and not spec.repeatable:
        engine.speculate()
    scheduler = Scheduler(engine, spec.serving, spec.shares_cache)
    request = _WARM_UP
    if spec.task == "vision":
        from modelkiln_serve.engines.pixels import blank_image

        # A model that cuts images into tiles makes few of a wide one.
        request = replace(
            request, prompts=[ImagePrompt(["Hello", "Hello"], [blank_image(224, 56)])]
        )
    scheduler.submit(-1, request)
    return scheduler, engine.tokenizer.chat_format


def warm_up(scheduler: Scheduler | EncoderScheduler) -> None:
    """Runs the queued warm-up request, and raises GateError if it fails."""
    while scheduler.busy:
        scheduler.step()
    for event in scheduler.take_update().events:
        if isinstance(event, RequestError):
            raise GateError(f"the model loaded, but produced no token or vector. {event.message}")


def main() -> None:
    """Waits for the `LoadModel` message and serves it. Any error is sent as `Crashed`."""
    channel = Channel()
    try:
        while not (messages := channel.receive(HEARTBEAT_SECONDS)):
            pass
        serve(channel, messages[0])
    except KilnError as error:
        channel.send(Crashed(str(error)))
    except Exception as error:
        traceback.print_exc()
        channel.send(Crashed(f"{type(error).__name__}: {' '.join(str(error).split())[-1000:]}"))
    # A broken runtime can hang in its destructors.
    os._exit(1)
