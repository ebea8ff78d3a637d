"""Chooses a precision for each tensor, so that the most loss is saved for the bytes spent."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

# The trade between speed and accuracy: a 1% slower step must lower the KL by this many percent.
_PRICE_OF_TIME = 0.5


class Candidate(NamedTuple):
    size: int
    loss: float
    """The KL divergence that this choice is expected to add."""
    type: str
    time: float = 0
    """The time that this choice adds to a batched decoding step."""


Candidates = Mapping[str, list[Candidate]]
"""The types that each tensor could have, by the tensor's name."""
Allocation = dict[str, Candidate]


def total_size(allocation: Allocation) -> int:
    return sum(candidate.size for candidate in allocation.values())


def total_loss(allocation: Allocation) -> float:
    return sum(candidate.loss for candidate in allocation.values())


def _greedy_upgrades(
    candidates: Candidates, allocation: Allocation, fits: Callable[[int], bool]
) -> Iterator[Allocation]:
    """Yields ever larger allocations, by a greedy search from `allocation`.

    Each step takes, of the upgrades that fit, the one that saves the most loss per byte.
    """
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
    """Searches for the allocation of least loss within `max_size`. The smallest one must fit."""

    def filled(start: Allocation) -> Allocation:
        for allocation in _greedy_upgrades(candidates, start, lambda size: size <= max_size):
            start = allocation
        return start

    # One upgrade, above all the embedding's, can take much of the budget and still beat many small
    # ones. A greedy search would miss that, so start one from each candidate of the largest tensor.
    smallest = _smallest(candidates)
    largest = max(smallest, key=lambda name: smallest[name].size)
    starts = (smallest | {largest: candidate} for candidate in candidates[largest])
    return min((filled(s) for s in starts if total_size(s) <= max_size), key=total_loss)


def _time_priced(candidates: Candidates, max_size: int, loss: float) -> Allocation:
    """Searches like `most_accurate`, with each candidate's time added to its loss.

    `loss` is about what the result will lose, and sets the rate at which time is converted.
    """
    quickest = sum(min(each.time for each in options) for options in candidates.values())
    price = _PRICE_OF_TIME * loss / quickest if quickest else 0
    priced = {
        name: {each._replace(loss=each.loss + price * each.time): each for each in options}
        for name, options in candidates.items()
    }
    chosen = most_accurate({name: list(options) for name, options in priced.items()}, max_size)
    return {name: priced[name][candidate] for name, candidate in chosen.items()}


def best_within(candidates: Candidates, max_size: int) -> Allocation:
    """Returns the most accurate allocation that fits, avoiding slow types that gain little."""
    return _time_priced(candidates, max_size, total_loss(most_accurate(candidates, max_size)))


def smallest_within(
    candidates: Candidates, max_loss: float, max_size: int | None = None
) -> Allocation:
    """Bisects for the smallest allocation whose expected loss is at most `max_loss`.

    If there is none, it returns the most accurate one that fits.
    """
    low = total_size(_smallest(candidates))
    high = max_size or sum(max(options).size for options in candidates.values())
    best = most_accurate(candidates, high)
    while total_loss(best) <= max_loss and high - low > max(1, low // 500):
        allocation = _time_priced(candidates, middle := (low + high) // 2, max_loss)
        if total_loss(allocation) <= max_loss:
            best, high = allocation, middle
        else:
            low = middle
    return _smallest(candidates) if total_loss(_smallest(candidates)) <= max_loss else best
