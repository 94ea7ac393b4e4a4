"""Order is shown with gates that the test opens, never with timings."""

import itertools
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
from harness import GATHER, Served, calls_in, failed, needs, same, until

from tritonbatch.testing import Request

LEVELS = "priority_levels: 3 default_priority_level: 2"
# A row whose value is a multiple of 100 waits for the file of that name, and then until the server
# has heard that the requests with the id "doomed" are cancelled.
GATED = """
options = tb.Options(%s)
doomed = []
def predict(self, batch):
    values = batch["x"][:, 0].tolist()
    note({}, values=values)
    for value in values:
        if value %% 100 == 0:
            wait_for(str(value))
            while not all(request.is_cancelled() for request in self.doomed):
                time.sleep(0.002)
    time.sleep(0.015 * len(values))
    return {"y": batch["x"]}
def execute(self, requests):
    self.doomed += [request for request in requests if request.request_id() == "doomed"]
    responses = super().execute(requests)
    with open(HERE / "taken", "a") as file:
        file.write("." * len(requests))
    return responses
"""


class Gated:
    def __init__(self, deploy, options="scheduler='inline'", batching=LEVELS, **more):
        self.model = deploy(
            "x INT64 [1]", "y INT64 [1]", GATED % options, batching=batching, fresh=True, **more
        )
        self.pool = ThreadPoolExecutor(32)

    def ran(self):
        return [call["values"] for call in calls_in(self.model.directory, keep=True)]

    def hold(self, value, priority=0):
        pending = self.send([value], priority)
        until(lambda: any(value in call for call in self.ran()))
        return pending

    def send(self, values, priority=0, **options):
        return self.pool.submit(self.model.client.infer, {"x": values}, priority, **options)

    def taken(self, count):
        path = self.model.directory / "taken"
        until(lambda: path.exists() and len(path.read_text()) >= count)

    def open(self, value):
        (self.model.directory / str(value)).touch()

    def raw(self, value, **options):
        """A plain tritonclient call. Returns its handle, and a queue that gets its outcome."""
        outcome = queue.Queue()
        x = grpc.InferInput("x", [1, 1], "INT64").set_data_from_numpy(np.array([[value]]))
        callback = lambda result, error: outcome.put(error or result.as_numpy("y").item())  # noqa: E731
        return self.model.triton.control.async_infer(
            self.model.name, [x], callback, **options
        ), outcome


def values_for(model, requests):
    for result, request in zip(model.execute(requests), requests, strict=True):
        same(result["y"], [request.inputs["x"]])


def test_levels_run_in_order_and_odd_levels_mean_the_default(local):
    gated = Gated(local)
    levels = {1: 3, 2: 1, 3: 0, 4: 9, 5: 2}
    values_for(
        gated.model, [Request({"x": [value]}, priority=level) for value, level in levels.items()]
    )
    assert gated.ran() == [[2], [3, 4, 5], [1]]
    for level in (-1, "high", 1.5, True):
        (result,) = gated.model.execute([Request({"x": [1]}, parameters={"priority_level": level})])
        failed(result, "INVALID_ARG", "priority_level", "1 to 3")


def test_a_model_without_levels_ignores_them(local):
    gated = Gated(local, batching="")
    values_for(gated.model, [Request({"x": [value]}, priority=value) for value in (3, 1)])
    assert gated.ran() == [[3, 1]]


def test_less_urgent_rows_join_only_where_they_barely_delay(local, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    body = """
    options = tb.Options(scheduler="inline")
    def predict(self, batch):
        note(batch)
        self.spend(0.05 + 1e-4 * batch["x"].numel())
        return {"y": batch["x"].sum(1)}
    """
    model = local("x FP32 [-1]", "y FP32 [1]", body, batching=LEVELS)
    model.model.spend = lambda seconds: clock.append(clock.pop() + seconds)
    for length in (5, 10, 100, 1000, 30, 300):
        model.infer({"x": [[1] * length]})
    model.calls()
    requests = [
        Request({"x": [[1] * n]}, priority=level) for n, level in ((10, 1), (900, 3), (8, 3))
    ]
    assert [result["y"].item() for result in model.execute(requests)] == [10, 900, 8]
    assert [call["x"] for call in model.calls()] == [[2, 10], [1, 900]]


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_an_urgent_request_is_answered_while_its_batch_still_runs(served, protocol):
    needs("24.06", "early responses")
    gated = Gated(served, batching=f"{LEVELS} {GATHER}")
    gated.model = Served(gated.model.triton, gated.model.directory, protocol)
    bulk, urgent = gated.send([100], 3), gated.send([1], 1)
    same(urgent.result(30)["y"], [[1]])
    assert not (gated.model.directory / "taken").exists()
    gated.open(100)
    same(bulk.result(30)["y"], [[100]])


def test_a_native_priority_alone_keeps_its_place(served):
    needs("24.06", "early responses")
    gated = Gated(served, batching=f"priority_levels: 3 default_priority_level: 3 {GATHER}")
    _, plain = gated.raw(1, priority=1)
    others = [gated.send([2], 2), gated.send([100], 3)]
    assert plain.get(timeout=30) == 1
    gated.open(100)
    assert [each.result(30)["y"].item() for each in others] == [2, 100]
    assert gated.ran() == [[1, 2], [100]]


def test_a_cancelled_request_is_not_computed(served):
    gated = Gated(served, "max_rows=1", batching=GATHER)
    first = gated.send([100])
    time.sleep(0.05)  # so that it heads the list
    (handle, _), third = gated.raw(2, request_id="doomed"), gated.send([3])
    until(gated.ran)
    handle.cancel()
    gated.open(100)
    assert [each.result(30)["y"].item() for each in (first, third)] == [100, 3]
    assert gated.ran() == [[100], [3]]


def test_a_fast_model_does_not_ask_about_cancellation(local, monkeypatch):
    ticks = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(ticks) * 1e-5)
    model = local("x FP32 [1]", "y FP32 [1]", "def predict(self, batch): return {'y': batch['x']}")
    requests = [Request({"x": [value]}, cancelled=value == 2) for value in (1, 2, 3)]
    first, second, third = model.execute(requests)  # nothing is known of its cost yet
    failed(second, "CANCELLED")
    assert (first["y"].item(), third["y"].item()) == (1, 3)
    model.execute(requests)
    values_for(model, requests)


PREEMPTIVE = "scheduler='preemptive', time_slice_ms=1"


def test_preemptive_answers_equal_inline_ones(deploy):
    body = """
    inputs = {"x": tb.Input(bounds=(0, 99))}
    outputs = {"y": tb.Output(like="x")}
    options = tb.Options(scheduler="preemptive", max_rows=4)
    def predict(self, batch):
        assert not (batch["x"] == 13).any()
        return {"y": batch["x"] + 1}
    """
    model = deploy("x INT64 [-1]", "y INT64 [-1]", body, batching=LEVELS)
    sent = [np.full((1 + n % 7, 1 + n % 5), n) for n in (*range(30), 100)]
    results = model.execute([Request({"x": x}, priority=n % 4) for n, x in enumerate(sent)])
    failed(results[13], "INTERNAL")
    failed(results[30], "INVALID_ARG")
    for n in set(range(30)) - {13}:
        same(results[n]["y"], sent[n] + 1)


def test_an_urgent_request_waits_one_slice_behind_a_request_of_many_rows(served):
    gated = Gated(served, PREEMPTIVE)
    rows = [100, *range(11, 40)]
    bulk = gated.send(rows, 3)
    until(gated.ran)
    urgent = gated.send([1], 1)
    gated.taken(2)
    gated.open(100)
    same(urgent.result(30)["y"], [[1]])
    same(bulk.result(30)["y"][:, 0], rows)
    assert gated.ran()[:2] == [[100], [1]]


def test_old_work_takes_turns_with_urgent_work(served):
    gated = Gated(served, f"{PREEMPTIVE}, max_rows=1, max_wait_ms=1")
    pending = [gated.hold(100, 1), gated.send([31, 32], 3)]
    gated.taken(2)
    pending.append(gated.send([11, 12, 13], 1))
    gated.taken(3)
    gated.open(100)
    assert all(each.result(30) for each in pending)
    assert gated.ran() == [[100], [11], [31], [12], [32], [13]]


@pytest.mark.parametrize("limit", ["max_queue_rows=3", "max_queue_bytes=24"])
def test_overflow_sheds_the_least_urgent_at_once(served, limit):
    gated = Gated(served, f"{PREEMPTIVE}, {limit}")
    pending = {100: gated.hold(100, 3)}
    for count, (value, level) in enumerate(((31, 3), (21, 2), (32, 3), (11, 1)), 2):
        pending[value] = gated.send([value], level)
        gated.taken(count)
    for value in (32, 31):
        failed(pending.pop(value).exception(30), "UNAVAILABLE", "queue is full")
    gated.open(100)
    assert [each.result(30)["y"].item() for each in pending.values()] == [100, 21, 11]


def test_expired_and_cancelled_requests_leave_the_queue_uncomputed(served):
    gated = Gated(served, PREEMPTIVE)
    gated.hold(100)
    (_, expired), (handle, _) = gated.raw(1, timeout=1000), gated.raw(2, request_id="doomed")
    kept = gated.send([3])
    gated.taken(4)
    handle.cancel()
    time.sleep(0.002)  # The timeout is now past.
    gated.open(100)
    assert "UNAVAILABLE] the request's timeout expired" in str(expired.get(timeout=30))
    same(kept.result(30)["y"], [[3]])
    assert gated.ran() == [[100], [3]]


def test_unloading_answers_every_held_request(served):
    gated = Gated(served, PREEMPTIVE)
    pending = [gated.hold(100), *(gated.send([value]) for value in range(1, 6))]
    gated.taken(6)
    unloading = gated.pool.submit(gated.model.triton.control.unload_model, gated.model.name)
    time.sleep(0.5)
    gated.open(100)
    unloading.result(60)
    same(pending[0].result(30)["y"], [[100]])
    for value, each in enumerate(pending[1:], 1):
        if each.exception(30) is None:
            same(each.result()["y"], [[value]])
        else:
            failed(each.exception(), "UNAVAILABLE", "unloaded")


def test_closing_answers_what_is_still_queued(local):
    gated = Gated(local, PREEMPTIVE)
    pending = gated.pool.submit(gated.model.execute, [{"x": [value]} for value in (100, 1, 2)])
    until(gated.ran)
    closing = gated.pool.submit(gated.model.close)
    until(lambda: gated.model.model._tritonbatch._preemptive._closed)
    gated.open(100)
    closing.result(30)
    running, *queued = pending.result(30)
    same(running["y"], [[100]])
    for result in [*queued, *gated.model.execute([{"x": [3]}])]:
        failed(result, "UNAVAILABLE", "unloaded")


def test_a_failed_worker_answers_every_held_request_and_carries_on(local, monkeypatch):
    model = Gated(local, PREEMPTIVE).model
    with monkeypatch.context() as patch:
        patch.setattr("tritonbatch._schedule.planner.Planner.slices", lambda *_: 1 / 0)
        for result in model.execute([{"x": [1]}, {"x": [2]}]):
            failed(result, "INTERNAL", "a bug in tritonbatch")
    same(model.infer({"x": [3]})["y"], [[3]])


@pytest.mark.parametrize("options", ["scheduler='inline'", PREEMPTIVE])
def test_a_decoupled_model_answers_over_a_stream(served, options):
    model = Gated(served, options, extra="model_transaction_policy { decoupled: true }").model
    answers = queue.Queue()
    with grpc.InferenceServerClient(model.triton.address("grpc")) as client:
        client.start_stream(lambda result, error: answers.put(error or result))
        for value in range(1, 9):
            x = grpc.InferInput("x", [1, 1], "INT64").set_data_from_numpy(np.array([[value]]))
            level = {"priority_level": value % 3 + 1}
            client.async_stream_infer(model.name, [x], request_id=str(value), parameters=level)
        results = [answers.get(timeout=30) for _ in range(8)]
    found = {int(each.get_response().id): each.as_numpy("y").item() for each in results}
    assert found == {value: value for value in range(1, 9)}
    assert answers.empty()


def test_a_request_larger_than_the_queue_is_not_told_to_retry(local):
    (result,) = Gated(local, f"{PREEMPTIVE}, max_queue_rows=2").model.execute([{"x": [1, 2, 3]}])
    failed(result, "INVALID_ARG", "3 rows", "max_queue_rows=2")
