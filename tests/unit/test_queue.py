"""The preemptive policy on a clock that the test turns."""

import random
from collections import Counter

import pytest

from tritonbatch._plan.queue import Entry, Queue

LEVELS = 4


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.mark.parametrize("seed", range(30))
def test_order_bounds_and_exactly_one_answer(seed):
    draw, clock = random.Random(seed), Clock()
    max_wait = draw.choice([5, 40, 1e9])
    queue = Queue(draw.choice([10, 60]), 300, max_wait, clock)
    limits = (queue._max_rows, 300)
    entries, answers, promised = [], Counter(), {}
    last = None
    for step in range(100_000):
        clock.now += 1  # one slice
        for _ in range(draw.choice([0, 0, 1, 3]) if step < 400 else 0):
            level = draw.choice([1, 1, 1, *range(1, LEVELS + 1)])
            entry = Entry(
                None, level, draw.randint(1, 3), draw.randint(1, 20), draw.choice([0, 0, 30])
            )
            entries.append(entry)
            for shed in queue.add(entry):
                assert shed is entry or (shed.level > level and not shed.started)
                answers[shed] += 1
            # The documented bound: max_wait, then `levels` slices for itself and each one ahead.
            ahead = sum(1 for _ in queue)
            promised[entry] = clock.now + max_wait + LEVELS * ahead
            clock.now += 1e-6
        assert queue.rows == sum(entry.rows for entry in queue) <= limits[0]
        assert queue.bytes == sum(entry.bytes for entry in queue) <= limits[1]
        for entry in queue.expire():
            assert clock.now >= entry.arrived + entry.timeout > entry.arrived
            answers[entry] += 1
        if not queue:
            if step >= 400:
                break
            continue
        held = list(queue)
        urgent = min(entry.level for entry in held)
        turn = list(queue.turn())
        first = turn[0]
        assert [e.arrived for e in turn] == sorted(
            e.arrived for e in held if e.level == first.level
        )
        assert not first.timeout or clock.now < first.arrived + first.timeout
        assert clock.now <= promised[first] + 0.01
        if first.level != urgent:
            assert clock.now - first.arrived >= max_wait
            assert last <= urgent  # so urgent work never waits for two less urgent slices
        last = first.level
        assert queue.remove(first)
        assert not queue.remove(first)
        answers[first] += 1
    assert answers == Counter(entries)


def test_the_newest_of_the_least_urgent_is_shed_and_only_if_that_makes_room():
    queue = Queue(4, 100, 1, Clock())
    started, old, new, middle = held = [Entry(None, level, 1, 1) for level in (3, 3, 3, 2)]
    assert [queue.add(entry) for entry in held] == [[]] * 4
    started.started = True
    equal, large = Entry(None, 3, 1, 1), Entry(None, 1, 4, 1)
    assert queue.add(equal) == [equal]
    assert queue.add(large) == [large]
    assert queue.add(Entry(None, 1, 3, 1)) == [new, old, middle]


def test_a_timeout_bounds_the_wait_and_not_the_work():
    clock = Clock()
    queue = Queue(4, 100, 1, clock)
    started, waiting = held = [Entry(None, 1, 1, 1, timeout=5) for _ in range(2)]
    assert [queue.add(entry) for entry in held] == [[], []]
    started.started, clock.now = True, 6
    assert (queue.expire(), list(queue)) == ([waiting], [started])
