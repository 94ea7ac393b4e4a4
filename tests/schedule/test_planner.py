"""The planner against simulated models, whose made-up timings are the same every time."""

import random
from types import SimpleNamespace

import pytest

import tritonbatch as tb
from tritonbatch._schedule.cost import CallSize, Cost, CostModel
from tritonbatch._schedule.planner import Planner
from tritonbatch._schedule.slices import SliceController

TOKENS = ((1, 1, 8, False, True),)
CPU, GPU = Cost(3e-3, 2.5e-4, 2e-7), Cost(8e-3, 2e-7)


def mixed(draw, count=32):
    lengths = (min(max(int(draw.lognormvariate(3.2, 1)), 3), 256) for _ in range(count))
    return [SimpleNamespace(count=1, size=(length,)) for length in lengths]


def shapes(plan, items):
    calls = [range(len(items))] if plan is None else [call[0] for call in plan]
    lengths = [[items[i].size[0] for i in call] for call in calls]
    return [CallSize(len(call), len(call) * max(call), sum(call)) for call in lengths]


def serve(planner, truth, draw, batches, delay=lambda call, shape: 0):
    """Returns each batch's true time as a share of the best possible, and its number of calls."""
    history = []
    for _ in range(batches):
        items = mixed(draw)
        calls = shapes(planner.plan(items, TOKENS), items)
        for shape in calls:
            noisy = truth.seconds(shape) * draw.uniform(0.92, 1.08)
            planner.costs.observe(shape, noisy + delay(planner.costs.calls, shape))
        best = planner._cutter(TOKENS).cut(items, truth, float("inf"), float("inf"))[1]
        history.append((sum(truth.seconds(shape) for shape in calls) / best, len(calls)))
    return history


DELAYS = {
    "none": lambda draw: lambda call, shape: 0,
    "warm-up": lambda draw: lambda call, shape: 20.0 * (call < 2),
    "compiling": lambda draw: lambda call, shape: 30.0 * (call in (0, 1, 4)),
    "outliers": lambda draw: lambda call, shape: draw.uniform(0.5, 5) * (draw.random() < 0.1),
}


@pytest.mark.parametrize("delay", DELAYS)
@pytest.mark.parametrize("truth", [CPU, GPU, Cost(50e-3, 1e-4)], ids=["cpu", "gpu", "between"])
def test_it_settles_within_ten_batches(truth, delay):
    for seed in range(10):
        draw = random.Random(seed)
        history = serve(Planner(tb.Options(), 32), truth, draw, 30, DELAYS[delay](draw))
        assert sum(share for share, _ in history[10:]) / 20 < 1.1, seed
        assert history[0][1] == 1


def test_a_model_with_a_fixed_cost_keeps_one_call():
    history = serve(Planner(tb.Options(), 32), GPU, random.Random(0), 200)
    assert {calls for _, calls in history[10:]} == {1}


def test_a_fast_model_is_never_cut():
    history = serve(Planner(tb.Options(), 32), Cost(40e-6, 1e-8), random.Random(0), 50)
    assert {calls for _, calls in history} == {1}


def test_equal_lengths_and_plan_single_run_once():
    draw = random.Random(0)
    planner = Planner(tb.Options(allowed_rows=[1, 32]), 32)
    serve(planner, CPU, draw, 10)
    assert planner.plan([SimpleNamespace(count=1, size=(200,))] * 3, TOKENS) is None
    single = serve(Planner(tb.Options(plan="single"), 32), CPU, draw, 20)
    assert {calls for _, calls in single} == {1}


def test_it_follows_a_model_that_changes():
    draw, planner = random.Random(0), Planner(tb.Options(), 32)
    serve(planner, CPU, draw, 50)
    assert sum(share for share, _ in serve(planner, Cost(0.3, 1e-5), draw, 60)[40:]) / 20 < 1.1


def test_the_quadratic_term_is_found_only_where_it_fits():
    for truth in (Cost(1e-3, 1e-5, 1e-7), Cost(1e-3, 1e-5)):
        draw, costs = random.Random(0), CostModel()
        for _ in range(60):
            rows, length = draw.choice([1, 4, 16]), draw.choice([8, 32, 128, 512])
            load = CallSize(rows, rows * length, rows * length)
            costs.observe(load, truth.seconds(load) * draw.uniform(0.97, 1.03))
        assert costs.cost == pytest.approx(truth, rel=0.15)


def test_a_slice_is_sized_although_another_thread_s_timing_takes_the_fit_away(monkeypatch):
    fits = iter([Cost(1e-3, 1e-3)])
    monkeypatch.setattr(CostModel, "cost", property(lambda _: next(fits, None)))
    assert SliceController(stated_ms=9.5, first_size=100).size() == 8


def test_slices_find_their_length_despite_noise():
    truth, items = Cost(10e-3, 3e-4), [SimpleNamespace(count=1, size=(64,))] * 128
    for seed in range(20):
        draw, planner, rows = random.Random(seed), Planner(tb.Options(), 64), []
        for _ in range(300):
            shape = shapes(planner.slices(items, TOKENS), items)[0]
            planner.costs.observe(shape, truth.seconds(shape) * draw.uniform(1, 1.4))
            rows.append(shape[0])
        assert rows[0] == 1
        assert 2 <= sum(rows[100:]) / 200 <= 6, seed  # seven fixed costs hold three rows


def serve_unpadded(truth, batches=40):
    """The calls for each batch of a model that `tb.unpadded` takes part in, and its last cost."""
    draw, planner, counts = random.Random(0), Planner(tb.Options(), 32), []
    for _ in range(batches):
        items = mixed(draw)
        calls = shapes(planner.plan(items, TOKENS), items)
        for load in calls:
            planner.costs.observe(load, truth.seconds(load) * draw.uniform(0.92, 1.08))
        counts.append(len(calls))
    return counts[15:]


def test_it_stops_cutting_once_padding_is_free():
    assert set(serve_unpadded(Cost(8e-3, 3e-4, padding_is_free=True))) == {1}


def test_it_still_cuts_where_small_calls_are_faster_or_something_else_pays_for_padding():
    assert min(serve_unpadded(Cost(3e-3, 3e-4, crowding=3e-7, padding_is_free=True))) > 1
    assert min(serve_unpadded(CPU)) > 1


def test_a_model_that_pauses_gets_longer_calls_that_leave_memory_for_an_urgent_one():
    def settled_rows(gap, options):
        planner = Planner(options, 64)
        for _ in range(71):
            planner.controller.observe_gap(gap)
            load = shapes(planner.slices(items, TOKENS, interruptible=True), items)[0]
            planner.costs.observe(load, truth.seconds(load))
        return load.rows

    truth, items = Cost(10e-3, 3e-4), [SimpleNamespace(count=1, size=(64,))] * 128
    assert settled_rows(1.0, tb.Options()) == 3
    assert settled_rows(0.05, tb.Options()) == 35
    assert settled_rows(0.05, tb.Options(max_elements=8 * 64)) == 6
