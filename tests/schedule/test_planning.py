import numpy as np
import pytest
from harness import failed, ramp, same

ECHO = """
inputs = {"x": tb.Input(%s)}
outputs = {"y": tb.Output(like="x")}
options = tb.Options(%s)
def predict(self, batch):
    note(batch, least=batch["x"].min().item())
    %s
    return {"y": batch["x"] * 2}
"""


def echo(deploy, declared="", options="", work="", **more):
    return deploy("x FP32 [-1]", "y FP32 [-1]", ECHO % (declared, options, work), **more)


def shapes_for(model, *shapes):
    sent = [ramp(*shape, start=1 + 1000 * index) for index, shape in enumerate(shapes)]
    for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
        same(result["y"], x * 2)
    return sorted(call["x"] for call in model.calls())


def test_a_long_row_runs_apart_within_max_elements(local):
    model = echo(local, options="max_elements=8192")
    assert shapes_for(model, *[(1, 8)] * 15, (1, 4096), *[(1, 8)] * 16) == [[1, 4096], [31, 8]]
    failed(model.execute([{"x": ramp(1, 8193)}])[0], "INVALID_ARG", "[8193]", "max_elements=8192")


def test_a_large_request_is_cut_shares_calls_and_is_rejoined(deploy):
    model = echo(deploy, "side='left'", "max_rows=4, plan='single'")
    assert shapes_for(model, (10, 3), (2, 5)) == [[4, 3], [4, 3], [4, 5]]


def test_only_allowed_sizes_are_seen_and_filler_reaches_no_one(deploy):
    model = echo(deploy, "pad=1", "allowed_rows=[8], allowed_lengths=[4, 16], plan='single'")
    assert shapes_for(model, (1, 2), (2, 3)) == [[8, 4]]
    assert shapes_for(model, (9, 5)) == [[8, 16], [8, 16]]
    model.infer({"x": [[7, 7, 7, 7]]})
    assert model.calls()[0]["least"] == 7  # the filler is a copy of a real row
    failed(model.execute([{"x": ramp(1, 17)}])[0], "INVALID_ARG", "[1, 17]", "at most 16")


def test_packed_rows_have_no_padding(deploy):
    work = "assert batch['o'].dtype is torch.int32 and batch['o'].tolist()[-1] == len(batch['x'])"
    model = echo(deploy, "packed='o'", work=work)
    assert shapes_for(model, (2, 3), (1, 50), (3, 1)) == [[59]]


def test_packed_rows_can_be_cut_and_filled(local):
    model = echo(local, "packed='o'", "allowed_rows=[4]")
    assert shapes_for(model, (5, 2), (1, 7)) == [[8], [13]]


def test_filler_keeps_every_packed_input_within_max_elements(local):
    body = """
    inputs = {"a": tb.Input(packed="m"), "b": tb.Input(packed="n")}
    options = tb.Options(allowed_rows=[1, 8], max_elements=100)
    def predict(self, batch):
        return {"y": [len(batch["b"])] * (len(batch["n"]) - 1)}
    """
    model = local("a FP32 [-1]; b FP32 [-1]", "y FP32 [1]", body)
    results = model.execute([{"a": [1], "b": [1] * 20}, {"a": [1, 1], "b": [1]}])
    assert max(result["y"].item() for result in results) <= 100


def test_allowed_lengths_for_a_hook_s_rows_need_their_dims_at_load(local):
    body = """
    options = tb.Options(allowed_lengths=[8])
    def preprocess(self, rows): return rows
    def predict(self, batch): return {"y": [batch["x"].shape[1]]}
    """
    with pytest.raises(ValueError, match=r"tb\.Input\(dims="):
        local("x FP32 [-1]", "y FP32 [1]", body)
    model = local("x FP32 [-1]", "y FP32 [1]", body + "inputs = {'x': tb.Input(dims=(-1,))}")
    same(model.infer({"x": [1, 2]})["y"], [[8]])


def test_a_model_that_pays_for_padding_gets_sorted_calls(local, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    model = echo(local, work="self.spend(0.002 + 1e-4 * batch['x'].numel())")
    model.model.spend = lambda seconds: clock.append(clock.pop() + seconds)
    shapes = [(1, 200), *[(1, 4)] * 10, (1, 199), (2, 5)]
    history = [shapes_for(model, *shapes) for _ in range(12)]
    assert history[0] == [[14, 200]]
    assert history[-3:] == [[[2, 200], [12, 5]]] * 3


def test_a_batch_that_the_model_keeps_is_never_overwritten(local):
    model = echo(local, work="self.kept.append(batch['x'])")
    model.model.kept = []
    for value in range(4):
        model.infer({"x": np.full((1, 200_000), value)})
    assert [each.unique().tolist() for each in model.model.kept] == [[0], [1], [2], [3]]


@pytest.mark.parametrize("hook", ["", "def preprocess(self, rows): return rows"])
def test_an_input_that_is_not_ragged_is_never_padded(local, hook):
    body = """
    options = tb.Options(scheduler="preemptive")
    def predict(self, batch):
        time.sleep(0.002)
        return {"y": batch["w"].mean(1)}
    """
    model = local("x FP32 [-1]; w FP32 [-1] allow_ragged_batch: false", "y FP32 [1]", body + hook)
    results = model.execute([{"x": [[1]], "w": np.ones((1, 2 + n % 3))} for n in range(60)])
    assert [result["y"].item() for result in results] == [1] * 60


def test_the_budgets_hold_for_an_unpadded_network_too(local):
    body = """
    inputs, options = {"x": tb.Input(mask="m")}, tb.Options(max_elements=64)
    def load(self):
        from transformers import BertConfig, BertModel
        config = BertConfig(num_hidden_layers=1, hidden_size=12, intermediate_size=8, vocab_size=9)
        self.net = tb.unpadded(BertModel(config).eval())
    def predict(self, batch):
        note(batch)
        return {"y": self.net(batch["x"], batch["m"]).pooler_output}
    """
    model = local("x INT64 [-1]", "y FP32 [12]", body)
    model.execute([{"x": [1] * length} for length in (30, 2, 3, 4)])
    assert sorted(call["x"] for call in model.calls()) == [[1, 30], [3, 4]]


def test_torch_threads_sets_the_instance_s_threads(served):
    body = "def predict(self, batch): return {'y': batch['x'] * torch.get_num_threads()}"
    extra = 'parameters { key: "torch_threads" value { string_value: "3" } }'
    model = served("x INT64 [1]", "y INT64 [1]", body, batching="", extra=extra)
    assert model.infer({"x": 1})["y"].item() == 3
