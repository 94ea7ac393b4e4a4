import pytest
from harness import GATHER, until

from tritonbatch.testing import Request

HISTOGRAMS = ("call_rows", "request_wait_seconds", "request_latency_seconds")
BODY = """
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
        "out_of_memory": 0,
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
