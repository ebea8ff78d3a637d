import random

import pytest

from modelkiln.tasks.recovery import Recovery


def test_the_interval_is_the_published_one():
    # Fagerland, Lydersen and Laake (2014) work this table through.
    counted = Recovery(both=1, lost=7, gained=1, neither=12)
    assert counted.ratio == 0.25 and counted.interval == pytest.approx((0.068, 0.92), abs=0.004)


@pytest.mark.parametrize("counts", [(40, 0, 0, 0), (0, 10, 0, 0), (0, 1, 9, 3), (900, 60, 40, 0)])
def test_the_interval_holds_the_ratio_and_is_never_a_point(counts):
    counted = Recovery(*counts)
    low, high = counted.interval
    assert 0 <= low <= counted.ratio < high


def test_flips_that_go_both_ways_alike_are_seldom_a_clear_loss():
    chance = random.Random(0)
    sets = (
        Recovery.of((chance.random() < 0.7, chance.random() < 0.7) for _ in range(68))
        for _ in range(1000)
    )
    assert sum(counted.is_clear_loss for counted in sets) <= 10
    assert Recovery(11, 7, 0, 0).is_clear_loss and not Recovery(12, 6, 0, 0).is_clear_loss
