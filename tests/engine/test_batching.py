"""Each test runs on the stand-in, and on the real server over gRPC and HTTP."""

import numpy as np
import pytest
from harness import failed, is_before, ramp, same

from tritonbatch._spec.dtypes import BYTES, DTYPES
from tritonbatch.client._arrays import wire_dtype
from tritonbatch.testing import Request


def test_a_fixed_shape_model_needs_only_predict(deploy):
    body = """
    def predict(self, batch):
        note(batch, grad=torch.is_grad_enabled(), device=str(batch["x"].device))
        return {"y": batch["x"] * 2}
    """
    model = deploy("x FP32 [5]", "y FP32 [5]", body)
    for counts in ((1, 3, 2), (50, 30)):
        sent = [ramp(rows, 5, start=1000 * rows) for rows in counts]
        for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
            same(result["y"], x * 2)
        assert model.calls() == [{"x": [sum(counts), 5], "grad": False, "device": "cpu"}]


def test_ragged_requests_are_padded_masked_and_trimmed(deploy):
    body = """
    inputs = {"x": tb.Input(pad=1, mask="m", lengths="n")}
    outputs = {"y": tb.Output(like="x"), "seen": tb.Output(), "square": tb.Output(like="x")}
    options = tb.Options(max_retries=0)  # A check would find that "seen" shows the padding.
    def predict(self, batch):
        note(batch)
        x = batch["x"]
        assert torch.equal(batch["m"].sum(1), batch["n"])
        return {"y": x[..., None].expand(-1, -1, 2), "seen": x, "square": x[:, None] * x[..., None]}
    """
    model = deploy("x INT32 [-1]", "y INT32 [-1, 2]; seen INT32 [-1]; square INT32 [-1, -1]", body)
    sent = [ramp(1, 15, dtype=np.int32), ramp(3, 20, dtype=np.int32), np.zeros((1, 0), np.int32)]
    for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
        same(result["y"], np.stack([x, x], -1))
        same(result["square"], x[:, None] * x[..., None])
    assert model.calls() == [{"x": [5, 20], "m": [5, 20], "n": [5]}]
    same(model.execute([{"x": [[7, 8, 2]]}, {"x": [[5] * 6]}])[0]["seen"], [[7, 8, 2, 1, 1, 1]])
    model.calls()
    model.infer({"x": [[7, 8, 2]]})
    assert model.calls() == [{"x": [1, 3], "m": [1, 3], "n": [1]}]


def test_every_dtype_makes_the_round_trip(deploy):
    dtypes = {n: d for n, d in DTYPES.items() if n != "BF16" or not is_before("24.08")}
    body = f"""
    inputs = {{name: tb.Input(side="left") for name in {list(dtypes)}}}
    outputs = {{name + "_out": tb.Output(like=name) for name in inputs}}
    def predict(self, batch):
        note({{}}, types=[str(value.dtype) for value in batch.values()])
        return {{name + "_out": value for name, value in batch.items()}}
    """
    model = deploy(
        *(";".join(f"{name}{end} {name} [-1]" for name in dtypes) for end in ("", "_out")),
        body,
        arrays="torch",
    )

    def values(dtype, rows, length):
        edges = [b"", b"a\0", b"\xff\xfe"] if dtype is BYTES else [*dtype.range, 1]
        return np.resize(np.array(edges, dtype=wire_dtype(dtype)), (rows, length))

    requests = [
        {name: values(d, *shape) for name, d in dtypes.items()} for shape in ((2, 3), (1, 5))
    ]
    for result, request in zip(model.execute(requests), requests, strict=True):
        for name, sent in request.items():
            assert result[f"{name}_out"].dtype == sent.dtype
            assert result[f"{name}_out"].tolist() == sent.tolist()
    (call,) = model.calls()
    assert {"torch.bool", "torch.uint64", "object"} < set(call["types"])
    assert ("torch.bfloat16" in call["types"]) == ("BF16" in dtypes)


def test_bf16_works_or_is_refused_with_the_release_that_it_needs(served):
    body = "options = tb.Options(arrays='numpy')\ndef predict(s, b): return {'y': b['x']}"
    model = served("x FP32 [1]", "y BF16 [1]", body, batching="")
    assert model.infer({"x": 1.5})["y"].astype(np.float32).item() == 1.5


def test_outputs_are_cut_by_lengths_and_by_counts(deploy):
    body = """
    inputs = {"x": tb.Input(lengths="n", mask="m")}
    outputs = {"up": tb.Output(lengths="twice"), "wrong": tb.Output(like="x"),
               "found": tb.Output(counts="count", pad=-1), "words": tb.Output()}
    def predict(self, batch):
        x, hits = batch["x"], batch["m"] & (batch["x"] > 2)
        up = x.repeat_interleave(2, 1)
        return {"up": up, "wrong": up, "twice": 2 * batch["n"], "count": hits.sum(1),
                "found": x[hits][:, None].expand(-1, 2),
                "words": [["w"] * n for n in batch["n"].tolist()]}
    """
    outputs = "up FP32 [-1]; wrong FP32 [-1]; found FP32 [-1, 2]; count INT32 [1]; words BYTES [-1]"
    model = deploy("x FP32 [-1]", outputs, body, arrays="torch")
    sent = [ramp(1, 4), ramp(1, 10), np.float32([[1, 3, 4], [5, 1, 1]]), np.float32([[1]])]
    results = model.execute(
        [Request({"x": x}, outputs=["up", "found", "count", "words"]) for x in sent]
    )
    for result, x in zip(results, sent, strict=True):
        same(result["up"], x.repeat(2, 1))
        same(result["words"], np.full(x.shape, b"w", object))
    same(results[2]["found"], [[[3, 3], [4, 4]], [[5, 5], [-1, -1]]])
    same(results[2]["count"], [[2], [1]])
    same(results[3]["found"], np.zeros((1, 0, 2)))
    (result,) = model.execute([Request({"x": sent[0]}, outputs=["wrong"])])
    failed(result, "INTERNAL", "'wrong'", "[1, 8]", "expected 4")


def test_group_by_and_defaults(deploy):
    body = """
    inputs = {"scale": tb.Input(default=10), "shift": tb.Input(default=1)}
    outputs = {"y": tb.Output(like="x")}
    options = tb.Options(group_by=["punctuate"])
    def predict(self, batch):
        note({"x": batch["x"]}, **batch.parameters)
        sign = -1 if batch.parameters.get("punctuate") is True else 1
        return {"y": sign * batch["x"] * batch["scale"] + batch["shift"]}
    """
    inputs = "x FP32 [-1]; scale FP32 [1] optional: true; shift FP32 [-1] optional: true"
    model = deploy(inputs, "y FP32 [-1]", body)
    flags = (True, False, True, 1)
    results = model.execute(
        [
            Request({"x": [[1, 2]]}, parameters={"punctuate": f, "other": i})
            for i, f in enumerate(flags)
        ]
    )
    assert [result["y"].tolist() for result in results] == [[[-9, -19]], [[11, 21]]] * 2
    assert sorted((call["x"][0], repr(call["punctuate"])) for call in model.calls()) == [
        (1, "1"),
        (1, "False"),
        (2, "True"),
    ]
    a, b = model.execute([{"x": [[1]], "scale": [[3]], "shift": [[0]]}, {"x": [[1, 2], [3, 4]]}])
    same(a["y"], [[3]])
    same(b["y"], [[11, 21], [31, 41]])


def test_reshape(deploy):
    body = """
    outputs = {"z": tb.Output(like="v")}
    def predict(self, batch):
        note(batch)
        return {"y": batch["x"] + 1, "kept": batch["x"][:, None], "z": batch["v"]}
    """
    scalar, pairs = "FP32 [1] reshape { shape: [] }", "FP32 [-1, 4] reshape { shape: [-1, 2, 2] }"
    model = deploy(f"x {scalar}; v {pairs}", f"y {scalar}; kept {scalar}; z {pairs}", body)
    requests = [{"x": ramp(rows, 1), "v": ramp(rows, 4 - rows, 4)} for rows in (1, 2)]
    for result, request in zip(model.execute(requests), requests, strict=True):
        same(result["y"], request["x"] + 1)
        same(result["kept"], request["x"])
        same(result["z"], request["v"])
    assert model.calls() == [{"x": [3], "v": [3, 3, 2, 2]}]


def test_max_batch_size_zero_adds_no_axis(deploy):
    body = """
    inputs = {"x": tb.Input(mask="m")}
    def predict(self, batch):
        note(batch)
        return {"y": batch["x"].T, "total": batch["x"].sum(), "text": ["done"]}
    """
    inputs = "x FP32 [-1, 3] allow_ragged_batch: false"
    model = deploy(
        inputs,
        "y FP32 [3, -1]; total FP32 [1]; text BYTES [1]",
        body,
        max_batch_size=0,
        batching=None,
    )
    for result, rows in zip(
        model.execute([{"x": ramp(rows, 3)} for rows in (2, 4)]), (2, 4), strict=True
    ):
        same(result["y"], ramp(rows, 3).T)
        same(result["total"], [ramp(rows, 3).sum()])
        assert result["text"].tolist() == [b"done"]
    assert sorted(model.calls(), key=str) == [{"x": [2, 3], "m": [2]}, {"x": [4, 3], "m": [4]}]


def test_only_requested_outputs_are_touched(deploy):
    body = """
    def predict(self, batch):
        # Any copy of this one would need 4 TB.
        huge = torch.zeros(1).expand(len(batch["x"]), 1_000_000, 1_000_000)
        return {"small": batch["x"], "large": huge}
    """
    model = deploy("x FP32 [2]", "small FP32 [2]; large FP32 [1000000, 1000000]", body)
    for result in model.execute([Request({"x": [[1, 2]]}, outputs=["small"])] * 2):
        assert {name: value.tolist() for name, value in result.items()} == {"small": [[1, 2]]}


def test_a_class_of_its_own_uses_a_batcher(deploy):
    body = """
    def initialize(self, args):
        predict = lambda batch: {"y": batch["x"] + 1}
        self.batcher = tb.Batcher(args, predict, outputs={"y": tb.Output(like="x")})
    def execute(self, requests):
        return self.batcher.execute(requests)
    """
    model = deploy("x FP32 [-1]", "y FP32 [-1]", body, base="")
    results = model.execute([{"x": ramp(1, 2)}, {"x": ramp(2, 3)}])
    same(results[0]["y"], ramp(1, 2) + 1)
    same(results[1]["y"], ramp(2, 3) + 1)


def test_a_model_that_reuses_its_output_buffer_leaks_nothing(deploy):
    body = """
    options = tb.Options(max_rows=2)
    buffer = np.zeros((2, 3), np.float32)
    def predict(self, batch):
        note(batch)
        rows = len(batch["x"])
        self.buffer[:rows] = batch["x"]
        return {"y": self.buffer[:rows]}
    """
    model = deploy("x FP32 [3]", "y FP32 [3]", body)
    sent = [ramp(rows, 3, start=100 * index) for index, rows in enumerate((1, 5, 1))]
    for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
        same(result["y"], x)
    assert sorted(call["x"][0] for call in model.calls()) == [1, 2, 2, 2]


def test_warm_up_and_several_instances(served):
    body = """
    inputs = {"x": tb.Input(mask="m", bounds=(0, 9))}
    def predict(self, batch):
        (HERE / f"ran-{os.getpid()}-{len(batch['x'])}").touch()
        return {"y": batch["x"].sum(1)}
    """
    extra = """
    instance_group { kind: KIND_CPU count: 2 }
    model_warmup { name: "w" batch_size: 3
      inputs { key: "x" value { data_type: TYPE_INT64 dims: [4] zero_data: true } } }
    """
    model = served("x INT64 [-1]", "y INT64 [1]", body, extra=extra, batching="")
    assert len(list(model.directory.glob("ran-*-3"))) == 2
    results = model.execute([{"x": [[2] * size]} for size in range(1, 30)])
    assert [result["y"].item() for result in results] == list(range(2, 60, 2))


@pytest.mark.parametrize(
    ("returned", "expected"),
    [
        ("x[:, 0].double()", [[1], [4]]),
        ("x[:, :1].long().numpy()", [[1], [4]]),
        ("x[:, :1].bfloat16()", [[1], [4]]),
        ("x[:, :1].tolist()", [[1], [4]]),
        ("list(x[:, :1])", [[1], [4]]),
    ],
)
def test_outputs_are_brought_to_the_configured_form(local, returned, expected):
    body = f"def predict(self, b):\n    x = b['x']\n    return {{'y': {returned}, 'spare': None}}"
    result = local("x FP32 [3]", "y FP32 [1]", body).infer({"x": ramp(2, 3)})["y"]
    assert result.dtype == np.float32
    same(result, expected)
