"""Needs only torch, NumPy and pytest: `make test-gpu`.

Most tests also run on the CPU, which keeps the tests themselves in order where there is no GPU.
"""

import logging
import subprocess
import sys

import numpy as np
import pytest
import reference
import torch

import tritonbatch as tb
from tritonbatch._run.hooks import Hooks
from tritonbatch._run.inline import run_inline
from tritonbatch._run.job import Job, Link
from tritonbatch._run.runner import Runner
from tritonbatch._spec.config import ModelConfig
from tritonbatch._tensors import cuda, staging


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


def model(device, predict, **options):
    tensor = {"data_type": "TYPE_INT64", "dims": [-1], "allow_ragged_batch": True}
    config = {
        "max_batch_size": 256,
        "input": [{"name": "x", **tensor}],
        "output": [{"name": "y", **tensor}],
    }
    inputs = {"x": tb.Input(mask="m", lengths="n", bounds=(0, 999))}
    declared = (inputs, {"y": tb.Output(like="x")}, tb.Options(plan="single", **options))
    runner = Runner(
        ModelConfig.read(config), Hooks(predict=predict), *declared, device, logging.getLogger()
    )

    def execute(rows):
        jobs = [Job(None, {"x": row}) for row in rows]
        run_inline(runner, jobs, Link())
        return [job.error or job.outputs["y"] for job in jobs]

    execute.runner = runner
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
    assert "device kernel" in model(gpu, dict).runner.device.description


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
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            execute(rows_of(count))
        names = [event.name for event in profile.events()]
        assert [sum(f"Memcpy {way}" in name for name in names) for way in ("HtoD", "DtoH")] == [
            1,
            1,
        ]


def test_a_real_dead_context_is_fatal(gpu):
    code = """
import torch
from tritonbatch._run.isolation import is_fatal
torch.zeros(1, device="cuda")
assert not is_fatal(RuntimeError("CUDA error: device-side assert triggered"))
try:
    torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")].item()
except RuntimeError as error:
    print("fatal:", is_fatal(error))
"""
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "fatal: True" in ran.stdout, ran.stderr
