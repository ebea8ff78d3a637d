"""Chooses how many drafted tokens a step checks, from what steps have cost on this machine."""

from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from typing import TypeVar

from modelkiln_serve.engines.llamacpp.drafting import MAX_DRAFT, Guess

Key = TypeVar("Key")

# Until a size is measured, a step is taken to cost as much as its rows and this many more.
_FIXED_ROWS = 1
_KEPT_TIMES = 5
# A size that looked slow once is tried again after so many steps.
_FRESH_STEPS = 1000
# A draft must promise this gain, so that noise in the times cannot make free chat slower.
_MARGIN = 1.03


class StepCosts:
    """Times steps by their rows. Kernels take rows in tiles, so 4 can cost less than 3."""

    def __init__(self) -> None:
        self._times: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT_TIMES))
        self._last_step: dict[int, int] = {}
        self._steps = 0

    def record(self, rows: int, seconds: float) -> None:
        self._steps += 1
        self._times[rows].append(seconds)
        self._last_step[rows] = self._steps
        for size, step in list(self._last_step.items()):
            if self._steps - step > _FRESH_STEPS:
                del self._times[size], self._last_step[size]

    def seconds(self, rows: int) -> float:
        """Returns the least of the recent times, since noise only adds."""
        if rows in self._times:
            return min(self._times[rows])
        nearest = min(self._times, key=lambda size: abs(size - rows), default=None)
        if nearest is None:
            return rows + _FIXED_ROWS
        return min(self._times[nearest]) * (rows + _FIXED_ROWS) / (nearest + _FIXED_ROWS)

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
