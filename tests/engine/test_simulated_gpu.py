"""The CUDA path's bookkeeping, on a GPU that is simulated. tests/gpu has the real counterparts."""

import gc

import numpy as np
import pytest
import torch
from harness import failed, ramp, same
from simulated_gpu import Channel
from torch.utils.dlpack import to_dlpack

from tritonbatch._tensors import cuda, pytorch, staging
from tritonbatch.testing import _backend

ON_DEVICE = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'


@pytest.fixture
def gpu(local, monkeypatch):
    """Loads a model on the simulated GPU. Its `predict` must first call `self.gpu.finish()`."""
    channel = Channel()
    device = cuda.CudaDevice(channel, lambda: channel.launch, pytest.fail)
    monkeypatch.setattr("tritonbatch._engine.engine.open_device", lambda *_: device)

    def load(*parts, **more):
        model = local(*parts, **more)
        model.model.gpu = model.channel = channel
        return model

    return load


@pytest.fixture
def freed_after_execute(monkeypatch):
    """Inputs arrive on the GPU, and are overwritten at the moment when Triton would free them."""
    lent = []

    def lend(tensor):
        lent.append(torch.from_numpy(tensor._data.copy()))
        return to_dlpack(lent[-1])

    def free():
        for tensor in lent:
            tensor.zero_()

    monkeypatch.setattr(_backend.Tensor, "is_cpu", lambda tensor: tensor.name() != "x")
    monkeypatch.setattr(_backend.Tensor, "to_dlpack", lend)
    monkeypatch.setattr(
        pytorch, "from_capsule", lambda c, device, copy: torch.from_dlpack(c).to(device, copy=copy)
    )
    return free


def test_inputs_that_wait_in_the_queue_are_copies(gpu, freed_after_execute):
    body = """
    options = tb.Options(scheduler="preemptive", max_rows=1)
    def execute(self, requests):
        super().execute(requests)
        self.free()
        (HERE / "freed").touch()
    def predict(self, batch):
        wait_for("freed")
        self.gpu.finish()
        return {"y": batch["x"]}
    """
    model = gpu("x FP32 [2]", "y FP32 [2]", body, extra=ON_DEVICE)
    model.model.free = freed_after_execute
    sent = [ramp(1, 2, start=start) for start in (1, 10, 100)]
    for result, x in zip(model.execute([{"x": x} for x in sent]), sent, strict=True):
        same(result["y"], x)


def test_no_copy_is_left_pending_when_execute_returns(gpu, freed_after_execute):
    body = """
    options = tb.Options(max_rows=1)
    def predict(self, batch):
        raise tb.RequestError("no")
    """
    model = gpu("x FP32 [2]; h FP32 [1]", "y FP32 [2]", body, extra=ON_DEVICE)
    model.channel.launch = lambda *_: None
    failed(model.execute([{"x": ramp(3, 2), "h": ramp(3, 1)}])[0], "INVALID_ARG")
    assert not model.channel.pending


def test_each_call_of_a_list_gets_an_ordinary_tensor_and_a_failure_stays_in_its_request(gpu):
    body = """
    options = tb.Options(max_rows=1)
    def predict(self, batch):
        note({}, inference=batch["x"].is_inference())
        self.gpu.finish()
        assert batch["x"][0, 0] != 1001
        return {"y": batch["x"] * 2}
    """
    model = gpu("x FP32 [1]", "y FP32 [1]", body)
    same(model.infer({"x": ramp(3, 1)})["y"], ramp(3, 1) * 2)
    assert [call["inference"] for call in model.calls()] == [False] * 3
    bad, good = model.execute([{"x": [[5], [1001], [6]]}, {"x": [[7]]}])
    failed(bad, "INTERNAL")
    same(good["y"], [[14]])


def test_a_tuple_of_tensors_is_refused_as_on_the_cpu(gpu):
    body = "def predict(self, b): return self.gpu.finish() or {'y': (b['x'][0], b['x'][1])}"
    for result in gpu("x FP32 [2]", "y FP32 [2]", body).execute([{"x": [1, 2]}, {"x": [3, 4]}]):
        failed(result, "INTERNAL", "'y' is a tuple of tensors")


@pytest.mark.parametrize("survives", range(1, 7))
def test_no_pinned_buffer_is_freed_once_the_context_is_dead(gpu, survives):
    body = """
    options = tb.Options(max_rows=1)
    def predict(self, batch): return {"y": batch["x"]}
    """
    model = gpu("x FP32 [2]", "y FP32 [2]", body)
    channel, steps = model.channel, iter(range(survives))
    require_context = channel.require_context

    def failing():
        channel.dead |= next(steps, None) is None
        require_context()

    channel.require_context = failing
    results = model.execute([{"x": ramp(3, 2)}] * 2)
    assert "INTERNAL" in [each.code for each in results]
    assert all("fatal" in each.message for each in results)
    failed(model.execute([{"x": [1, 2]}])[0], "UNAVAILABLE", "fatal")
    assert not model.model.is_ready()
    model.close()
    gc.collect()
    assert channel.freed_while_dead == 0


def test_a_large_buffer_is_not_pinned_in_either_direction(gpu, monkeypatch):
    for module in (staging, cuda):
        monkeypatch.setattr(module, "PINNED_BYTES", 8192)
    body = "def predict(self, b): return self.gpu.finish() or {'y': b['x']}"
    model = gpu("x FP32 [5000]", "y FP32 [5000]", body)
    model.channel.pinned.clear()
    same(model.infer({"x": ramp(1, 5000)})["y"], ramp(1, 5000))
    assert model.channel.pinned == []


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "int64", "bool"])
def test_the_extremes_on_a_device_are_exact(dtype):
    most = 1 if dtype == "bool" else np.iinfo(dtype).max
    rows = [torch.from_numpy(np.array(each, dtype)) for each in ([1, most, 0], [most - 1, most])]
    assert pytorch.extremes(rows) == [[0, most], [most - 1, most]]


def test_outputs_of_another_model_are_copied_before_its_response_goes(local, monkeypatch):
    def read(capsule, device, copy):
        assert str(device) == "cpu"
        return torch.from_dlpack(capsule).to(device, copy=copy).numpy()

    def execute(request):
        output = _backend.Tensor("y", memory)
        output.is_cpu, output.to_dlpack = lambda: False, lambda: to_dlpack(memory)
        return _backend.InferenceResponse([output])

    memory = torch.ones(1, 1)
    body = """
    predict = tb.forward("engine")
    def postprocess(self, outputs, batch): return self.free() and outputs
    """
    model = local("x FP32 [1]", "y FP32 [1]", body)
    model.model.free = lambda: memory.zero_() is not None
    monkeypatch.setattr(pytorch, "from_capsule", read)
    monkeypatch.setattr(_backend.InferenceRequest, "exec", execute)
    same(model.infer({"x": [5]})["y"], [[1]])


def test_requests_on_the_host_do_not_wait_for_the_gpu(gpu):
    body = """
    options = tb.Options(scheduler="preemptive")
    def predict(self, batch): return self.gpu.finish() or {"y": batch["x"]}
    """
    model, waits = gpu("x FP32 [2]", "y FP32 [2]", body, extra=ON_DEVICE), []
    model.model._tritonbatch.engine.device.settle = lambda: waits.append(1)
    same(model.infer({"x": [1, 2]})["y"], [[1, 2]])
    assert waits == []


def test_a_tensor_on_another_gpu_is_moved_before_the_kernel_reads_it(gpu):
    class Elsewhere(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", 1)

        def to(self, device):
            return f"moved to {device}"

    channel, tensor = (
        cuda.CudaChannel(torch.device("cuda", 0)),
        torch.ones(1).as_subclass(Elsewhere),
    )
    assert channel.adopt(tensor) == "moved to cuda:0"
    assert cuda.CudaChannel(tensor.device).adopt(tensor) is tensor
    body = "def predict(self, b): return self.gpu.finish() or {'y': b['x']}"
    model = gpu("x FP32 [-1]", "y FP32 [2]", body)
    model.channel.adopt = lambda value: value + 1
    same(model.infer({"x": [1, 2]})["y"], [[2, 3]])
    assert not torch.backends.cuda.cudnn_sdp_enabled()
