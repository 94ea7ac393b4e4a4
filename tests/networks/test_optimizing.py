"""`tb.optimized` and `torch.compile` inside a server: the log, and no compile while serving."""

import numpy as np
import pytest
from harness import same

from tritonbatch._errors import ConfigError
from tritonbatch._tensors.device import TorchDevice

COUNTING = """
def backend(self, graph, _):
    note({}, compiled=True)
    return lambda *args: note({}, ran=True) or graph(*args)
"""


def test_a_compiled_interruptible_network_serves_without_compiling(served):
    body = """
    inputs = {"x": tb.Input(mask="mask", bounds=(0, 98))}
    options = tb.Options(scheduler="preemptive", torch_threads=1)
    def load(self):
        from transformers import BertConfig, BertModel
        real = torch.compile
        torch.compile = lambda *a, **k: real(*a, **k, backend=self.backend)
        sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
        self.plain = BertModel(BertConfig(vocab_size=99, num_hidden_layers=1, **sizes)).eval()
        self.net = tb.interruptible(tb.optimized(self.plain, compile=True))
    def predict(self, batch):
        found, expected = (each(*batch.values()).pooler_output for each in (self.net, self.plain))
        return {"y": (found - expected).abs().amax(1)}
    """
    levels = "priority_levels: 2 default_priority_level: 2 max_queue_delay_microseconds: 50000"
    model = served(
        "x INT64 [-1]", "y FP32 [1]", COUNTING + body.replace("\n    ", "\n"), batching=levels
    )
    for answer in model.execute([{"x": np.arange(length) % 99} for length in (2, 40, 7, 300)]):
        assert answer["y"].item() < 1e-5
    assert {key for call in model.calls() for key in call} == {"ran"}
    own_log = model.log().rpartition(f"loading: {model.name}:")[2]
    assert own_log.count("tb.optimized: BertModel runs with no padding") == 1


def test_a_network_may_be_optimized_while_model_py_is_imported(served):
    body = """
NET = tb.optimized(torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Tanh()).eval())
def predict(self, batch): return {"y": self.NET(batch["x"])}
"""
    model = served("x FP32 [2]", "y FP32 [1]", body)
    assert model.infer({"x": np.ones((3, 2), "f")})["y"].shape == (3, 1)
    own_log = model.log().rpartition(f"loading: {model.name}:")[2]
    assert "tritonbatch: tb.optimized: Sequential runs" in own_log


@pytest.mark.parametrize("text", [False, True], ids=["tensors", "decoded"])
def test_every_allowed_shape_is_compiled_at_load(local, text):
    body = f"""
inputs = {{"x": tb.Input(mask="mask", bounds=(3, 99), **{text} and dict(
    decode=lambda items: [np.array(list(each)) for each in items],
    dims=(-1,), dtype="INT64") or {{}})}}
options = tb.Options(allowed_rows=(1, 4), allowed_lengths=(4, 8, 64), max_elements=64)
def load(self):
    torch._dynamo.reset()
    self.parts = [torch.compile(lambda x, m: (x * m).sum(1), backend=self.backend, dynamic=False)]
def predict(self, batch):
    assert batch["x"][batch["mask"]].min() >= 3
    return {{"y": self.parts[0](batch["x"], batch["mask"])}}
"""
    model = local("x BYTES [1]" if text else "x INT64 [-1]", "y INT64 [1]", COUNTING + body)
    assert sum("compiled" in call for call in model.calls()) == 5
    for lengths in ([3], [5, 8], [40], [2, 2, 4]):
        rows = [{"x": [b"\5" * n] if text else [5] * n} for n in lengths]
        for answer, length in zip(model.execute(rows), lengths, strict=True):
            same(answer["y"], [[5 * length]])
    assert {key for call in model.calls() for key in call} == {"ran"}


def test_a_network_whose_input_cannot_be_guessed_is_warmed_from_the_config(local, monkeypatch):
    body = """
def load(self):
    class Pair(torch.nn.Module):
        def forward(self, a, b): return self.mix(a + b)
    net, real = Pair(), torch.compile
    net.mix = torch.nn.Sequential(torch.nn.Linear(2, 1), torch.nn.Tanh())
    torch.compile = lambda *a, **k: real(*a, **k, backend=self.backend)
    try:
        self.net = tb.optimized(net.eval(), compile=True)
    finally:
        torch.compile = real
def predict(self, batch): return {"y": self.net(batch["a"], batch["b"])}
"""
    model = local("a FP32 [2]; b FP32 [2]", "y FP32 [1]", COUNTING + body)
    assert {"compiled": True} in model.calls()
    for rows in (1, 2, 50):
        assert model.infer(dict.fromkeys("ab", np.ones((rows, 2), "f")))["y"].shape == (rows, 1)
    assert model.calls() == [{"ran": True}] * 3


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_cuda_graphs_on_our_threads_are_refused_where_torch_would_assert(local, monkeypatch):
    import torch

    body = """
    options = tb.Options(scheduler="%s")
    def load(self): self.net = torch.compile(torch.nn.Linear(1, 1), mode="reduce-overhead")
    def predict(self, batch): return {"y": self.net(batch["x"])}
    """
    monkeypatch.setattr(TorchDevice, "is_asynchronous", True)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.raises(ConfigError, match="Upgrade torch, compile in the default mode"):
        local("x FP32 [1]", "y FP32 [1]", body % "preemptive")
    local("x FP32 [1]", "y FP32 [1]", body % "inline")
