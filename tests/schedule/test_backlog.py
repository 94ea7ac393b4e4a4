"""Turns, shedding and timeouts together, on a clock that the test turns."""

import random
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from tritonbatch._schedule.backlog import Backlog
from tritonbatch._schedule.rotation import LevelRotation
from tritonbatch._schedule.timeouts import Timeouts
from tritonbatch._spec.config import ModelConfig
from tritonbatch._spec.options import Options

LEVELS = 4


@dataclass(eq=False)
class Entry:
    """Stands for a request, and for its rows."""

    level: int
    rows: int = 1
    bytes: int = 1
    timeout: float = 0
    arrived: float = 0
    request = property(lambda self: self)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("tritonbatch._schedule.timeouts.time", clock)
    return clock


@pytest.fixture
def timeouts():
    return Timeouts(SimpleNamespace(config=ModelConfig(), options=Options()))


def add(backlog, entry):
    return backlog.add(entry, entry.level, entry.rows, entry.bytes)


@pytest.mark.parametrize("seed", range(30))
def test_order_bounds_and_exactly_one_answer(seed, clock, timeouts):
    def answer(entries):
        answers.update(entries)
        backlog.remove(entries)
        timeouts.forget(entries)
        held[:] = [each for each in held if each not in entries]

    draw = random.Random(seed)
    max_wait, max_rows = draw.choice([5, 40, 1e9]), draw.choice([10, 60])
    backlog, rotation = Backlog(max_rows, 300, lambda entry: entry.rows), LevelRotation(max_wait)
    has_urgent_level_waited = False
    entries, held, answers, promised = [], [], Counter(), {}
    while clock.now < 400 or held:
        clock.now += 1  # This is one slice.
        for _ in range(draw.choice([0, 0, 1, 3]) if clock.now < 400 else 0):
            level = draw.choice([1, 1, 1, *range(1, LEVELS + 1)])
            sizes = (draw.randint(1, 3), draw.randint(1, 20))
            entries.append(entry := Entry(level, *sizes, draw.choice([0, 0, 30]), clock.now))
            held.append(entry)
            timeouts.add([entry])
            answer(shed := add(backlog, entry))
            assert all(each is entry or each.level > level for each in shed)
            # A level waits for max_wait, and then for a turn of each other level.
            ahead = sum(each.level == level for each in held)
            promised[entry] = clock.now + (max_wait + 2 * LEVELS) * ahead
            clock.now += 1e-6
        assert backlog.rows == sum(entry.rows for entry in held) <= max_rows
        assert backlog.bytes == sum(entry.bytes for entry in held) <= 300
        answer(expired := [each.request for each in timeouts.expire()])
        assert all(clock.now >= each.arrived + each.timeout > each.arrived for each in expired)
        if not held:
            continue
        oldest = {entry.level: entry for entry in reversed(held)}
        first = oldest[rotation.order(oldest, clock.now)[0]]
        assert not first.timeout or clock.now < first.arrived + first.timeout
        assert clock.now <= promised[first] + 0.01
        if first.level != min(oldest):
            assert first.level in rotation.overdue(clock.now)
            assert not has_urgent_level_waited  # Urgent work never waits for two such slices.
        has_urgent_level_waited = first.level != min(oldest)
        rotation.count_turn(first.level, oldest, clock.now)
        answer([first])
    assert answers == Counter(entries)


def test_the_newest_of_the_least_urgent_is_shed_and_only_if_that_makes_room():
    backlog = Backlog(4, 100, lambda entry: entry.rows)
    started, old, new, middle = held = [Entry(level) for level in (1, 3, 3, 2)]
    assert [add(backlog, entry) for entry in held] == [[]] * 4
    backlog.start([started])
    equal, large = Entry(3), Entry(1, rows=4)
    assert add(backlog, equal) == [equal]
    assert add(backlog, large) == [large]
    assert add(backlog, Entry(1, rows=3)) == [new, old, middle]


def test_neither_finished_rows_nor_started_bulk_work_keep_a_request_out():
    left = [8]
    backlog, bulk = Backlog(8, 100, lambda _: left[0]), Entry(3, rows=8)
    add(backlog, bulk)
    backlog.start([bulk])
    equal, urgent, beyond = Entry(3), Entry(1, rows=8), Entry(1)
    assert [add(backlog, each) for each in (equal, urgent, beyond)] == [[equal], [], [beyond]]
    backlog.remove([urgent])
    left[0] = 5
    assert add(backlog, Entry(3, rows=3)) == []


def test_a_timeout_bounds_the_wait_and_not_the_work(clock, timeouts):
    started, waiting = held = [Entry(1, timeout=5) for _ in range(2)]
    timeouts.add(held)
    timeouts.start([started])
    clock.now = 6
    assert [each.request for each in timeouts.expire()] == [waiting]
