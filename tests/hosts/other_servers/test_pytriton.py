from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
from harness import calls_in, failed, ramp, same
from pages import HOST_PAGE, code_blocks

from perf.servers import pytriton
from tritonbatch._cli.main import main
from tritonbatch.client import Client, InferenceError

SCRIPT = """
import json, sys, traceback
import numpy as np
from pytriton.model_config import DynamicBatcher, ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig
import tritonbatch as tb
from tritonbatch.hosts.pytriton import batched

def predict(batch):
    with open("calls", "a") as file:
        names = [frame.f_code.co_name for frame, _ in traceback.walk_stack(None)]
        if "_rerun" not in names:
            print(json.dumps(list(batch["x"].shape)), file=file)
    assert not (batch["x"] == 13).any(), __file__
    y = batch["x"] * batch["scale"]
    return {"y": y, "words": np.full(y.shape, "w"), "first": y[:, : int((y != 14).all())]}

def unmasked_mean(batch):
    return {"y": batch["x"].float().mean(1)}

def softmax_over_rows(batch):
    return {"y": batch["x"][:, 0].float().softmax(0)}

def ports():
    return TritonConfig(http_address="127.0.0.1", http_port=int(sys.argv[1]), allow_metrics=False,
                        grpc_address="127.0.0.1", grpc_port=int(sys.argv[2]))

ragged = lambda name, dtype: Tensor(name=name, dtype=dtype, shape=(-1,))
batcher = DynamicBatcher(250_000, priority_levels=3, default_priority_level=2)
model = batched(
    predict,
    [ragged("x", np.int64), Tensor(name="scale", dtype=np.int64, shape=(1,), optional=True)],
    [ragged("y", np.int64), ragged("words", bytes), ragged("first", np.int64)],
    ModelConfig(max_batch_size=100, batcher=batcher),
    inputs={"x": tb.Input(bounds=(0, 999)), "scale": tb.Input(default=2)},
    outputs={"y": tb.Output(like="x"), "words": tb.Output(like="x"), "first": tb.Output()},
)
with Triton(config=ports()) as triton:
    triton.bind("m", **model)
    for wrong in (unmasked_mean, softmax_over_rows):
        tensors = [ragged("x", np.int64)], [Tensor(name="y", dtype=np.float32, shape=(1,))]
        config = ModelConfig(max_batch_size=100, batcher=batcher)
        triton.bind(wrong.__name__, **batched(wrong, *tensors, config))
    triton.bind("other", lambda requests: [], [ragged("x", np.int64)], [ragged("y", np.int64)])
    triton.serve()
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("pytriton")
    (home / "server.py").write_text(SCRIPT)
    names = ["m", "other", "unmasked_mean", "softmax_over_rows"]
    with pytriton(home / "server.py", home, names) as urls:
        yield home, urls


@pytest.fixture(params=["grpc", "http"])
def execute(server, request):
    home, urls = server
    calls_in(home)
    with Client(urls[request.param], "m") as client, ThreadPoolExecutor(8) as pool:

        def run(*rows, levels=None, **options):
            pairs = zip(rows, levels or [None] * len(rows), strict=True)
            pending = [pool.submit(client.infer, {"x": x}, level, **options) for x, level in pairs]
            return [each.exception() or each.result() for each in pending], calls_in(home)

        yield run


def test_ragged_requests_share_a_call(execute):
    sent = [
        ramp(1, 15, dtype=int, start=100),
        ramp(3, 20, dtype=int, start=200),
    ]
    results, calls = execute(*sent)
    for result, x in zip(results, sent, strict=True):
        assert not isinstance(result, Exception), result
        assert list(result) == ["y", "words", "first"]
        same(result["y"], x * 2)
        same(result["words"], np.full(x.shape, b"w", object))
    assert calls == [[4, 20]]


@pytest.mark.parametrize(
    ("name", "expected"), [("unmasked_mean", [2, 5, 7]), ("softmax_over_rows", [1, 1, 1])]
)
def test_a_model_that_depends_on_its_batch_gets_the_answers_alone(server, name, expected):
    with Client(server[1]["grpc"], name) as client, ThreadPoolExecutor(3) as pool:
        answers = pool.map(client.infer, [{"x": [x]} for x in ([2], [4, 5, 6], [6, 8])])
        assert [each["y"].item() for each in answers] == expected


def test_a_bad_request_fails_alone(execute):
    (good, outside, raised), _ = execute([[1, 2]], [[1000]], [[13]], outputs=["y"])
    assert {name: value.tolist() for name, value in good.items()} == {"y": [[2, 4]]}
    failed(outside, "INVALID_ARG", "holds 1000")
    failed(raised, "INTERNAL", "AssertionError")
    assert "server.py" not in raised.message


def test_the_client_s_priority_orders_the_calls(execute):
    results, calls = execute([[1] * 9000] * 40, [[2]], levels=[3, 1])
    assert not any(isinstance(result, InferenceError) for result in results)
    assert calls == [[1, 1], [40, 9000]]
    assert "1 to 3" in str(execute([[1]], levels=[4])[0][0])


def test_bench_does_not_count_refusals_as_answers(server, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    (tmp_path / "s.json").write_text("[[1], [1000, 2], [1, 2, 3]]")
    assert main(["bench", "m", "--url", server[1]["grpc"], f"--samples={tmp_path}/s.json"]) == 1
    assert "holds 1000" in capsys.readouterr().err


def test_other_models_keep_their_config(server):
    with grpc.InferenceServerClient(server[1]["grpc"].removeprefix("grpc://")) as client:
        flags = [
            client.get_model_config(n).config.input[0].allow_ragged_batch for n in ("m", "other")
        ]
    assert flags == [True, False]


def test_the_example_in_the_docs(tmp_path):
    (code,) = (code for _, path, code in code_blocks(HOST_PAGE) if path == "server.py")
    code = code.replace("8000", "int(sys.argv[1])").replace("8001", "int(sys.argv[2])")
    (tmp_path / "server.py").write_text(f"import sys\n{code}")
    with (
        pytriton(tmp_path / "server.py", tmp_path, ["total"]) as urls,
        Client(urls["grpc"], "total", 1) as client,
    ):
        same(client.infer({"x": [[1, 2], [3]]})["total"], [[3], [3]])


def test_an_empty_output_is_that_request_s_error(execute):
    (empty,), _ = execute([[7]])
    failed(empty, "INTERNAL", "'first' is empty", "PYTRITON_NO_TENSORSTORE=1")


def test_empty_tensors_work_without_the_tensor_store(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTRITON_NO_TENSORSTORE", "1")
    (tmp_path / "server.py").write_text(SCRIPT)
    with (
        pytriton(tmp_path / "server.py", tmp_path, ["m", "other"]) as urls,
        Client(urls["grpc"], "m") as client,
    ):
        result = client.infer({"x": np.zeros((2, 0), int)})
    assert [value.shape for value in result.values()] == [(2, 0)] * 3
