"""Compares two models that answered the same items: scores, recovery, and what chance explains."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

_Z = 1.96
# The level is low, since the total and each of six abilities are tested separately.
_SIGNIFICANCE = 0.01


def mcnemar_p_value(more: int, fewer: int) -> float:
    """Returns the one-sided p-value of McNemar's exact test, from the two discordant counts."""
    tosses = more + fewer
    return sum(math.comb(tosses, k) for k in range(fewer + 1)) / (1 << tosses)


def _wilson(passed: int, total: int, z: float) -> tuple[float, float]:
    middle, spread = 2 * passed + z**2, z * math.sqrt(z**2 + 4 * passed * (1 - passed / total))
    return (middle - spread) / (2 * (total + z**2)), (middle + spread) / (2 * (total + z**2))


class Recovery(NamedTuple):
    """Counts the items by which of the two models passed them."""

    both: int
    lost: int
    """Only the source passed these."""
    gained: int
    neither: int

    @classmethod
    def of(cls, passes: Iterable[tuple[bool, bool]]) -> Self:
        """Takes, for each item, whether the artifact passed it and whether the source did."""
        kinds = [(True, True), (False, True), (True, False), (False, False)]
        return cls(*map(list(passes).count, kinds))

    @property
    def items(self) -> int:
        return sum(self)

    @property
    def passed(self) -> int:
        return self.both + self.gained

    @property
    def source_passed(self) -> int:
        return self.both + self.lost

    @property
    def ratio(self) -> float:
        """The artifact's score as a share of the source's, which must have passed an item."""
        return self.passed / self.source_passed

    @property
    def interval(self) -> tuple[float, float]:
        """The ratio's 95% interval, for paired proportions (Bonett and Price, 2006)."""
        counts, total = (self.passed, self.source_passed), self.items - self.neither
        paired = math.sqrt((self.lost + self.gained + 2) / math.prod(n + 1 for n in counts))
        unpaired = sum(math.sqrt((1 - (n + 1) / (total + 2)) / (n + 1)) for n in counts)
        (low, high), (source_low, source_high) = (
            _wilson(n, total, _Z * paired / unpaired) for n in counts
        )
        return max(0, low / source_high), high / source_low

    @property
    def is_clear_loss(self) -> bool:
        return mcnemar_p_value(self.lost, self.gained) < _SIGNIFICANCE

    def figures(self) -> dict[str, Any]:
        return {
            "items": self.items,
            "score": round(self.passed / self.items, 4),
            "source_score": round(self.source_passed / self.items, 4),
            "recovery": round(self.ratio, 4),
            "recovery_interval": [round(bound, 4) for bound in self.interval],
            "lost": self.lost,
            "gained": self.gained,
        }
