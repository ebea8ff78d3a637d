"""Runs a process that renders chat templates and checks JSON schemas.

A request can make that work endless. Unlike a thread, a process can be killed, and its memory can
be limited.
"""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.worker.channel import Channel


def _limit_growth(allowance: int) -> None:
    """Limits the process's data segment to its present size plus `allowance` bytes, on Linux."""
    if sys.platform == "linux":
        import resource

        import psutil

        limit = psutil.Process().memory_info().data + allowance
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        if most == resource.RLIM_INFINITY or limit < most:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _outcome(job: Callable[[], Any]) -> Any:
    """Runs a job, and returns its result or a picklable exception."""
    try:
        return job()
    except RefusedError as error:
        return RefusedError(str(error), error.param, error.code)
    except (MemoryError, RecursionError):
        return RefusedError("The request is too large or too deeply nested to prepare.")
    except Exception as error:
        traceback.print_exception(error)
        return RuntimeError(f"the renderer failed with {type(error).__name__}")


def main() -> None:
    """Answers each message: the first is the memory allowance, and each later one is a job."""
    channel = Channel()
    import_module("modelkiln_serve.chat.prompt")
    while True:
        for message in channel.receive(3600):
            if isinstance(message, int):
                _limit_growth(message)
                channel.send(None)
            else:
                channel.send(_outcome(message))
            del message
