"""With priority levels and nothing else, an optimized network is paused wherever that is safe."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import until

from tritonbatch.testing import Request

LEVELS = "priority_levels: 3 default_priority_level: 2"
BODY = """
import threading
lock, buffer, notes = threading.Lock(), np.zeros(1), []
class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def forward(self, x):
        return torch.at_each_block(x) + self.weight
def load(self):
    self.net = tb.optimized(torch.nn.Sequential(*(self.Block() for _ in range(3))).eval())
    self.sum = torch.zeros(1)
def predict(self, batch):
    x = batch["x"]
    %s
"""
KEPT = {
    "nothing": "return {'y': self.net(x) + x}",
    "an attribute": "self.x = x; return {'y': self.net(x) + self.x}",
    "an array": "self.buffer[:] = x[0]; return {'y': self.net(x) + self.buffer[0]}",
    "a tensor": "self.sum.copy_(x[0]); return {'y': self.net(x) + self.sum}",
    "a global": "global kept; kept = x; return {'y': self.net(x) + kept}",
    "a list": "self.notes.append(x); y = self.net(x) + sum(self.notes); self.notes.clear(); return {'y': y}",  # noqa: E501
    "a late note": "y = self.net(x); self.net.last = x; return {'y': y + self.net.last}",
    "a lock": "with self.lock: return {'y': self.net(x) + x}",
}


@pytest.mark.parametrize("kept", KEPT)
def test_a_call_is_paused_unless_it_keeps_something_and_is_right_either_way(
    local, monkeypatch, kept
):
    def at_each_block(x):
        blocks.append(int(x.flatten()[0]))
        if blocks[-1] == 100:
            gate.wait(30)
        return x

    blocks, gate = [], threading.Event()
    monkeypatch.setattr(torch, "at_each_block", at_each_block, raising=False)
    monkeypatch.setattr("tritonbatch._engine.preemptive._BLOCKED_SECONDS", 0.2)
    model = local("x FP32 [1]", "y FP32 [1]", BODY % KEPT[kept], batching=LEVELS)
    driver = model.model._tritonbatch._preemptive
    for _ in range(2):
        model.infer({"x": [50]})
    with ThreadPoolExecutor(2) as pool:
        bulk = pool.submit(model.infer, {"x": [100]})
        until(lambda: 100 in blocks)
        urgent = pool.submit(model.infer, Request({"x": [10]}, priority=1))
        until(lambda: driver.count_waiting().get(1))
        gate.set()
        assert [each.result(30)["y"].item() for each in (bulk, urgent)] == [203, 23]
    order = blocks[blocks.index(100) :]
    if kept == "nothing":
        assert order == [100, 10, 11, 12, 101, 102]
    elif kept == "a late note":
        assert order == [100, 10, 11, 12, 101, 102, 100, 101, 102]
    else:
        assert order == [100, 101, 102, 10, 11, 12]


@pytest.mark.parametrize(
    ("batching", "extra", "is_preemptive"),
    [
        (LEVELS, "", True),
        ("", "", False),
        (f"{LEVELS} default_queue_policy {{ max_queue_size: 4 }}", "", False),
        (LEVELS, 'parameters { key: "max_list_elements" value { string_value: "9" } }', False),
        (LEVELS, 'parameters { key: "scheduler" value { string_value: "inline" } }', False),
    ],
)
def test_levels_make_a_model_preemptive_unless_its_config_relies_on_triton_s_queue(
    local, batching, extra, is_preemptive
):
    body = "def predict(self, b): return {'y': ['tritonbatch' == __import__('threading').current_thread().name]}"  # noqa: E501
    model = local("x FP32 [1]", "y BOOL [1]", body, batching=batching, extra=extra)
    assert model.infer({"x": [1]})["y"].item() == is_preemptive
