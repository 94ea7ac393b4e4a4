import itertools
import math
import random
from types import SimpleNamespace

import pytest

from tritonbatch import _kernel
from tritonbatch._schedule.cost import Cost

INF = math.inf


def items_of(pairs):
    return [SimpleNamespace(count=rows, size=(length,)) for rows, length in pairs]


def lengths_in(plan, items):
    """For each call, its rows' lengths. Every row must be there exactly once."""
    spans = [list(zip(*call, strict=True)) for call in plan]
    rows = sorted((i, row) for call in spans for i, first, end in call for row in range(first, end))
    assert rows == [(i, row) for i, item in enumerate(items) for row in range(item.count)]
    return [
        [items[i].size[0] for i, first, end in call for _ in range(first, end)] for call in spans
    ]


def price(calls, cost, max_rows=INF, max_elements=INF, allowed=()):
    total = 0
    for call in calls:
        rows = next((size for size in allowed if size >= len(call)), len(call))
        if len(call) > 1 and (rows > max_rows or rows * max(call) > max_elements):
            return INF
        total += cost[0] + rows * max(call) * (cost[1] + cost[2] * max(call))
    return total


def partitions(rows):
    """Every way to group the rows, sorted or not."""
    if not rows:
        yield []
        return
    for rest in partitions(rows[1:]):
        yield [[rows[0]], *rest]
        for index in range(len(rest)):
            yield [*rest[:index], [rows[0], *rest[index]], *rest[index + 1 :]]


@pytest.mark.parametrize("seed", range(4))
def test_the_plan_is_as_cheap_as_brute_force(seed):
    draw = random.Random(seed)
    for _ in range(60):
        pairs = [(draw.choice([1, 1, 2]), draw.randint(1, 60)) for _ in range(draw.randint(1, 4))]
        cost = (draw.choice([1, 20, 200]), 1, draw.choice([0, 0.05]))
        allowed = draw.choice([(), (), (2, 4, 8)])
        limits = (draw.choice([2, 4, 8]), draw.choice([120, 200, INF]))
        items = items_of(pairs)
        plan, total = _kernel.Cutter([(1, 1, 8, False, True)], *limits, INF, allowed, ()).cut(
            items, Cost(*cost), INF, INF
        )
        rows = [length for count, length in pairs for _ in range(count)]
        best = min(price(calls, cost, *limits, allowed) for calls in partitions(rows))
        assert price(lengths_in(plan, items), cost, *limits, allowed) == pytest.approx(best)
        assert total == pytest.approx(best)


@pytest.mark.parametrize("max_rows", [INF, 48])
def test_many_rows_are_planned_almost_as_well_and_within_budget(max_rows):
    draw = random.Random(0)
    lengths = sorted(int(draw.lognormvariate(6, 1)) + 1 for _ in range(400))
    cost = (3000, 1, 0)
    best = [0.0]
    for end in range(1, len(lengths) + 1):
        firsts = range(int(max(0, end - max_rows)), end)
        best.append(
            min(best[first] + cost[0] + (end - first) * lengths[end - 1] for first in firsts)
        )
    items = items_of(zip(itertools.repeat(1), draw.sample(lengths, len(lengths))))
    plan, _ = _kernel.Cutter([(1, 1, 8, False, True)], max_rows, INF, INF, [], []).cut(
        items, Cost(*cost), INF, INF
    )
    assert price(lengths_in(plan, items), cost, max_rows) <= 1.03 * best[-1]


def test_packed_rows_count_without_padding():
    cutter = _kernel.Cutter([(1, 1, 8, True, True)], INF, 110, INF, [], [])
    assert cutter.load(items_of([(2, 5), (1, 100)])) == (3, 110, 110, 1, True)
    assert not cutter.load(items_of([(2, 5), (1, 101)]))[4]


def test_padding_to_an_allowed_length_counts_as_padding():
    cutter = _kernel.Cutter([(1, 1, 8, False, True)], INF, INF, INF, [], [64])
    assert cutter.load(items_of([(1, 4)]))[:3] == (1, 64, 4)
