"""A progress stage that counts bytes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from pipeline.progress import Progress
from pipeline.publish.base import Sent


@contextmanager
def metered(progress: Progress, label: str, total: int) -> Iterator[Sent]:
    done, lock = 0, threading.Lock()
    with progress.stage(label) as advance:

        def sent(count: int) -> None:
            nonlocal done
            with lock:
                done += count
                advance(min(done, total), total)

        yield sent
