"""Calls that crash a real Triton or leak data, and that the library must never make."""

import functools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as grpc
from harness import (
    GATHER,
    ROOT,
    SERVER_FLAGS,
    Served,
    Triton,
    failed,
    is_before,
    model_files,
    needs,
    ramp,
    same,
)

from tritonbatch._cli.tools import server as servers
from tritonbatch._spec.dtypes import BF16
from tritonbatch.client._arrays import wire_dtype
from tritonbatch.testing import Request

LEVELS = f"{GATHER} priority_levels: 2 default_priority_level: 2"


@pytest.fixture
def served(served):
    """torch's tensors take another way to the server than NumPy's, with traps of its own."""
    return functools.partial(served, arrays="torch")


VIEWS = """
outputs = {"trimmed": tb.Output(like="x"), "half": tb.Output(like="x")}
def predict(self, batch):
    note(batch, numpy=np.__version__)
    x = batch["x"]
    frozen = x[:, :2].numpy().copy()
    frozen.flags.writeable = False
    return {"trimmed": x, "half": x.bfloat16(), "first": x[:, 0], "column": x.bfloat16()[:, :1],
            "spread": x[:, :1].expand(-1, 3), "frozen": frozen, "flag": batch["odd"][:, 0] > 0,
            "same": batch["brain"]}
"""
VIEW_TENSORS = (
    "odd UINT8 [1]; x FP32 [-1]; brain BF16 [2]",
    "trimmed FP32 [-1]; half BF16 [-1]; first FP32 [1]; column BF16 [1]; spread FP32 [3]; "
    "frozen FP32 [2]; flag BOOL [1]; same BF16 [2]",
)


def carried(*parts):
    """A model's parts, with FP16 in the place of BF16 on a Triton that cannot carry that."""
    if is_before("24.08"):
        return [part.replace("BF16", "FP16").replace("bfloat16", "half") for part in parts]
    return parts


def check_views(model):
    brain = np.float16 if is_before("24.08") else wire_dtype(BF16)
    sent = [ramp(2, 3), ramp(1, 6, start=50), ramp(3, 2, start=100)]
    requests = [
        {"x": x, "odd": np.ones((len(x), 1), np.uint8), "brain": x[:, :2].astype(brain)}
        for x in sent
    ]
    for result, x in zip(model.execute(requests), sent, strict=True):
        expected = {
            "trimmed": x,
            "half": x,
            "first": x[:, :1],
            "column": x[:, :1],
            "same": x[:, :2],
        }
        expected |= {"spread": x[:, [0, 0, 0]], "frozen": x[:, :2], "flag": np.ones((len(x), 1))}
        for name, value in expected.items():
            same(result[name].astype(np.float32), value)
    (call,) = model.calls()
    return call["numpy"]


def test_strided_views_and_numpy_arrays_reach_the_client_exactly(served):
    check_views(served(*carried(*VIEW_TENSORS, VIEWS)))


def check_empty_outputs(model):
    for shape in ((1, 3, 0), (2, 0, 0), (2, 0, 3)):
        result = model.infer({"x": np.zeros(shape, np.float32)})
        assert [each.shape for each in result.values()] == [shape] * 2


EMPTY = (
    "x FP32 [-1, -1]",
    "y FP32 [-1, -1]; half BF16 [-1, -1]",
    """
    outputs = {"y": tb.Output(like="x"), "half": tb.Output(like="x")}
    def predict(self, batch): return {"y": batch["x"], "half": batch["x"]}
    """,
)


def test_empty_outputs_have_strides_that_triton_accepts(served):
    check_empty_outputs(served(*carried(*EMPTY), batching=""))


def test_one_failure_for_many_requests_does_not_crash_the_server(served):
    model = served("x FP32 [1]", "y FP32 [1]", "def predict(self, batch): return None")
    for _ in range(3):
        for result in model.execute([{"x": [[1]]}] * 8):
            failed(result, "INTERNAL", "NoneType")
    assert model.triton.control.is_server_live()


def test_nothing_is_raised_or_asked_after_an_early_answer(served):
    body = """
    def load(self):
        from tritonbatch._engine import engine
        asking = engine.find_cancelled
        def broken(call, ask):
            self.seen += [rows.request for rows in call.rows if rows.level == 1]
            assert not ask(self.seen)  # The answered ones are included.
            if call.level == 2:
                raise KeyboardInterrupt
            return asking(call, ask)
        self.seen, engine.find_cancelled = [], broken
    def finalize(self):
        self.seen.clear()  # a request that outlives the stub's shared memory crashes it on exit
        super().finalize()
    def predict(self, batch):
        time.sleep(0.02 * len(batch["x"]))
        return {"y": batch["x"]}
    """
    model = served("x FP32 [1]", "y FP32 [1]", body, batching=LEVELS)
    for _ in range(4):
        urgent, bulk = model.execute(
            [Request({"x": [[level]]}, priority=level) for level in (1, 2)]
        )
        same(urgent["y"], [[1]])
        failed(bulk, "INTERNAL", "a bug in tritonbatch")
    assert "KeyboardInterrupt" in model.log()
    assert model.triton.control.is_server_live()


def test_a_list_never_has_none_ahead_of_tensors_that_may_be_on_a_gpu(served):
    needs("24.06", "early responses")
    body = """
    options = tb.Options(keep_on_device=True, scheduler="inline")
    def predict(self, batch):
        return {"y": batch["x"]}
    def execute(self, requests):
        responses = super().execute(requests)
        note({}, requests=len(requests), returned=responses and len(responses))
        return responses
    """
    model = served("x FP32 [1]", "y FP32 [1]", body, batching=LEVELS)
    results = model.execute([Request({"x": [[level]]}, priority=level) for level in (1, 2)])
    assert [result["y"].item() for result in results] == [1, 2]
    model.infer({"x": [[3]]})
    assert model.calls() == [{"requests": 2, "returned": None}, {"requests": 1, "returned": 1}]


def test_a_request_without_rows_and_unprintable_errors_fail_alone(served):
    body = """
    def predict(self, batch):
        if (batch["x"] == 5).any():
            raise tb.RequestError("nul \\0 and surrogate \\ud800 pass")
        return {"y": batch["x"].sum(1)}
    """
    model = served("x FP32 [-1]", "y FP32 [1]", body)
    empty = grpc.InferInput("x", [0, 0], "FP32").set_data_from_numpy(np.zeros((0, 0), np.float32))
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(model.triton.control.infer, model.name, [empty], client_timeout=20)
        good, odd = model.execute([{"x": [[1, 2]]}, {"x": [[5]]}])
        assert "INVALID_ARGUMENT] input 'x' has shape [0]" in str(pending.exception())
    same(good["y"], [[3]])
    failed(odd, "INVALID_ARG", r"nul \0 and surrogate \ud800 pass")


@pytest.fixture(scope="module")
def numpy2(tmp_path_factory, release):
    """A server whose models find NumPy 2 first, and then this environment's other packages."""
    packages = ROOT / "build" / "numpy2-{}.{}".format(*sys.version_info)
    if not (packages / "numpy").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", packages]
        subprocess.run([*install, "numpy>=2"], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
        server = servers.Server(tmp_path_factory.mktemp("numpy2"), flags=SERVER_FLAGS).__enter__()
    yield Triton(server)
    server.__exit__()


def test_numpy_2_gives_right_numbers_on_an_old_stub(numpy2):
    model = Served(
        numpy2, numpy2.load(*model_files(*carried(*VIEW_TENSORS, VIEWS), arrays="torch"))
    )
    assert check_views(model).startswith("2.")
    files = model_files(*carried(*EMPTY), batching="", arrays="torch")
    check_empty_outputs(Served(numpy2, numpy2.load(*files)))


@pytest.mark.parametrize("tensors", [("x BYTES [1]", "y FP32 [1]"), ("x FP32 [1]", "y BYTES [1]")])
def test_numpy_2_with_bytes_is_refused_at_load_with_the_remedy(numpy2, tensors):
    with pytest.raises(grpc.InferenceServerException, match=r"is BYTES.*numpy<2.*24\.11"):
        numpy2.load(*model_files(*tensors, "def predict(self, batch): return {}"))


def test_texts_that_the_kernel_serialises_arrive_exactly(served):
    model = served("x BYTES [300]", "y BYTES [300]", "def predict(s, b): return {'y': b['x']}")
    sent = [np.array([[b"", b"\xff a ", last] * 100], object) for last in (b"b", b"b\0")]
    for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
        assert result["y"].tolist() == x.tolist()
