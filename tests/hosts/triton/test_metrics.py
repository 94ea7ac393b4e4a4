from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import GATHER, until

from tritonbatch.testing import Request

HISTOGRAMS = ("call_rows", "request_wait_seconds", "request_latency_seconds")
BODY = """
options = tb.Options(scheduler="inline")
inputs = {"x": tb.Input(bounds=(0, 99))}
def predict(self, batch):
    assert not (batch["x"] == 13).any()
    if (batch["x"] == 17).any() and len(batch["x"]) > 1:
        raise MemoryError
    return {"y": batch["x"].sum(1)}
"""


def test_totals_reach_the_prometheus_endpoint(served, release):
    batching = f"priority_levels: 2 default_priority_level: 2 {GATHER}"
    model = served("x INT64 [-1]", "y INT64 [1]", BODY, batching=batching, fresh=True)
    model.execute([{"x": [[1, 2, 3]] * 2}, {"x": [[4]]}, {"x": [[100]]}])
    model.execute([Request({"x": [[value]]}, priority=1) for value in (13, 5)])

    def totals():
        found = {}
        for name, labels, value in model.metrics():
            keys = ("kind", "stage", "level", "code", "le")
            own = [labels[key] for key in keys if key in labels]
            found[" ".join([name.removeprefix("tritonbatch_").removesuffix("_total"), *own])] = (
                value
            )
        return found

    counted = {
        "batches": 2,
        "calls": 2,
        "rows": 4,
        "retries": 2,
        "reruns": 2,
        "narrowed_batching": 0,
        "out_of_memory": 0,
        "gave_way_seconds": 0,
        "call_limit_elements": 0,
        "elements real": 8,
        "elements padding": 2,
        "requests 1": 1,
        "requests 2": 2,
        "answers 1": 1,
        "answers 2": 2,
        "waiting_rows 1": 0,
        "waiting_rows 2": 0,
        "refusals INVALID_ARG": 1,
        "refusals INTERNAL": 1,
    }
    until(lambda: counted.items() <= totals().items())  # a flush sends them one by one
    timed = {name: value for name, value in totals().items() if name not in counted}
    timed = {name: value for name, value in timed.items() if not name.startswith(HISTOGRAMS)}
    stages = ("read", "check", "plan", "collate", "predict", "split", "respond")
    assert timed.keys() == {
        "wait_seconds 1",
        "wait_seconds 2",
        "latency_seconds 1",
        "latency_seconds 2",
        *(f"stage_seconds {stage}" for stage in stages),
    }
    assert min(timed.values()) > 0
    assert timed["latency_seconds 2"] > timed["wait_seconds 2"]
    if not release or release >= "24.08":
        buckets = {
            "call_rows_bucket 1": 1,
            "call_rows_bucket 2": 1,
            "call_rows_bucket 4": 2,
            "call_rows_sum": 4,
            "request_wait_seconds_bucket 1 10": 1,
            "request_wait_seconds_bucket 2 10": 2,
        }
        until(lambda: buckets.items() <= totals().items())
        assert totals()["request_wait_seconds_sum 2"] == pytest.approx(timed["wait_seconds 2"])
    else:
        assert not any(name.startswith(HISTOGRAMS) for name in totals())
    model.infer({"x": [[17, 17]] * 2})
    until(lambda: {"out_of_memory": 1, "call_limit_elements": 2}.items() <= totals().items())


def test_a_warm_up_leaves_the_queue_in_sight_and_levels_make_few_labels(served):
    body = """
    options = tb.Options(scheduler="preemptive", max_rows=1)
    def predict(self, batch):
        if batch["x"].any():
            wait_for("go")
        return {"y": batch["x"]}
    """
    warm_up = """model_warmup { name: "zeros" batch_size: 2
        inputs { key: "x" value { data_type: TYPE_FP32 dims: [1] zero_data: true } } }"""
    levels = "priority_levels: 1000000 default_priority_level: 500"
    model = served("x FP32 [1]", "y FP32 [1]", body, batching=levels, extra=warm_up)

    def waiting():
        found = (each for each in model.metrics() if each.name == "tritonbatch_waiting_rows")
        return {each.labels["level"]: each.value for each in found}

    with ThreadPoolExecutor() as pool:
        requests = [Request({"x": [1]}, priority=level) for level in (1, 2, *range(100, 140))]
        pending = pool.submit(model.execute, requests)
        until(lambda: waiting().items() >= {"2": 1, "500": 0, "other": 40}.items())
        (model.directory / "go").touch()
    assert len(pending.result()) == 42
    until(lambda: waiting() == {"1": 0, "2": 0, "500": 0, "other": 0})
    assert {each.labels.get("level") for each in model.metrics()} == {None, *waiting()}
