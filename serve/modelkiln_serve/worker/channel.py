"""Connects a child process to the HTTP front. The child exits when the connection closes."""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from modelkiln_serve.worker.messages import Unframer, frame

_PR_SET_PDEATHSIG = 1


class Channel:
    """Exchanges pickled messages with the front over standard input and output."""

    def __init__(self) -> None:
        # Native libraries print to standard output; that must not get between the messages.
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)
        self._chunks: SimpleQueue[bytes] = SimpleQueue()
        self._unframer = Unframer()
        # Ctrl-C and service managers signal the whole group, and the front drains first.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        if sys.platform == "linux":
            # Works even when a hung native call holds the GIL, which would stall the reader.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        while chunk := os.read(0, 2**20):
            self._chunks.put(chunk)
        os._exit(0)

    def receive(self, timeout: float) -> list[Any]:
        """Returns the messages that have arrived, after waiting at most `timeout` seconds."""
        messages = []
        if timeout:
            with suppress(Empty):
                messages += self._unframer.feed(self._chunks.get(timeout=timeout))
        while not self._chunks.empty():
            messages += self._unframer.feed(self._chunks.get())
        return messages

    def wake(self) -> None:
        """Ends the wait in `receive`, from any thread."""
        self._chunks.put(b"")

    def send(self, message: object) -> None:
        try:
            self._output.write(frame(message))
            self._output.flush()
        except BrokenPipeError:
            os._exit(0)
