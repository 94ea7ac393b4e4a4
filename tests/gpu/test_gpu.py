"""Needs only torch, NumPy and pytest: `make test-gpu`.

Most tests also run on the CPU, which keeps the tests themselves in order where there is no GPU.
"""

import os
import subprocess
import sys

import numpy as np
import pytest
import reference
import torch

import tritonbatch as tb
from tritonbatch._engine.definition import Definition, Hooks
from tritonbatch._engine.engine import Engine
from tritonbatch._engine.inline import Inline
from tritonbatch._engine.records import HostCapabilities
from tritonbatch._schedule.records import Request
from tritonbatch._spec.config import ModelConfig
from tritonbatch._tensors import cuda, pytorch, staging


@pytest.fixture
def gpu(request):
    if not torch.cuda.is_available():
        (pytest.fail if request.config.getoption("--require-gpu") else pytest.skip)(
            "there is no GPU"
        )
    torch.cuda.set_device(torch.cuda.device_count() - 1)
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


def moved(requests, device):
    """Torch tensors go to the device and NumPy arrays stay, so the lists mix the two."""
    return [
        {name: v.to(device) if isinstance(v, torch.Tensor) else v for name, v in request.items()}
        for request in requests
    ]


def model(device, predict, dtype="INT64", **options):
    tensor = {"data_type": f"TYPE_{dtype}", "dims": [-1], "allow_ragged_batch": True}
    config = {
        "max_batch_size": 256,
        "input": [{"name": "x", **tensor}],
        "output": [{"name": "y", **tensor}],
    }
    inputs = {"x": tb.Input(mask="m", lengths="n", bounds=(0, 999))}
    declared = (inputs, {"y": tb.Output(like="x")}, tb.Options(plan="single", **options))
    definition = Definition(ModelConfig.read(config), Hooks(predict=predict), *declared, device)
    engine = Engine(definition, HostCapabilities())
    inline = Inline(engine)

    def execute(rows):
        requests = [Request(None, {"x": row}, 0.0, {}) for row in rows]
        responses = inline.answer(requests)
        return [
            each["y"] if isinstance(each, dict) else each for each in map(responses.get, requests)
        ]

    execute.engine = engine
    return execute


def rows_of(count):
    return [np.full((1 + n % 2, 1 + 7 * n % 50), n) for n in range(count)]


def test_collate_and_split(device):
    for seed in range(300):
        requests, inputs = reference.random_case(seed)
        batch = tb.collate(moved(requests, device), inputs, device)
        assert all(isinstance(v, np.ndarray) or v.device == device for v in batch.values())
        reference.assert_same(batch, reference.collate(requests, inputs))
        for part, request in zip(tb.split(batch), requests, strict=True):
            reference.assert_same(part, request)


@pytest.mark.parametrize("with_kernel", [True, False])
def test_host_rows_padded_on_the_device_and_the_fallback(gpu, with_kernel):
    stager = staging.Stager(
        cuda.CudaChannel(gpu), cuda.load_kernel(gpu) if with_kernel else None, 0
    )
    with torch.cuda.stream(torch.cuda.Stream(gpu)):
        for seed in range(300):
            requests, inputs = reference.random_case(seed)
            batch = stager.collate(reference.layout_of(inputs), moved(requests, gpu), 2**30)
            reference.assert_same(batch, reference.collate(requests, inputs))


def test_the_device_kernel_passes_its_check_at_load(gpu):
    assert "device kernel" in model(gpu, dict).engine.device.description


@pytest.mark.parametrize("options", [{}, {"max_rows": 5}, {"keep_on_device": True, "max_rows": 1}])
def test_answers_are_right_when_the_model_lags_behind_the_host(device, options):
    square = torch.ones((2048, 2048) if device.type == "cuda" else (2, 2), device=device)

    def predict(batch):
        assert {tensor.device for tensor in batch.values()} == {device}
        return {"y": batch["x"] + (square @ square @ square)[0, 0].long() * 0 + 1}

    rows = rows_of(40)
    for answer, row in zip(model(device, predict, **options)(rows), rows, strict=True):
        kept = device.type == "cuda" and "keep_on_device" in options
        assert isinstance(answer, torch.Tensor if kept else np.ndarray)
        assert answer.tolist() == (row + 1).tolist()


def test_bounds_hold_for_rows_that_are_on_the_device_already(device):
    rows = [torch.tensor([[1, value]], device=device) for value in (999, 1000, -1)]
    good, high, low = model(device, lambda batch: {"y": batch["x"]})(rows)
    assert good.tolist() == [[1, 999]]
    assert "holds 1000" in high.message
    assert "holds -1" in low.message


def test_transfers_do_not_grow_with_the_requests(gpu):
    execute = model(gpu, lambda batch: {"y": batch["x"] + 1})
    for count in (2, 100):
        execute(rows_of(count))
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
        ) as profile:
            execute(rows_of(count))
        names = [event.name for event in profile.events()]
        assert [sum(f"Memcpy {way}" in name for name in names) for way in ("HtoD", "DtoH")] == [
            1,
            1,
        ]


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_bounds_hold_for_the_wide_unsigned_types(device, dtype):
    rows = [torch.from_numpy(np.array([[1, n]], dtype)).to(device) for n in (999, 60_000)]
    good, high = model(device, lambda batch: {"y": batch["x"]}, dtype.upper())(rows)
    assert (good.tolist(), "holds 60000," in high.message) == ([[1, 999]], True)


def test_a_tuple_of_tensors_is_refused(device):
    for answer in model(device, lambda batch: {"y": tuple(batch["x"])})([np.ones((1, 2), int)] * 2):
        assert "tuple of tensors" in answer.message


def test_staged_batches_are_the_same_kind_of_tensor_as_the_first(device):
    kinds = []
    execute = model(
        device, lambda b: kinds.append(b["x"].is_inference()) or {"y": b["x"]}, max_rows=1
    )
    execute(rows_of(3))
    assert set(kinds) == {False}


def test_a_large_batch_leaves_no_pinned_memory_behind(gpu):
    execute = model(gpu, lambda batch: {"y": batch["x"]})
    row = np.ones((1, staging.PINNED_BYTES // 8 + 1), np.int64)
    assert execute([row])[0].shape == row.shape
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] <= staging.PINNED_BYTES


@pytest.mark.parametrize("kept", ["input", "output of another model"])
def test_a_tensor_that_triton_frees_is_copied(gpu, kept):
    memory = torch.ones(1 << 20, device=gpu)
    place = gpu if kept == "input" else "cpu"
    copy = pytorch.from_capsule(pytorch.to_capsule(memory), place, copy=True)
    pytorch.synchronize()
    memory.zero_()
    assert (copy.sum(), isinstance(copy, np.ndarray)) == (1 << 20, place == "cpu")


def test_a_real_dead_context_is_fatal_for_all_and_does_not_abort_the_process(gpu):
    code = """
import torch
from test_gpu import model, rows_of
table = torch.zeros(5, device="cuda", dtype=torch.int64)
execute = model("cuda", lambda batch: {"y": table[batch["x"]]}, max_rows=2)
assert not execute.engine.device.is_lost(RuntimeError("CUDA error: device-side assert triggered"))
print(sorted({answer.code for _ in range(2) for answer in execute(rows_of(40)[5:])}))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    ran = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert (ran.returncode, b"['INTERNAL', 'UNAVAILABLE']" in ran.stdout) == (0, True), ran.stderr
