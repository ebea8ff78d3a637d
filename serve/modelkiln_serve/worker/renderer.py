"""A process for work that a request can make endless: chat templates, and checking schemas.

Unlike a thread, it can be killed, and its memory can be limited.
"""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from typing import Any

from modelkiln_serve.engines.base import RefusedError
from modelkiln_serve.worker.channel import Channel


def _limit_growth(allowance: int) -> None:
    if sys.platform == "linux":
        import resource

        import psutil

        limit = psutil.Process().memory_info().data + allowance
        _, most = resource.getrlimit(resource.RLIMIT_DATA)
        if most == resource.RLIM_INFINITY or limit < most:
            resource.setrlimit(resource.RLIMIT_DATA, (limit, most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _outcome(job: Callable[[], Any]) -> Any:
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
    """The first message is its memory allowance, and each later one a job. It answers each."""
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
