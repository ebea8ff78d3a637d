"""Gives llama.cpp as many threads as there are cores really free.

Its threads meet after every operation. If one shares its core with another program, all wait
for it hundreds of times a token, and decoding is many times slower than with one thread fewer.
"""

import os
import time
from collections.abc import Callable

import psutil

# The system counts idle time in ticks of 10 ms.
_SAMPLE_SECONDS = 0.1
# A core that is never idle may still be ours to take, from a program of lower priority.
# Trying it costs one sample, which a slow step can stretch, so the wait grows with that.
_SAMPLES_BETWEEN_TRIES, _LONGEST_WAIT_SECONDS = 40, 60


def available_seconds() -> float:
    """Returns the CPU time that this process has had, plus the time that its CPUs stood idle."""
    cpus = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cpus))
    own = (times for index, times in enumerate(cpus) if index in allowed)
    return time.process_time() + float(sum(t.idle + getattr(t, "iowait", 0) for t in own))


class ThreadCount:
    def __init__(
        self,
        most: int,
        clock: Callable[[], float] = time.monotonic,
        available: Callable[[], float] = available_seconds,
    ) -> None:
        self._most, self._clock, self._available = most, clock, available
        self._count = self._count_before = most
        self._sampled_at = self._next_try = clock()
        self._had = available()

    def resume(self) -> None:
        """Ends a time without work. What kept the cores busy then may well be over.

        An agent's tool, for one, ends just before the next request.
        """
        if sample := self._sample():
            count = max(self._count, self._count_before, sample[0])
            self._count = self._count_before = min(self._most, count)

    def now(self, reads_prompt: bool = False) -> int:
        """Returns the count for the next step."""
        if sample := self._sample():
            self._follow(*sample)
        # A prompt's step is long, and comes when the front has just been busy with its request.
        return max(self._count, self._count_before) if reads_prompt else self._count

    def _sample(self) -> tuple[int, float] | None:
        """Returns the cores that were free since the last sample, and its age, if it is due."""
        if self._most == 1 or (now := self._clock()) - self._sampled_at < _SAMPLE_SECONDS:
            return None
        had, seconds = self._available(), now - self._sampled_at
        free = round((had - self._had) / seconds)
        self._sampled_at, self._had = now, had
        return free, seconds

    def _follow(self, free: int, seconds: float) -> None:
        self._count_before, now = self._count, self._sampled_at
        if free == self._count and now > self._next_try:
            free += 1
        if (count := max(1, min(self._most, free))) != self._count:
            wait = min(_SAMPLES_BETWEEN_TRIES * seconds, _LONGEST_WAIT_SECONDS)
            self._count, self._next_try = count, now + wait
