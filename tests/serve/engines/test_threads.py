"""The number of threads follows the free cores, on a simulated machine."""

import pytest

from modelkiln_serve.engines.llamacpp.threads import ThreadCount, available_seconds

STEP = 0.02


class Machine:
    def __init__(self, cores):
        self.cores, self.time, self.available = cores, 0.0, 0.0
        self.threads = ThreadCount(cores, lambda: self.time, lambda: self.available)

    def run(self, seconds, busy, weight=1.0):
        """The count at each step, beside so many busy programs of this scheduling weight."""
        counts = []
        for _ in range(round(seconds / STEP)):
            counts.append(count := self.threads.now())
            share = min(count, self.cores * count / (count + weight * busy))
            self.time += STEP
            self.available += STEP * max(share, self.cores - busy)
        return counts


@pytest.mark.parametrize(("cores", "busy"), [(2, 1), (8, 1), (8, 3), (4, 9)])
def test_it_leaves_busy_cores_alone_and_takes_them_back(cores, busy):
    machine = Machine(cores)
    assert set(machine.run(5, 0)) == {cores}
    counts = machine.run(20, busy)
    assert counts.count(max(1, cores - busy)) > 0.9 * len(counts)
    assert machine.run(0.3, 0)[-1] == cores


def test_it_takes_a_core_back_from_a_program_of_low_priority():
    machine = Machine(2)
    assert machine.run(1, 1)[-1] == 1
    assert machine.run(5, 1, weight=0.02)[-1] == 2


def test_own_work_counts_as_available_time():
    before = available_seconds()
    sum(range(2 * 10**6))
    assert available_seconds() > before


def test_work_that_has_just_ended_takes_no_thread_from_a_prompt():
    times = {"clock": 0, "available": 0}
    threads = ThreadCount(2, lambda: times["clock"], lambda: times["available"])

    def spend(seconds, free):
        times.update(clock=times["clock"] + seconds, available=times["available"] + seconds * free)

    spend(30, free=0)
    threads.resume()
    assert threads.now() == 2
    spend(0.2, free=1)
    assert (threads.now(reads_prompt=True), threads.now()) == (2, 1)
    spend(0.2, free=1)
    assert threads.now(reads_prompt=True) == 1
    spend(30, free=2)
    threads.resume()
    assert threads.now() == 2
