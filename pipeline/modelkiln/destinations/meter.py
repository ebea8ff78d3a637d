"""A progress stage that counts bytes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from modelkiln.common.progress import Progress
from modelkiln.destinations.base import Sent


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
