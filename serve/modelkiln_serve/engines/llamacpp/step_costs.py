"""Chooses how many drafted tokens a step checks, from what steps have cost on this machine."""

import math
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from modelkiln_serve.engines.llamacpp.drafting import MAX_DRAFT, Guess

Key = TypeVar("Key")

# Until a size is measured, a step is taken to cost as much as its rows and this many more.
_FIXED_ROWS = 1
_KEPT_TIMES = 5
# A size may have looked slow only because the machine was busy. So one that is out of use is tried
# again after a wait, in steps, which doubles each time.
_FIRST_WAIT, _LONGEST_WAIT = 16, 1024
# A draft must promise this gain, so that noise in the times cannot make free chat slower.
_MARGIN = 1.03


@dataclass
class _Timings:
    """The recent times of steps of one size."""

    last_step: int
    wait: int = _FIRST_WAIT
    seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_KEPT_TIMES))


class StepCosts:
    """Times steps by their rows. Kernels take rows in tiles, so 4 can cost less than 3."""

    def __init__(self) -> None:
        self._sizes: dict[int, _Timings] = {}
        self._steps = 0

    def record(self, rows: int, seconds: float) -> None:
        self._steps += 1
        size = self._sizes.setdefault(rows, _Timings(self._steps))
        is_in_use = self._steps - size.last_step <= _FIRST_WAIT
        size.wait = _FIRST_WAIT if is_in_use else min(2 * size.wait, _LONGEST_WAIT)
        size.last_step = self._steps
        size.seconds.append(seconds)

    def seconds(self, rows: int) -> float:
        """Returns the least of a size's recent times, since noise only adds.

        A size that is new, or due to be tried again, is estimated from the nearest of the others.
        """
        own = self._sizes.get(rows)
        measured = min(own.seconds) if own else math.inf
        if own and self._is_fresh(own):
            return measured
        fresh = (size for size, timings in self._sizes.items() if self._is_fresh(timings))
        if (nearest := min(fresh, key=lambda size: abs(size - rows), default=None)) is None:
            return rows + _FIXED_ROWS
        return min(measured, self.seconds(nearest) * (rows + _FIXED_ROWS) / (nearest + _FIXED_ROWS))

    def _is_fresh(self, size: _Timings) -> bool:
        return self._steps - size.last_step <= size.wait

    def drafts(self, guesses: Mapping[Key, list[Guess]]) -> dict[Key, list[int]]:
        """Chooses the likeliest guesses, as many as give the most tokens a second."""
        ranked = [(guess.chance, key) for key, own in guesses.items() for guess in own]
        ranked.sort(key=lambda pair: -pair[0])
        rows, count = len(guesses), 0
        tokens, best = float(rows), _MARGIN * rows / self.seconds(rows)
        for added, (chance, _) in enumerate(ranked[:MAX_DRAFT], 1):
            tokens += chance
            if (speed := tokens / self.seconds(rows + added)) > best:
                best, count = speed, added
        lengths = Counter(key for _, key in ranked[:count])
        return {key: [guess.token for guess in guesses[key][:n]] for key, n in lengths.items()}
