"""Rows that come back with their state: steps, streams and sequences."""

import asyncio
import contextlib
import gc
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import urllib3
from harness import Served, calls_in, failed, is_before, model_files, same, until

from tritonbatch._tensors.carried import Carried
from tritonbatch._tensors.layout import Layout
from tritonbatch.client import AsyncClient, Client, InferenceError
from tritonbatch.testing import Request

DECOUPLED = "model_transaction_policy { decoupled: true }"
LEVELS = "priority_levels: 2 default_priority_level: 2"
# A call waits for the file named after each of its values that is a multiple of 100.
COUNTDOWN = """
state = {"taken": tb.State(dims=(1,), dtype="INT64", initial=0)}
options = tb.Options(arrays="numpy", until="done", max_wait_ms=60_000, %s)
def predict(self, batch):
    value = batch["start"] - batch["taken"]
    batch["taken"] += 1  # A retry must not see this.
    note({}, values=value[:, 0].tolist())
    for each in value[value %% 100 == 0]:
        wait_for(str(each))
    assert (value != 13).all()
    done = (value <= 1) | (value %% 100 == 98)
    return {"value": value, "taken": batch["taken"], "done": done}
def execute(self, requests):
    responses = super().execute(requests)
    note({}, taken=len(requests))
    return responses
"""


def countdown(deploy, options="", outputs="value INT64 [-1]", **more):
    return deploy("start INT64 [1]", outputs, COUNTDOWN % options, **more)


def noted(model, key):
    return [note[key] for note in calls_in(model.directory, keep=True) if key in note]


def test_steps_are_joined_and_a_failing_row_costs_only_its_request(deploy):
    model = countdown(deploy)
    two, broken, one = model.execute([{"start": [3, 5]}, {"start": [15, 2]}, {"start": [12]}])
    same(two["value"], [[3, 2, 1, 0, 0], [5, 4, 3, 2, 1]])
    failed(broken, "INTERNAL", "AssertionError")
    same(one["value"], [range(12, 0, -1)])


def arrive(model, pool, *requests):
    """Sends the requests in turn, while a call is held."""
    pending = []
    for request in requests:
        taken = sum(noted(model, "taken"))
        pending.append(pool.submit(model.execute, [request]))
        until(lambda taken=taken: sum(noted(model, "taken")) > taken and noted(model, "values"))
    return pending


@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ("", [[100], [3, 99, 2], [2, 98, 1], [1]]),
        ("max_rows=2", [[100], [3, 99], [2, 98], [1, 2], [1]]),
        ("max_state_bytes=8", [[100], [99], [98], [3], [2], [1], [2], [1]]),
    ],
)
def test_rows_join_and_leave_between_steps_urgent_ones_first(local, options, calls):
    model = countdown(local, options, batching=LEVELS)
    with ThreadPoolExecutor() as pool:
        pending = arrive(
            model, pool, {"start": [100]}, {"start": [2]}, Request({"start": [3]}, priority=1)
        )
        (model.directory / "100").touch()
    assert [each.result()[0]["value"].tolist() for each in pending] == [
        [[100, 99, 98]],
        [[2, 1]],
        [[3, 2, 1]],
    ]
    assert noted(model, "values") == calls


def test_a_timeout_ends_a_row_between_steps(local):
    model = countdown(local)
    with ThreadPoolExecutor() as pool:
        (pending,) = arrive(model, pool, Request({"start": [100]}, timeout=0.5))
        time.sleep(0.5)
        (model.directory / "100").touch()
    failed(pending.result()[0], "UNAVAILABLE", "between two steps")
    assert noted(model, "values") == [[100]]


def test_reaching_max_steps_shows_as_an_error_or_in_an_output(local):
    failed(countdown(local, "max_steps=2").execute([{"start": [9]}])[0], "INTERNAL", "max_steps=2")
    model = countdown(local, "max_steps=2", "value INT64 [-1]; done BOOL [1]")
    answer = model.infer({"start": [9, 2]})
    assert (answer["value"].tolist(), answer["done"].tolist()) == (
        [[9, 8], [2, 1]],
        [[False], [True]],
    )


HISTORY = """
inputs = {"x": tb.Input(side="left", mask="new")}
state = {
    "x": tb.State(dims=(-1,), dtype="INT64", side="left", mask="new"),
    "past": tb.State(dims=(2, -1), dtype="INT64", side="left", mask="seen", pad=0),
}
options = tb.Options(until="done", %s)
def predict(self, batch):
    note(batch)
    past = torch.cat([batch["past"], batch["x"][:, None].expand(-1, 2, -1)], 2)
    seen = torch.cat([batch["seen"], batch["new"]], 1)
    total = past[:, 1].sum(1, keepdim=True)  # It counts on zeros in the padding.
    past = past.masked_fill(~seen[:, None], 999)
    # An odd total takes two places, so rows grow unevenly and their masks get holes.
    x, new = (total %% 7).repeat(1, 2), torch.cat([total %% 2 == 1, total >= 0], 1)
    return {"y": total, "past": past, "seen": seen, "x": x, "new": new, "done": seen.sum(1) > 9}
"""


def history_alone(prompt):
    past, totals, new = [], [], list(prompt)
    while len(past) <= 9:
        past += new
        totals.append(sum(past))
        new = [totals[-1] % 7] * (1 + totals[-1] % 2)
    return [totals]


@pytest.mark.parametrize("options", ["", "max_rows=3", "allowed_rows=[4], allowed_lengths=[4, 32]"])
def test_state_grows_and_a_first_step_differs(local, command, options):
    model = local("x INT64 [-1]", "y INT64 [-1]", HISTORY % options)
    prompts = [[1], [2, 3, 4], [5, 1], [6] * 4, [3]]
    for result, prompt in zip(model.execute([{"x": p} for p in prompts]), prompts, strict=True):
        same(result["y"], history_alone(prompt))
    assert max(call["x"][0] for call in model.calls()) > 1


def test_nothing_is_collated_again_while_the_rows_stay_the_same(local, monkeypatch):
    collated, collate = [], Layout.collate
    monkeypatch.setattr(
        Layout,
        "collate",
        lambda s, rows, *more: collated.append((len(rows), *s.index)) or collate(s, rows, *more),
    )
    answer = countdown(local).infer({"start": [12, 12, 6]})
    assert answer["value"].sum(1).tolist() == [78, 78, 21]
    # After the first step, and after the third row has left, the inputs alone are collated once.
    assert collated == [(3, "start", "taken"), (3, "start"), (2, "start", "taken"), (2, "start")]


@pytest.fixture(scope="module")
def streaming(triton):
    files = model_files(
        "start INT64 [1]",
        "value INT64 [-1]",
        COUNTDOWN % "max_steps=50",
        batching="",
        extra=DECOUPLED,
    )
    model = Served(triton, triton.load(*files))
    yield model
    triton.control.unload_model(model.name)


@pytest.fixture(params=["blocking", "asyncio", "stand-in"])
def stream(request, streaming, local):
    """Gives the model, and a function that yields the values of a stream."""
    if request.param != "asyncio":
        model = (
            streaming
            if request.param == "blocking"
            else countdown(local, "max_steps=50", extra=DECOUPLED)
        )
        model.calls()
        yield model, getattr(model, "client", model).stream
        return
    loop, client = asyncio.new_event_loop(), AsyncClient(streaming.url, streaming.name)

    def responses(inputs):
        pending = client.stream(inputs)
        try:
            with contextlib.suppress(StopAsyncIteration):
                while True:
                    yield loop.run_until_complete(anext(pending))
        finally:
            loop.run_until_complete(pending.aclose())

    streaming.calls()
    yield streaming, responses
    loop.run_until_complete(client.close())
    loop.close()


def test_a_stream_sends_each_step_as_it_comes_and_ends_once(stream):
    model, responses = stream
    (model.directory / "100").unlink(missing_ok=True)
    values = (each["value"].item() for each in responses({"start": [101]}))
    assert next(values) == 101  # The next step is still held.
    (model.directory / "100").touch()
    assert list(values) == [100, 99, 98]
    for start, steps, code, words in (
        (15, 2, "INTERNAL", "AssertionError"),
        (70, 50, "INTERNAL", "max_steps=50"),
        ([1, 2], 0, "INVALID_ARG", "2 rows"),
    ):
        got = []
        with pytest.raises(InferenceError) as caught:
            got.extend(responses({"start": start}))
        failed(caught.value, code, words)
        assert len(got) == steps


def test_over_http_the_client_points_to_generate_stream_and_that_streams(served):
    body = """
    options = tb.Options(arrays="numpy", until="done")
    state = {"n": tb.State(dims=(1,), dtype="INT64")}
    def predict(self, b):
        return {"y": b["n"], "n": b["n"] + 1, "done": b["n"][:, 0] >= b["x"][:, 0]}
    """
    extra = "model_transaction_policy { decoupled: true }"
    model = served("x INT64 [1]", "y INT64 [1]", body, batching="", extra=extra)
    url = model.triton.server.url("http")
    with Client(url, model.name) as client, pytest.raises(ValueError) as refused:
        next(client.stream({"x": 2}))
    with Client(url, model.name) as client, pytest.raises(InferenceError, match=r"call stream\(\)"):
        client.infer({"x": 2})
    path = str(refused.value).split()[-1]
    events = urllib3.request("POST", url + path, json={"x": 2}, headers={"Connection": "close"})
    assert [json.loads(each)["y"] for each in events.data.split(b"data: ")[1:]] == [0, 1, 2]


def test_a_stream_whose_client_has_gone_stops(stream):
    model, responses = stream
    (model.directory / "200").unlink(missing_ok=True)
    with contextlib.closing(responses({"start": [201]})) as values:
        next(values)
        until(lambda: [200] in noted(model, "values"))
    time.sleep(0.3)  # The server has to hear of it.
    (model.directory / "200").touch()
    assert [each["value"].item() for each in responses({"start": [1]})] == [1]
    assert noted(model, "values") == [[201], [200], [1]]


TOTAL = """
inputs = {"x": tb.Input(bounds=(0, 99))}
state = {"total": tb.State(dims=(1,), dtype="FP32", initial=0.5)}
options = tb.Options(arrays="numpy", max_state_bytes=24, plan="single")
def predict(self, batch):
    controls = {k: list(map(str, batch[k].ravel())) for k in batch.keys() - {"x", "total"}}
    note({"x": batch["x"]}, **controls)
    batch["total"] += batch["x"].sum(1, keepdims=True)
    assert (batch["x"] != 13).all()
    return {"total": batch["total"]}
"""
CONTROLS = """control_input [
  { name: "START" control { kind: CONTROL_SEQUENCE_START fp32_false_true: [0, 1] } },
  { name: "END" control { kind: CONTROL_SEQUENCE_END int32_false_true: [5, 7] } },
  { name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 } } ]"""
DELAY = "max_queue_delay_microseconds: 100000"
STRATEGIES = {
    "oldest": f"oldest {{ max_candidate_sequences: 8 {DELAY} }}",
    "direct": f"direct {{ {DELAY} minimum_slot_utilization: 0.5 }}",
    "controls": f"direct {{ {DELAY} minimum_slot_utilization: 0.5 }} {CONTROLS}",
}


def totalling(deploy, strategy, idle_seconds=30):
    idle = f"max_sequence_idle_microseconds: {idle_seconds * 1e6:.0f}"
    extra = f"sequence_batching {{ {idle} {strategy} }}"
    return deploy(
        "x FP32 [-1]", "total FP32 [1]", TOTAL, batching=None, extra=extra, max_batch_size=8
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_state_follows_the_sequence_and_chunks_share_calls(deploy, strategy):
    def converse(name):
        totals, number = [], names.index(name)
        with getattr(model, "client", model).sequence(name) as sequence:
            together.wait(30)
            for chunk in [[1] * (1 + number), [13], [100], [2, 2], [3]][: 5 - number % 2]:
                try:
                    totals.append(sequence.infer({"x": chunk})["total"].item())
                except InferenceError as error:
                    totals.append(error.code)
        return totals

    model, together = totalling(deploy, STRATEGIES[strategy]), threading.Barrier(3)
    names = [7, 8, 9] if strategy == "controls" or is_before("24.05") else [7, "7", "é"]
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(converse, names))
    refused = ["INTERNAL", "INVALID_ARG"]
    if getattr(model, "url", "").startswith("http") and is_before("23.12"):
        refused[0] = "INVALID_ARG"
    assert found == [[1.5, *refused, 5.5, 8.5], [2.5, *refused, 6.5], [3.5, *refused, 7.5, 10.5]]
    if not isinstance(model, Served):  # The stand-in has no queue, so it is handed a list.
        flags = {"sequence_start": True, "sequence_end": True}
        model.execute([Request({"x": [1] * n}, sequence_id=n, **flags) for n in (1, 2, 3)])
    calls = model.calls()
    assert [3, 3] in [call["x"] for call in calls]
    assert max(call["x"][0] for call in calls) <= 3  # No placeholder was among them.
    with getattr(model, "client", model).sequence(7) as sequence:
        same(sequence.infer({"x": [1]}, last=True)["total"], [[1.5]])
    controls = {"START": ["1.0"], "END": ["7"], "ID": ["7"]} if strategy == "controls" else {}
    assert model.calls() == [{"x": [1, 1], **controls}]


def test_a_start_resets_and_the_state_limit_turns_new_sequences_away(local):
    def send(name, start=False, end=False):
        return Request({"x": [1]}, sequence_id=name, sequence_start=start, sequence_end=end)

    model = totalling(local, STRATEGIES["oldest"])
    results = model.execute([send(1, True), send(1), send(1, True), send(1, end=True), send(1)])
    assert [each["total"].item() for each in results[:4]] == [1.5, 2.5, 1.5, 2.5]
    failed(results[4], "INVALID_ARG", "no state for this sequence")
    model.execute([send(name, True) for name in range(1, 7)])
    running, new = model.execute([send(1), send(7, True)])
    same(running["total"], [[2.5]])
    failed(new, "UNAVAILABLE", "max_state_bytes")


def test_an_abandoned_sequence_is_freed_and_the_gauges_show_it(served):
    def gauges():
        found = {each.name: each.value for each in model.metrics()}
        return [found.get(f"tritonbatch_{name}") for name in ("live_rows", "state_bytes")]

    model = totalling(served, STRATEGIES["oldest"], idle_seconds=0.5)
    model.client.sequence().infer({"x": [1]})
    until(lambda: gauges() == [1, 4])
    until(lambda: gauges() == [0, 0])


@pytest.mark.parametrize(
    ("extra", "more"), [(DECOUPLED, "until='done'"), ("sequence_batching { }", "")]
)
@pytest.mark.parametrize(("total", "status"), [("past.sum(1)", 0), ("past.mean(1)", 1)])
def test_check_compares_whole_streams_and_sequences(local, command, extra, more, total, status):
    body = f"""
    inputs, options = {{"x": tb.Input(mask="new")}}, tb.Options({more})
    state = {{"past": tb.State(dims=(-1,), dtype="FP32", mask="seen")}}
    def predict(self, batch):
        past = torch.cat([batch["past"], batch["x"]], 1)
        seen = torch.cat([batch["seen"], batch["new"]], 1)
        late = batch["seen"].any(1)  # The first step is always right.
        return {{"y": {total} * late, "past": past, "seen": seen, "done": seen.sum(1) > 40}}
    """
    model = local("x FP32 [-1]", "y FP32 [1]", body, extra=extra, batching="" if more else None)
    found, text = command("check", model.directory)
    assert (found, "output 'y' differs" in text) == (status, bool(status)), text


STATE = "state = {'s': tb.State(dims=(1,), dtype='FP32')}\n"


@pytest.mark.parametrize(
    ("body", "extra", "words"),
    [
        ("def predict(self, batch): yield batch", "", r"predict yields.*tb\.State.*decoupled"),
        ("async def predict(self, batch): yield batch", "", "predict yields"),
        (f"{STATE}predict = dict", "", 'no next step.*until="done"'),
        (
            f"{STATE}predict = dict\noptions = tb.Options(scheduler='preemptive')",
            "sequence_batching { }",
            "in order",
        ),
        ("state = {'s': tb.State(dims=(-1,), dtype='FP32')}", "", 'mask="name" or lengths='),
    ],
)
def test_what_cannot_work_is_refused_at_load(local, body, extra, words):
    with pytest.raises(ValueError, match=words):
        local("x FP32 [1]", "y FP32 [1]", body, extra=extra, batching=None)


def test_a_state_of_the_model_s_own_kind_is_refused_at_load(local):
    body = "state = {'calls': 0}\ndef predict(self, batch): return {'y': batch['x']}"
    with pytest.raises(ValueError, match=r"state is .* give it another name"):
        local("x FP32 [1]", "y FP32 [1]", body)


def test_bench_measures_streams_and_sequences(command, streaming, served, tmp_path):
    (tmp_path / "s.json").write_text("[3, 3]".replace("3", '{"start": 5}'))
    quick = ("--url", streaming.url, "--seconds=0.4", "--concurrency=2")
    status, text = command("bench", streaming.name, "--samples=s.json", *quick)
    assert (status, "first ms" in text) == (0, True), text
    (result,) = json.loads((tmp_path / "bench/results.json").read_text())["results"]
    assert 0 < result["first_response_ms"] <= result["p99_ms"]
    assert result["responses_per_second"] > result["throughput"]
    model = totalling(served, "oldest { max_candidate_sequences: 8 }")
    status, text = command("bench", model.name, *quick, "--samples", samples_of(tmp_path))
    assert status == 0, text


def samples_of(folder):
    (folder / "chunks.json").write_text("[[1, 2], [3]]")
    return folder / "chunks.json"


def test_one_sequence_s_bad_state_does_not_fail_another_with_the_same_input(local):
    body = """
    options = tb.Options(arrays="numpy")
    state = {"sum": tb.State(dims=(1,), dtype="INT8")}
    def predict(self, batch):
        return {"sum": batch["sum"] + batch["x"], "y": batch["sum"] + batch["x"]}
    """
    extra = "sequence_batching { oldest { max_candidate_sequences: 8 } }"
    model = local("x INT64 [1]", "y INT64 [1]", body, batching=None, extra=extra)
    model.execute([Request({"x": x}, sequence_id=x, sequence_start=True) for x in (127, 1)])
    full, other = model.execute([Request({"x": 1}, sequence_id=name) for name in (127, 1)])
    failed(full, "INTERNAL", "state 'sum'")
    same(other["y"], [[2]])


def test_a_sequence_of_a_decoupled_model_starts_again_if_its_first_call_is_refused(served):
    async def converse():
        async with AsyncClient(model.url, model.name) as client, client.sequence() as sequence:
            found = []
            for x in (100, 1, 100, 2):
                with contextlib.suppress(InferenceError):
                    found.append((await sequence.infer({"x": [x]}))["total"].item())
            return found

    narrow = CONTROLS.replace("UINT64", "INT32")
    extra = f"{DECOUPLED} sequence_batching {{ oldest {{ max_candidate_sequences: 8 }} {narrow} }}"
    model = served("x FP32 [-1]", "total FP32 [1]", TOTAL, batching=None, extra=extra)
    found = []
    with model.client.sequence() as sequence:
        for x in (100, 1, 100, 2):
            with contextlib.suppress(InferenceError):
                found.append(sequence.infer({"x": [x]})["total"].item())
    assert found == asyncio.run(converse()) == [1.5, 3.5]


def test_a_waiting_row_does_not_keep_its_whole_call_s_state_alive(local):
    body = """
    options = tb.Options(arrays="numpy", until="done", max_rows=2)
    state = {"past": tb.State(dims=(1,), dtype="INT64")}
    def predict(self, batch):
        self.look()
        if batch["past"][0, 0] == 1 and len(batch["x"]) > 1:
            raise MemoryError  # So one row waits while the other takes its step.
        return {"y": batch["past"], "past": batch["past"] + 1, "done": batch["past"] == 2}
    """
    model, alive = local("x INT64 [1]", "y INT64 [1]", body), []
    model.model.look = lambda: alive.append(
        [o.rows for o in gc.get_objects() if type(o) is Carried]
    )
    gc.collect()
    same(model.infer({"x": [1, 2]})["y"], [[2], [2]])
    assert alive[1:3] == [[2], []]
