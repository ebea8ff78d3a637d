"""Records SIGHUP, which asks the server to reload, so that it cannot end one that is starting."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def noting_hangups() -> Iterator[list[int]]:
    """Handles SIGHUP for the length of the block, and yields a list that grows with each one."""
    noted: list[int] = []
    # Only the main thread can take signals, and Windows has no SIGHUP.
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGHUP"):
        yield noted
        return
    earlier = signal.signal(signal.SIGHUP, lambda number, _: noted.append(number))
    try:
        yield noted
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_DFL if earlier is None else earlier)
