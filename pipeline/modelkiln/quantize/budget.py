"""Chooses a precision for each tensor, so that the most loss is saved for the bytes spent."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple


class Candidate(NamedTuple):
    size: int
    loss: float
    """The KL divergence that this choice is expected to add."""
    type: str


Candidates = Mapping[str, list[Candidate]]
"""For each tensor, what it could be."""
Allocation = dict[str, Candidate]


def total_size(allocation: Allocation) -> int:
    return sum(candidate.size for candidate in allocation.values())


def total_loss(allocation: Allocation) -> float:
    return sum(candidate.loss for candidate in allocation.values())


def _climb(
    candidates: Candidates, allocation: Allocation, fits: Callable[[int], bool]
) -> Iterator[Allocation]:
    """Ever larger allocations, each by the upgrade that fits and saves the most loss for a byte."""
    allocation, size = dict(allocation), total_size(allocation)

    def upgrades(name: str) -> list[tuple[float, str, Candidate]]:
        now = allocation[name]
        better = (o for o in candidates[name] if o.loss < now.loss and o.size > now.size)
        return sorted(((now.loss - o.loss) / (o.size - now.size), name, o) for o in better)

    waiting = {name: upgrades(name) for name in candidates}
    yield dict(allocation)
    while any(waiting.values()):
        _, name, candidate = max(steps[-1] for steps in waiting.values() if steps)
        waiting[name].pop()
        if fits(larger := size + candidate.size - allocation[name].size):
            allocation[name], size = candidate, larger
            waiting[name] = upgrades(name)
            yield dict(allocation)


def _smallest(candidates: Candidates) -> Allocation:
    return {name: min(options) for name, options in candidates.items()}


def most_accurate(candidates: Candidates, max_size: int) -> Allocation:
    """The smallest allocation must fit."""

    def filled(start: Allocation) -> Allocation:
        for allocation in _climb(candidates, start, lambda size: size <= max_size):
            start = allocation
        return start

    # One upgrade can be a large part of the budget (an embedding's, above all), and worth
    # undoing many small ones for. So each candidate of the largest tensor gets its own try.
    smallest = _smallest(candidates)
    largest = max(smallest, key=lambda name: smallest[name].size)
    starts = (smallest | {largest: candidate} for candidate in candidates[largest])
    return min((filled(s) for s in starts if total_size(s) <= max_size), key=total_loss)


def smallest_within(
    candidates: Candidates, max_loss: float, max_size: int | None = None
) -> Allocation:
    """The smallest allocation that should lose no more; failing that, the most accurate."""
    low = total_size(_smallest(candidates))
    high = max_size or sum(max(options).size for options in candidates.values())
    best = most_accurate(candidates, high)
    while total_loss(best) <= max_loss and high - low > max(1, low // 500):
        allocation = most_accurate(candidates, middle := (low + high) // 2)
        if total_loss(allocation) <= max_loss:
            best, high = allocation, middle
        else:
            low = middle
    return _smallest(candidates) if total_loss(_smallest(candidates)) <= max_loss else best
