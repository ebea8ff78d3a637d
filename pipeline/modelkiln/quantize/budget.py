"""Chooses a precision for each tensor, so that the most loss is saved for the bytes spent."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple


class Option(NamedTuple):
    size: int
    loss: float
    """The KL divergence that this choice is expected to add."""
    type: str


Menu = Mapping[str, list[Option]]
"""For each tensor, what it could be."""
Plan = dict[str, Option]


def total_size(plan: Plan) -> int:
    return sum(option.size for option in plan.values())


def total_loss(plan: Plan) -> float:
    return sum(option.loss for option in plan.values())


def _climb(menu: Menu, plan: Plan, fits: Callable[[int], bool]) -> Iterator[Plan]:
    """Ever larger plans, each by the upgrade that fits and saves the most loss for a byte."""
    plan, size = dict(plan), total_size(plan)

    def upgrades(name: str) -> list[tuple[float, str, Option]]:
        now = plan[name]
        better = (o for o in menu[name] if o.loss < now.loss and o.size > now.size)
        return sorted(((now.loss - o.loss) / (o.size - now.size), name, o) for o in better)

    waiting = {name: upgrades(name) for name in menu}
    yield dict(plan)
    while any(waiting.values()):
        _, name, option = max(steps[-1] for steps in waiting.values() if steps)
        waiting[name].pop()
        if fits(larger := size + option.size - plan[name].size):
            plan[name], size = option, larger
            waiting[name] = upgrades(name)
            yield dict(plan)


def _smallest(menu: Menu) -> Plan:
    return {name: min(options) for name, options in menu.items()}


def most_accurate(menu: Menu, max_size: int) -> Plan:
    """The smallest plan must fit."""

    def filled(start: Plan) -> Plan:
        for plan in _climb(menu, start, lambda size: size <= max_size):
            start = plan
        return start

    # One upgrade can be a large part of the budget (an embedding's, above all), and worth
    # undoing many small ones for. So each option of the largest tensor gets its own try.
    smallest = _smallest(menu)
    largest = max(smallest, key=lambda name: smallest[name].size)
    starts = (smallest | {largest: option} for option in menu[largest])
    return min((filled(s) for s in starts if total_size(s) <= max_size), key=total_loss)


def smallest_within(menu: Menu, max_loss: float, max_size: int | None = None) -> Plan:
    """The smallest plan that is expected to lose no more; failing that, the most accurate."""
    low = total_size(_smallest(menu))
    high = max_size or sum(max(options).size for options in menu.values())
    best = most_accurate(menu, high)
    while total_loss(best) <= max_loss and high - low > max(1, low // 500):
        plan = most_accurate(menu, middle := (low + high) // 2)
        if total_loss(plan) <= max_loss:
            best, high = plan, middle
        else:
            low = middle
    return _smallest(menu) if total_loss(_smallest(menu)) <= max_loss else best
