import itertools
import random

import pytest

from modelkiln.quantize.budget import (
    Candidate,
    best_within,
    most_accurate,
    smallest_within,
    total_loss,
    total_size,
)
from modelkiln.quantize.search import Search
from modelkiln_serve.common.errors import InputError

HEADER = 1_000_000


def random_menu(seed, tensors=6):
    """One tensor is far larger than the others, as an embedding is."""
    chance, candidates = random.Random(seed), {}
    for index in range(tensors):
        weights = 8_000_000 if index == 0 else chance.randrange(200_000, 1_000_000)
        sensitivity = chance.uniform(0.1, 3)
        candidates[f"t{index}"] = [
            Candidate(weights * bits // 8, sensitivity * 4.0**-bits, str(bits))
            for bits in (3, 4, 5, 8)
        ]
    return candidates


def every_plan(candidates):
    return [
        dict(zip(candidates, options, strict=True))
        for options in itertools.product(*candidates.values())
    ]


@pytest.mark.parametrize("seed", range(5))
def test_plans_fit_and_are_close_to_the_best_of_all(seed):
    candidates = random_menu(seed)
    plans = every_plan(candidates)
    for rival in random.Random(seed).sample(plans, 5):
        size, loss = total_size(rival), total_loss(rival)
        allocation = most_accurate(candidates, size)
        assert total_size(allocation) <= size
        assert total_loss(allocation) <= 1.25 * min(
            total_loss(p) for p in plans if total_size(p) <= size
        )
        allocation = smallest_within(candidates, loss)
        assert total_loss(allocation) <= loss
        assert total_size(allocation) <= 1.05 * min(
            total_size(p) for p in plans if total_loss(p) <= loss
        )


class Artifact:
    """Its real KL is not the expected one: the runtime adds some, and the estimate is off."""

    def __init__(self, factor=1.0, hidden_bytes=0):
        self.factor, self.hidden_bytes = factor, hidden_bytes

    def write(self, allocation):
        self.allocation, self.size = allocation, total_size(allocation) + HEADER + self.hidden_bytes
        return self.size

    def kl(self):
        return 0.002 + self.factor * total_loss(self.allocation)


@pytest.mark.parametrize("factor", [0.3, 1, 4])
def test_a_kl_budget_is_met_by_measurement_and_not_overshot(factor):
    candidates, artifact = random_menu(0, tensors=40), Artifact(factor)
    Search(candidates, HEADER, artifact.write).for_kl(0.1, None, artifact.kl)
    assert 0.07 < artifact.kl() <= 0.085


def test_the_nearest_kl_that_a_refusal_names_can_be_met():
    candidates, artifact = random_menu(0), Artifact()
    with pytest.raises(InputError, match="nearest possible is max_kl: ") as refusal:
        Search(candidates, HEADER, artifact.write).for_kl(0.0001, None, artifact.kl)
    nearest = float(str(refusal.value).split("max_kl: ")[1].split(",")[0])
    Search(candidates, HEADER, artifact.write).for_kl(nearest, None, artifact.kl)
    assert artifact.kl() <= nearest


def test_both_budgets_hold_together():
    candidates, artifact = random_menu(0), Artifact()
    with pytest.raises(InputError, match="within max_size"):
        Search(candidates, HEADER, artifact.write).for_kl(0.005, 6_000_000, artifact.kl)
    assert artifact.size <= 6_000_000


def test_bytes_that_the_first_count_missed_do_not_break_a_size_budget():
    artifact = Artifact(hidden_bytes=400_000)
    Search(random_menu(0), HEADER, artifact.write).for_size(7_000_000)
    assert 6_800_000 < artifact.size <= 7_000_000


@pytest.mark.parametrize(("loss", "chosen"), [(0.95, "quick"), (0.85, "slow")])
def test_a_slow_type_must_buy_its_time(loss, chosen):
    candidates = {"t": [Candidate(100, 1, "quick", 1), Candidate(110, loss, "slow", 1.2)]}
    assert most_accurate(candidates, 110)["t"].type == "slow"
    assert best_within(candidates, 110)["t"].type == chosen
