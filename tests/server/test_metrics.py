import re

import urllib3
from harness import GATHER, until

from tritonbatch.testing import Request

BODY = """
inputs = {"x": tb.Input(bounds=(0, 99))}
def predict(self, batch):
    assert not (batch["x"] == 13).any()
    return {"y": batch["x"].sum(1)}
"""


def test_totals_reach_the_prometheus_endpoint(served):
    batching = f"priority_levels: 2 default_priority_level: 2 {GATHER}"
    model = served("x INT64 [-1]", "y INT64 [1]", BODY, batching=batching, fresh=True)
    model.execute([{"x": [[1, 2, 3]] * 2}, {"x": [[4]]}, {"x": [[100]]}])
    model.execute([Request({"x": [[value]]}, priority=1) for value in (13, 5)])

    def totals():
        text = urllib3.request("GET", f"{model.triton.server.url('metrics')}/metrics").data.decode()
        lines = re.findall(rf'tritonbatch_(\w+)_total{{(.*model="{model.name}".*)}} (\S+)', text)
        own = r'(?:kind|stage|level|code)="(\w+)"'
        return {" ".join([name, *re.findall(own, labels)]): float(n) for name, labels, n in lines}

    counted = {
        "batches": 2,
        "calls": 2,
        "rows": 4,
        "retries": 2,
        "elements real": 8,
        "elements padding": 2,
        "requests 1": 1,
        "requests 2": 2,
        "refusals INVALID_ARG": 1,
        "refusals INTERNAL": 1,
    }
    until(lambda: counted.items() <= totals().items())  # a flush sends them one by one
    timed = {name: value for name, value in totals().items() if name not in counted}
    stages = ("read", "check", "plan", "collate", "predict", "split", "respond")
    assert timed.keys() == {
        "wait_seconds 1",
        "wait_seconds 2",
        *(f"stage_seconds {stage}" for stage in stages),
    }
    assert min(timed.values()) > 0
