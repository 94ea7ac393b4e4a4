"""Urgent work passes a call that is running. Order is shown with gates, never with timings."""

import copy
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import tritonclient.grpc as grpc
import tritonclient.http as http
from harness import GATHER, Served, calls_in, failed, model_files, needs, same, until, write_model

import tritonbatch as tb
from tritonbatch._cli.tools.strategy import write_copy
from tritonbatch._schedule.pauses import Pauses
from tritonbatch._strategy import FILE_NAME
from tritonbatch.testing import LocalModel, Request

LEVELS = "priority_levels: 3 default_priority_level: 3"
# Each of three layers notes its value, and waits for the file named after both if it is over 99.
LAYERED = """
options = tb.Options(scheduler="preemptive", max_wait_ms=60_000, %s)
class Layer(torch.nn.Module):
    def forward(self, x):
        value, layer = divmod(int(x[0, 0]), 10)
        modes = [torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")]
        note({}, at=f"{value}.{layer}", modes=modes)
        if value > 99:
            wait_for(f"{value}.{layer}")
        if value == 13:
            raise ValueError
        if value == 17 and not (HERE / "100.2").exists():
            raise MemoryError
        return x + 1
def load(self):
    self.net = tb.interruptible(torch.nn.Sequential(*(self.Layer() for _ in range(3))))
def predict(self, batch):
    with torch.autocast("cpu", enabled=bool(batch["x"][0, 0] == 100)):
        return {"y": self.net(batch["x"] * 10)}
def execute(self, requests):
    super().execute(requests)
    note({}, taken=True)
"""


class Story:
    def __init__(self, model, infer):
        self.model, self.infer, self.notes = model, infer, []
        self.pool = ThreadPoolExecutor(8)

    def seen(self, key):
        return [note for note in calls_in(self.model.directory, keep=True) if key in note]

    def order(self):
        return " ".join(note["at"] for note in self.seen("at"))

    def send(self, value, level):
        taken = len(self.seen("taken"))
        pending = self.pool.submit(self.infer, value, level)
        until(lambda: len(self.seen("taken")) > taken)
        return pending

    def reach(self, place):
        until(lambda: place in self.order())

    def open(self, *places):
        for place in places:
            (self.model.directory / place).touch()


@pytest.fixture
def story(local):
    def begin(options=""):
        model = local("x INT64 [1]", "y INT64 [1]", LAYERED % options, batching=LEVELS)
        return Story(
            model, lambda x, level: model.execute([Request({"x": [x]}, priority=level)])[0]
        )

    return begin


def with_strategy(triton, name, *parts, **more):
    directory = write_model(triton.server.repository / name, *model_files(*parts, **more))
    write_copy(directory / FILE_NAME)
    triton.control.load_model(name)
    return Served(triton, directory)


def plain_call(model, protocol, value, **options):
    """What any tritonclient user writes."""
    module = {"grpc": grpc, "http": http}[protocol]
    x = module.InferInput("x", [1, 1], "INT64").set_data_from_numpy(np.array([[value]]))
    with module.InferenceServerClient(model.triton.address(protocol)) as client:
        return {"y": client.infer(model.name, [x], **options).as_numpy("y")}


def test_a_plain_priority_interrupts_a_call_on_the_real_server_and_calls_nest(triton):
    model = with_strategy(
        triton, "nesting", "x INT64 [1]", "y INT64 [1]", LAYERED % "", batching=LEVELS
    )
    story = Story(
        model, lambda x, n: plain_call(model, "http" if n == 1 else "grpc", x, priority=n)
    )
    pending = {100: story.send(100, 3)}
    story.reach("100.0")
    pending |= {3: story.send(3, 3), 200: story.send(200, 2)}
    story.open("100.0")
    story.reach("200.0")
    pending |= {2: story.send(2, 2), 1: story.send(1, 1)}
    story.open("200.0")
    same(pending[1].result(30)["y"], [[13]])
    story.open("200.1", "200.2", "100.1", "100.2")
    assert all(each.result(30)["y"].item() == 10 * x + 3 for x, each in pending.items())
    assert story.order() == (
        "100.0 200.0 1.0 1.1 1.2 200.1 200.2 2.0 2.1 2.2 100.1 100.2 3.0 3.1 3.2"
    )
    modes = {(note["at"][:-2], *note["modes"]) for note in story.seen("at")}
    assert modes == {(str(x), True, x == 100) for x in pending}
    triton.control.unload_model(model.name)


@pytest.mark.parametrize(
    ("options", "value", "order"),
    [
        ("", 13, "100.0 13.0 100.1 100.2"),
        ("", 17, "100.0 17.0 100.1 100.2 17.0 17.1 17.2"),
        ("max_elements=1", 1, "100.0 100.1 100.2 1.0 1.1 1.2"),
    ],
    ids=["an error", "no memory", "no budget"],
)
def test_trouble_in_the_inner_call_never_reaches_the_outer_one(story, options, value, order):
    story = story(options)
    bulk = story.send(100, 3)
    story.reach("100.0")
    urgent = story.send(value, 1)
    story.open("100.0")
    story.reach("100.1")
    story.open("100.1", "100.2")
    same(bulk.result(30)["y"], [[1003]])
    if value == 13:
        failed(urgent.result(30), "INTERNAL", "ValueError")
    else:
        same(urgent.result(30)["y"], [[10 * value + 3]])
    assert (story.order(), "ran out of memory" in story.model.log()) == (order, False)


def test_paused_time_is_not_learned_as_cost(story, monkeypatch):
    clock, learned = [0.0], []
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    monkeypatch.setattr(
        "tritonbatch._schedule.cost.CostModel.observe",
        lambda _, load, seconds: learned.append(seconds),
    )
    story = story()
    bulk = story.send(100, 3)
    story.reach("100.0")
    story.send(200, 1)
    clock[0] += 1
    story.open("100.0", "100.1", "100.2")
    story.reach("200.0")
    clock[0] += 5
    story.open("200.0", "200.1", "200.2")
    bulk.result(30)
    assert learned == [5, 1]


def test_a_flood_gets_its_allowance_and_then_half_of_the_time(monkeypatch):
    def flood(pauses, _):
        while pauses.may_last():
            clock[0] += 1

    clock = [0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    pauses = Pauses(10, lambda: True, flood)
    for _ in range(100):
        clock[0] += 1
        pauses.between_layers(True)
    assert (clock[0], pauses.seconds) == (210, 110)


def test_an_urgent_request_passes_bulk_decoding_and_shed_work_is_not_decoded(local):
    body = """
    options = tb.Options(scheduler="preemptive", max_queue_rows=41, max_wait_ms=60_000)
    def decode(items):
        note({}, decoded=[int(each) for each in items])
        wait_for("go")
        return [np.int64([int(each)]) for each in items]
    inputs = {"x": tb.Input(decode=decode)}
    def predict(self, batch): return note({}, ran=batch["x"].tolist()) or {"y": batch["x"]}
    def execute(self, requests): return super().execute(requests) or note({}, taken=True)
    """
    model = local("x BYTES [1]", "y INT64 [1]", body, batching=LEVELS)
    story = Story(
        model, lambda x, n: model.execute([Request({"x": list(map(str, x))}, priority=n)])[0]
    )
    bulk = story.send(range(10, 50), 3)
    until(lambda: story.seen("decoded"))
    shed, urgent = story.send([99], 3), story.send([1], 1)
    failed(shed.result(30), "UNAVAILABLE", "queue is full")
    story.open("go")
    same(urgent.result(30)["y"], [[1]])
    same(bulk.result(30)["y"][:, 0], range(10, 50))
    decoded = [note["decoded"] for note in story.seen("decoded")]
    assert (decoded[:2], story.seen("ran")[0]["ran"]) == ([[10], [1]], [[1]])
    assert not any(99 in each for each in decoded)


@pytest.mark.parametrize("scheduler", ["inline", "preemptive"])
def test_waits_count_from_when_the_strategy_first_saw_the_request(triton, scheduler):
    needs("23.12", "timeouts that a model can read")
    body = f"""
    options = tb.Options(scheduler="{scheduler}", arrays="numpy")
    def check(self, request): note({{}}, **request.parameters)
    def predict(self, batch): return {{"y": batch["x"]}}
    """
    batching = f"{LEVELS} {GATHER}"
    model = with_strategy(
        triton, f"waits_{scheduler}", "x INT64 [1]", "y INT64 [1]", body, batching=batching
    )
    same(plain_call(model, "grpc", 1, priority=2, timeout=60_000_000)["y"], [[1]])
    # Triton holds a lone request for the queue delay, which is longer than this timeout.
    with pytest.raises(grpc.InferenceServerException, match="timeout expired"):
        plain_call(model, "grpc", 2, timeout=100_000)
    assert model.calls() == [{"priority_level": 2}, {"priority_level": 3}]
    name = "tritonbatch_wait_seconds_total"
    (wait,) = until(lambda: [s.value for s in model.metrics() if s.name == name and s.value])
    assert wait >= 0.15  # This is most of the delay. The strategy sees it a moment after Triton.
    assert f"{model.name}: without the batch strategy" not in model.log()
    triton.control.unload_model(model.name)


def test_a_model_that_cannot_see_its_levels_says_so_and_a_local_one_keeps_the_budget(
    tmp_path, caplog
):
    budget = 'parameters { key: "max_list_elements" value { string_value: "100" } }'
    body = """
    def predict(self, batch): return {"y": batch["x"].sum(1)}
    def execute(self, requests):
        note({}, lengths=[each.inputs()[0].shape()[1] for each in requests])
        return super().execute(requests)
    """
    files = model_files("x FP32 [-1]", "y FP32 [1]", body, batching=LEVELS, extra=budget)
    folder = write_model(tmp_path / "m", *files)
    LocalModel(folder).close()
    assert f"has no effect. Run: tritonbatch plugin {folder}" in caplog.text
    write_copy(folder / FILE_NAME)
    requests = [{"x": [1] * length} for length in (40, 40, 40, 150, 10, 10)]
    with LocalModel(folder) as model:
        model.execute([*requests, Request({"x": [1] * 20}, priority=1)])
    assert [call["lengths"] for call in calls_in(folder)] == [[20, 40, 40], [40], [150], [10, 10]]
    (folder / "config.pbtxt").write_text(files[0].replace('"100"', '"lots"'))
    with pytest.raises(ValueError, match=r"max_list_elements is 'lots'.*Write: parameters"):
        LocalModel(folder)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_outside_the_scheduler_and_when_compiled_a_network_is_as_before(caplog, local):
    net, x = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()), torch.ones(1, 2)
    expected, scripted = net(x), torch.jit.script(net)
    assert tb.interruptible(scripted) is scripted
    assert "cannot be paused" in caplog.text
    marked = tb.interruptible(tb.interruptible(net))
    for form in (
        marked,
        copy.deepcopy(marked),
        torch.compile(marked, backend="eager", fullgraph=True),
    ):
        assert torch.equal(form(x), expected)
    body = """
    options = tb.Options(scheduler="preemptive")
    def load(self): self.net = torch.compile(tb.interruptible(torch.nn.ReLU()), backend="eager")
    def predict(self, batch): return {"y": self.net(batch["x"])}
    """
    model = local("x FP32 [1]", "y FP32 [1]", body, batching=LEVELS)
    same(model.infer({"x": [2]})["y"], [[2]])
    assert not model.model._tritonbatch.engine.planner.controller.has_seen_pauses


def test_old_work_takes_no_turn_between_an_urgent_request_s_decoding_and_its_call(local):
    body = """
    inputs = {"text": tb.Input(decode=lambda texts: [np.array([int(t)]) for t in texts])}
    options = tb.Options(arrays="numpy", scheduler="preemptive", max_rows=1, max_wait_ms=1)
    def preprocess(self, rows):
        note({}, stage="preprocess", values=[int(row[0]) for row in rows["text"]])
        return {"x": rows["text"]}
    def predict(self, batch):
        note({}, stage="predict", values=batch["x"][:, 0].tolist())
        time.sleep(0.02)
        return {"y": batch["x"]}
    """
    model = local("text BYTES [1]", "y INT64 [1]", body, batching=LEVELS)
    with ThreadPoolExecutor(1) as pool:
        bulk = pool.submit(model.infer, Request({"text": ["3"] * 40}, priority=3))
        until(lambda: calls_in(model.directory, keep=True))
        time.sleep(0.05)
        same(model.infer(Request({"text": ["1"]}, priority=1))["y"], [[1]])
        assert not bulk.done()
    calls = [(call["stage"], call["values"]) for call in model.calls()]
    assert calls[calls.index(("preprocess", [1])) + 1] == ("predict", [1])
