"""Rules that must hold for preparation, first steps and later steps, under either driver."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import calls_in, failed, is_before, model_files, same, until, write_model

from tritonbatch._engine.preparation import Preparation
from tritonbatch.testing import LocalModel, Request

DECOUPLED = "model_transaction_policy { decoupled: true }"
LEVELS = "priority_levels: 2 default_priority_level: 2"
DRIVERS = pytest.mark.parametrize("scheduler", ["inline", "preemptive"])


def notes(model):
    return calls_in(model.directory, keep=True)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(40) as pool:
        yield pool


@pytest.fixture
def clock(monkeypatch):
    """The model's cost is whatever it adds to this clock."""
    now = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: now[0])
    return lambda seconds: now.append(now.pop() + seconds)


def test_under_a_response_cache_no_hook_can_act_on_parameters(local):
    body = """
    options = tb.Options(arrays="numpy")
    def predict(self, batch): return {"y": batch["x"] * batch.row_parameters[0].get("scale", 1)}
    def scale(self, results): return results.parameters.get("scale", 1)
    def fan_in(self, results): return {"y": [y * %s for y in results["y"]]}
    """
    parts, cache = ("x FP32 [1]", "y FP32 [1]"), "response_cache { enable: true }"
    request = Request({"x": [3]}, parameters={"scale": 10})
    for factor, in_predict in (("self.scale(results)", "1"), ("1", 'batch.row_parameters[0]["a"]')):
        source = body.replace('batch.row_parameters[0].get("scale", 1)', in_predict) % factor
        model = local(*parts, source, extra=cache)
        for result in model.execute([request, {"x": [3]}]):
            failed(result, "INTERNAL")
        assert "Remove from the config: response_cache" in model.log()
    same(local(*parts, body % "self.scale(results)").infer(request)["y"], [[300]])


def test_a_request_is_never_cut_for_its_input_function(tmp_path):
    config, source = model_files("x BYTES [1]", "y BYTES [1]", "pass", max_batch_size=3)
    source += """
options = tb.Options(arrays="numpy", scheduler="preemptive")
def model_fn(model_dir): pass
def input_fn(body, kind): return np.array(json.loads(body)) - np.mean(json.loads(body))
def predict_fn(data, model): return data
def output_fn(rows, accept): return json.dumps(rows.tolist())
TritonPythonModel = tb.script(globals())
"""
    with LocalModel(write_model(tmp_path / "m", config, source)) as model:
        answers = model.execute([{"x": "[1, 2, 6]"}] * 300)
    assert {each["y"].item() for each in answers} == {b"[-2.0, -1.0, 3.0]"}


@DRIVERS
def test_a_setting_that_cannot_be_compared_fails_its_own_request(local, scheduler):
    body = f"""
    inputs = {{"x": tb.Input(decode=tb.decode.json())}}
    options = tb.Options(arrays="numpy", group_by="lang", scheduler="{scheduler}")
    def preprocess(self, rows): return {{"lang": [each["lang"] for each in rows["x"]]}}
    def predict(self, batch): return {{"y": batch["lang"]}}
    """
    texts = ('{"lang": "fr"}', '{"lang": {"a": 1}}', '{"lang": "de"}')
    first, bad, last = local("x BYTES [1]", "y BYTES [1]", body).execute([{"x": t} for t in texts])
    assert (first["y"].item(), last["y"].item()) == (b"fr", b"de")
    failed(bad, "INVALID_ARG", "'lang' holds a dict")


PROMPTS = """
inputs = {"x": tb.Input(side="left", mask="new")}
state = {
    "x": tb.State(dims=(-1,), dtype="INT64", side="left", mask="new"),
    "past": tb.State(dims=(-1, 4), dtype="INT64", side="left", mask="seen"),
}
options = tb.Options(arrays="numpy", until="done", max_wait_ms=60_000, %s)
spend = staticmethod(lambda seconds: None)
def predict(self, batch):
    x, seen = batch["x"], np.hstack([batch["seen"], batch["new"]])
    note({}, x=list(x.shape), lengths=batch["new"].sum(1).tolist(), first=not batch["seen"].any())
    if x[0, -1] == 100:
        wait_for("go")
    self.spend(0.01 + 4e-4 * x.size)
    past = np.concatenate([batch["past"], np.repeat(x[..., None], 4, 2)], 1)
    token = x[:, -1:] %% 100 - 1
    state = {"x": token, "new": token > -9, "past": past, "seen": seen}
    return {"y": token, "done": token < 1, **state}
def execute(self, requests):
    return super().execute(requests) or note({}, taken=len(requests))
"""


def prompts(local, options="", **more):
    return local("x INT64 [-1]", "y INT64 [-1]", PROMPTS % options, **more)


def arrive(model, pool, requests):
    taken = sum(each.get("taken", 0) for each in notes(model))
    pending = pool.submit(model.execute, requests)
    until(lambda: sum(each.get("taken", 0) for each in notes(model)) == taken + len(requests))
    return pending


@pytest.mark.parametrize("warm", [False, True])
def test_first_steps_are_cut_by_cost_and_sliced(local, pool, clock, warm):
    model = prompts(local, "time_slice_ms=200", batching=LEVELS)
    model.model.spend = clock
    for length in (8, 500, 30, 200, 8, 100) * warm:
        model.infer({"x": [2] * length})
    model.calls()
    model.execute([{"x": [2] * length} for length in (500, *[8] * 31)])
    firsts = [each["x"] for each in model.calls() if each.get("first")]
    assert sorted(firsts)[0] == [1, 500]
    assert sum(rows for rows, length in firsts if length == 8) == 31
    assert len(firsts) == 2 or not warm  # While the cost is unknown, steps start small.
    bulk = arrive(model, pool, [{"x": [100] * 500}] * 9)
    urgent = arrive(model, pool, [Request({"x": [3] * 5}, priority=1)])
    (model.directory / "go").touch()
    same(urgent.result(30)[0]["y"], [[2, 1, 0]])
    assert len(bulk.result(30)) == 9
    firsts = [each["lengths"] for each in model.calls() if each.get("first")]
    assert 5 in firsts[0] + firsts[1]
    assert max(map(sum, firsts)) <= 1000


def test_max_elements_is_for_inputs_and_not_for_state(local):
    same(prompts(local, "max_elements=12").infer({"x": [40] * 10})["y"], [range(39, -1, -1)])


def test_state_beyond_allowed_lengths_is_refused_alone_and_in_a_batch(local):
    model = prompts(local, "allowed_lengths=(4, 8)")
    for neighbours in ([], [{"x": [3]}]):
        long, *short = model.execute([{"x": [30]}, *neighbours])
        failed(long, "INVALID_ARG", "state 'past' has grown to 9", "at most 8", "allowed_lengths")
    same(short[0]["y"], [[2, 1, 0]])


GROWING = """
state = {"past": tb.State(dims=(-1,), dtype="UINT8", lengths="n")}
options = tb.Options(arrays="numpy", until="done", max_state_bytes=1 << 20, max_wait_ms=1)
held = {}
def predict(self, batch):
    n = batch["n"] + (64 << 10)
    done = n >= 512 << 10
    self.held.update(zip(batch["x"][:, 0].tolist(), (n * ~done).tolist()))
    note({}, held=sum(self.held.values()), started=batch["x"][batch["n"] == 0, 0].tolist())
    if 100 in batch["x"]:
        wait_for("go")
    return {"y": n, "past": np.zeros((len(n), n.max()), np.uint8), "n": n, "done": done}
def execute(self, requests):
    return super().execute(requests) or note({}, taken=len(requests))
"""


def test_growing_state_is_bounded_and_an_urgent_row_is_the_next_to_start(local, pool):
    model = local("x INT64 [1]", "y INT64 [1]", GROWING, batching=LEVELS)
    bulk = arrive(model, pool, [{"x": [number]} for number in range(100, 132)])
    until(lambda: any("held" in each for each in notes(model)))
    time.sleep(0.01)  # The bulk rows that wait are now old enough for turns of their own.
    urgent = arrive(model, pool, [Request({"x": [1]}, priority=1)])
    (model.directory / "go").touch()
    assert {each["y"].item() for each in (*bulk.result(30), *urgent.result(30))} == {512 << 10}
    calls = [each for each in notes(model) if "held" in each]
    assert 1 << 19 < max(each["held"] for each in calls) <= (1 << 20) + (512 << 10)
    assert 1 in next(each["started"] for each in calls[1:] if each["started"])


def test_only_the_last_step_of_a_fixed_output_is_kept(local):
    body = """
    state = {"n": tb.State(dims=(1,), dtype="INT64")}
    options = tb.Options(arrays="numpy", until="done")
    def predict(self, batch):
        import tracemalloc
        n = batch["n"] + 1
        tracemalloc.start() if n.item() == 1 else note({}, bytes=tracemalloc.get_traced_memory()[0])
        n.item() == 40 and tracemalloc.stop()
        return {"y": np.full((1, 1 << 16), n.item(), np.float32), "n": n, "done": n == 40}
    """
    model = local("x INT64 [1]", "y FP32 [65536]", body)
    assert model.infer({"x": [0]})["y"].min() == 40
    assert max(each["bytes"] for each in model.calls()) < 4 << 18


@pytest.mark.parametrize("declared", ["", "'box': tb.Output(dims=(2, 2))"])
def test_a_fixed_result_for_fan_in_is_declared_or_refused(local, declared):
    body = f"""
    state, outputs = {{"n": tb.State(dims=(1,), dtype="INT64")}}, {{{declared}}}
    options = tb.Options(arrays="numpy", until="done")
    def predict(self, batch):
        n = batch["n"] + 1
        return {{"box": n[..., None] * np.ones((2, 2)), "token": n[:, 0], "n": n, "done": n == 4}}
    def fan_in(self, results):
        return {{"y": [str([results[name][0].tolist() for name in ("box", "token")])]}}
    """
    (result,) = local("x INT64 [1]", "y BYTES [1]", body).execute([{"x": [0]}])
    if declared:
        assert result["y"].item() == b"[[[4.0, 4.0], [4.0, 4.0]], [1, 2, 3, 4]]"
    else:
        failed(result, "INTERNAL", '"box": tb.Output(dims=(2, 2))')


def test_plan_single_holds_under_the_preemptive_driver(local):
    body = """
    options = tb.Options(arrays="numpy", scheduler="preemptive", plan="single", time_slice_ms=1)
    def predict(self, batch): return note(batch) or time.sleep(0.01) or {"y": batch["x"].sum(1)}
    """
    model = local("x FP32 [-1]", "y FP32 [1]", body, batching=LEVELS)
    model.infer({"x": np.ones((20, 300))})
    assert model.calls() == [{"x": [20, 300]}]


def test_a_row_keeps_its_context_and_sees_its_own_parameters(deploy):
    body = """
    options = tb.Options(arrays="numpy", until="done")
    failures = [ValueError]
    def predict(self, batch):
        note(batch)
        for context in batch.context:
            context["steps"] = context.get("steps", 0) + 1
        steps = np.array([each["steps"] for each in batch.context])
        if len(steps) > 1 and steps.max() == 2 and self.failures:
            raise self.failures.pop()
        seeds = [each.get("seed", 0) for each in batch.row_parameters]
        return {"y": steps + seeds, "done": steps == 4}
    """
    model = deploy("x INT64 [1]", "y INT64 [-1]", body, fresh=True)
    seeded, plain = model.execute([Request({"x": [0, 0]}, parameters={"seed": 70}), {"x": [0]}])
    same(seeded["y"], [[71, 72, 73, 74]] * 2)
    same(plain["y"], [[1, 2, 3, 4]])
    assert {"x": [3, 1]} in model.calls()


def test_cancelled_streams_stop_beside_a_live_one_of_another_group(local):
    body = """
    options = tb.Options(arrays="numpy", until="done", group_by="kind", max_steps=10**6)
    def predict(self, batch):
        note({}, **batch.parameters)
        time.sleep(0.002)
        return {"y": batch["x"], "done": batch["x"] < 0}
    """
    model = local("x INT64 [1]", "y INT64 [1]", body, extra=DECOUPLED)
    live, *others = (
        model.stream(Request({"x": [1]}, parameters={"kind": n > 0})) for n in range(31)
    )
    for each in (live, *others):
        next(each)
    for each in others:
        each.close()
    until(lambda: model.model._tritonbatch.engine.steps.held()[0] == 1)
    model.calls()
    until(lambda: len(notes(model)) > 5)
    assert {each["kind"] for each in notes(model)} == {False}
    live.close()


def test_too_many_rows_are_refused_before_any_is_copied(local, monkeypatch):
    monkeypatch.setattr(
        "tritonbatch._engine.fan_out.each_row", lambda c: c if len(c) < 9 else 1 / 0
    )
    body = """
    options = tb.Options(arrays="numpy")
    def fan_out(self, row): return {"x": np.broadcast_to(row["x"], (10**6, 1))}
    predict = dict
    """
    (result,) = local("x FP32 [1]", "y FP32 [1]", body).execute([{"x": [1]}])
    failed(result, "INVALID_ARG", "1000000 rows", "max_fan_out=4096")
    monkeypatch.setattr("tritonbatch._engine.trimming.Trimmer.divide", lambda *_: 1 / 0)
    body = "inputs = {'x': tb.Input(trim='m')}\noptions = tb.Options(join='rows')\npredict = dict"
    tensors = "x INT64 [-1, 2] allow_ragged_batch: false; m INT64 [-1, 2] allow_ragged_batch: false"
    model = local(tensors, "y FP32 [-1]", body, max_batch_size=0, batching=None)
    (result,) = model.execute([dict.fromkeys("xm", np.ones((400_000, 2), int))])
    failed(result, "INVALID_ARG", "400000 rows", "max_queue_rows=4096")


def test_bulk_decoding_holds_up_neither_the_model_nor_urgent_work(local, pool):
    body = """
    options = tb.Options(arrays="numpy", scheduler="preemptive")
    def load(self):
        import threading
        decoder = tb.decode.audio()
        def read(item):
            note({}, decoding=item.decode())
            item == b"long" and wait_for("go")
            return np.ones(len(item), np.float32)
        decoder._decode = read
        self.inputs = {"x": tb.Input(decode=decoder)}
    def predict(self, batch): return {"y": batch["x"].sum(1)}
    """
    model = local("x BYTES [1]", "y FP32 [1]", body, batching=LEVELS)
    short, long = (pool.submit(model.infer, {"x": [name]}) for name in ("a", "long"))
    until(lambda: {"decoding": "long"} in notes(model))
    same(model.infer(Request({"x": ["xy", "z", "w"]}, priority=1))["y"], [[2], [1], [1]])
    assert not long.done()
    (model.directory / "go").touch()
    assert [each.result(30)["y"].item() for each in (short, long)] == [1, 4]


def test_two_levels_may_finish_decoding_at_the_same_moment(local):
    body = """
    inputs = {"x": tb.Input(decode=tb.decode.audio())}
    inputs["x"].decode._decode = lambda item: np.ones(len(item), np.float32)
    options = tb.Options(arrays="numpy", scheduler="preemptive")
    def predict(self, batch): return {"y": batch["x"].sum(1)}
    """
    together, met = threading.Barrier(2, timeout=30), []

    def in_lockstep(frame, *_):
        """Neither decoding thread starts a line until both have finished the one before."""
        if (
            frame.f_code is not Preparation.run.__code__
            or frame.f_locals["rows"][0].stages_left < 2
        ):
            return None
        met.append(together.wait())
        return in_lockstep

    model = local("x BYTES [1]", "y FP32 [1]", body, batching=LEVELS)
    threading.settrace(in_lockstep)
    try:
        results = model.execute([Request({"x": ["a" * n]}, priority=n) for n in (1, 2)])
    finally:
        threading.settrace(None)
    for result, expected in zip(results, (1, 2), strict=True):
        same(result["y"], [[expected]])
    assert met


def test_a_bulk_request_as_large_as_the_queue_leaves_room_for_urgent_ones(local, pool):
    body = """
    options = tb.Options(arrays="numpy", scheduler="preemptive")
    def predict(self, batch): return note(batch) or wait_for("go") or {"y": batch["x"]}
    def execute(self, requests): return super().execute(requests) or note({}, taken=len(requests))
    """
    model = local("x INT64 [1]", "y INT64 [1]", body, batching=LEVELS, max_batch_size=4096)
    bulk = arrive(model, pool, [{"x": [2] * 4096}])
    until(lambda: any("x" in each for each in notes(model)))
    urgent = arrive(model, pool, [Request({"x": [1] * 9}, priority=1)])
    (model.directory / "go").touch()
    assert [each.result(30)[0]["y"].sum() for each in (urgent, bulk)] == [9, 8192]


def test_a_decorated_async_predict_is_awaited_and_an_async_check_overlaps_it(local, pool):
    body = """
    options = tb.Options(scheduler="preemptive")
    async def load(self):
        import asyncio
        self.checked = asyncio.Event()
    async def check(self, request):
        if request["x"].item() == 2:
            self.checked.set()
    @torch.no_grad()
    async def predict(self, batch):
        import asyncio
        note(batch)
        await asyncio.wait_for(self.checked.wait(), 20)
        return {"y": batch["x"] * torch.is_inference_mode_enabled()}
    """
    model = local("x INT64 [1]", "y INT64 [1]", body)
    first = pool.submit(model.infer, {"x": [1]})
    until(lambda: notes(model))
    assert [model.infer({"x": [2]})["y"].item(), first.result(30)["y"].item()] == [2, 1]


def test_sequences_without_a_row_axis_are_batched_and_kept_in_order(served, pool):
    body = """
    options = tb.Options(arrays="numpy", join="stack")
    state = {"text": tb.State(dims=(1,), dtype="INT64")}
    def predict(self, batch):
        note(batch)
        time.sleep(0.02)
        text = batch["text"] * 10 + batch["x"]
        return {"y": text, "text": text}
    """
    extra = "sequence_batching { oldest { max_candidate_sequences: 8 } }"
    model = served("x INT64 [1]", "y INT64 [1]", body, max_batch_size=0, batching=None, extra=extra)

    def converse(number):
        with model.client.sequence() as sequence:
            return [sequence.infer({"x": [digit]})["y"].item() for digit in (number, 2, 3)]

    assert list(pool.map(converse, range(6))) == [[n, 10 * n + 2, 100 * n + 23] for n in range(6)]
    assert max(each["x"][0] for each in model.calls()) > 1


def test_the_log_says_why_a_joined_input_is_never_padded(local):
    body = """
    inputs, outputs = {"x": tb.Input(%s)}, {"y": tb.Output(like="x")}
    options = tb.Options(arrays="numpy", join="stack")
    predict = dict
    """
    parts = ("x FP32 [-1] allow_ragged_batch: false", "y FP32 [-1]")
    for declared, warned in (("ragged=True", False), ("max_length=9", True)):
        model = local(*parts, body % declared, max_batch_size=0, batching=None)
        assert ("'x' is never padded" in model.log()) == warned


def test_the_queue_and_the_times_of_a_stream_reach_the_metrics(served, pool):
    body = """
    options = tb.Options(arrays="numpy", until="done", max_rows=1)
    state = {"n": tb.State(dims=(1,), dtype="INT64")}
    def predict(self, batch):
        wait_for("go")
        return {"y": batch["n"], "n": batch["n"] + 1, "done": batch["n"] == 2}
    """
    model = served("x INT64 [1]", "y INT64 [1]", body, batching="", extra=DECOUPLED)

    def values(*names):
        found = {each.name: each.value for each in model.metrics()}
        return [found.get(f"tritonbatch_{name}") for name in names]

    streams = [pool.submit(list, model.client.stream({"x": [0]})) for _ in range(8)]
    until(lambda: values("waiting_rows") == [7])
    (model.directory / "go").touch()
    assert [len(each.result(30)) for each in streams] == [3] * 8
    until(lambda: values("waiting_rows", "answers_total") == [0, 8])
    if not is_before("24.08"):
        names = (f"{each}_seconds_count" for each in ("first_response", "between_responses"))
        names = [*names, "request_latency_seconds_count"]
        until(lambda: values(*names) == [8, 16, 8])
