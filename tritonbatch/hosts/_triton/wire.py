"""Triton's requests and responses. Every trap of the Python backend is handled here, once."""

import importlib
import json
import traceback
from typing import Any

import numpy as np
import torch
from torch.utils.dlpack import to_dlpack

from ... import _kernel
from ..._errors import ConfigError, Failure
from ..._run.job import Job
from ..._spec.config import ModelConfig
from ..._spec.dtypes import BF16, BYTES
from ..._tensors.arrays import as_array, to_torch


def backend() -> Any:
    """The module that the server supplies to a Python model."""
    try:
        return importlib.import_module("triton_python_backend_utils")
    except ImportError:
        raise RuntimeError(
            "this runs inside Triton's Python backend. Without a server, use tritonbatch.testing"
        ) from None


class ServerLog:
    def __init__(self, model: str) -> None:
        self._logger = backend().Logger
        self._prefix = f"tritonbatch: {model}: "

    def _line(self, message: str) -> str:
        return self._prefix + _printable(message)

    def info(self, message: str) -> None:
        self._logger.log_info(self._line(message))

    def warning(self, message: str) -> None:
        self._logger.log_warn(self._line(message))

    def error(self, message: str) -> None:
        self._logger.log_error(self._line(message))


def _printable(text: str) -> str:
    """The server takes C strings in UTF-8: no lone surrogates, and nothing after a NUL."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\0")


class Tensors:
    """Converts between Triton's tensors and the library's arrays."""

    def __init__(self) -> None:
        self._tensor = backend().Tensor
        # A stub older than r24.11 misreads NumPy 2's type records. Only DLPack is sound there.
        probe = self._tensor("probe", np.array([1, 2], np.int32))
        self.numpy_is_sound = self._tensor.from_dlpack("copy", probe).as_numpy().tolist() == [1, 2]

    def read(self, tensor: Any, device: torch.device, maybe_bf16: bool = True) -> Any:
        if self.numpy_is_sound and tensor.is_cpu():
            if not maybe_bf16:
                return tensor.as_numpy()
            try:
                return tensor.as_numpy()
            except backend().TritonModelException:
                pass  # BF16 has no NumPy form
        found = torch.from_dlpack(tensor.to_dlpack())
        if found.is_cpu:
            # It may be misaligned. Moving it as bytes is safe, and aligns it.
            raw = found.reshape(-1).view(torch.uint8).clone() if found.numel() else found
            return as_array(raw.view(found.dtype).view(found.shape))
        return as_array(found.to(device))

    def write(self, name: str, array: Any) -> Any:
        if self.numpy_is_sound and type(array) is np.ndarray:
            return self._tensor(name, array)
        # Triton ignores the stride of axis 0 and dies on a capsule from NumPy 1, so it gets dense
        # torch tensors only. A bare capsule spares a GPU synchronisation for each tensor.
        tensor = to_torch(array).contiguous()
        capsule = to_dlpack(tensor)
        if not tensor.numel():  # torch gives an empty tensor strides that Triton refuses
            _kernel.drop_strides(capsule)
        return self._tensor.from_dlpack(name, capsule)


class Wire:
    def __init__(self, config: ModelConfig, device: torch.device, log: ServerLog) -> None:
        self._backend = backend()
        self._config = config
        self._device = device
        self._log = log
        self._tensors = Tensors()
        self._check_types()
        self._bf16 = {name for name, tensor in config.inputs.items() if tensor.dtype is BF16}
        on_host = config.parameters.get("FORCE_CPU_ONLY_INPUT_TENSORS", "yes") == "yes"
        self._simple = self._tensors.numpy_is_sound and on_host and not self._bf16
        self.can_send = config.decoupled or self._offers_senders()
        self.can_cancel = hasattr(self._backend.InferenceRequest, "is_cancelled")
        self._has_timeout = hasattr(self._backend.InferenceRequest, "timeout")

    def _check_types(self) -> None:
        for tensor in (*self._config.inputs.values(), *self._config.outputs.values()):
            if tensor.dtype is BYTES and not self._tensors.numpy_is_sound:
                raise ConfigError(
                    f"'{tensor.name}' is BYTES, which this Triton cannot carry with NumPy "
                    f"{np.__version__}. Run: pip install 'numpy<2', or use Triton 24.11 or later"
                )
            if tensor.dtype is BF16 and not self._carries_bf16():
                raise ConfigError(f"'{tensor.name}' is BF16, which needs Triton 24.08 or later")

    def _carries_bf16(self) -> bool:
        try:
            self._tensors.write("probe", torch.zeros(1, dtype=torch.bfloat16))
        except self._backend.TritonModelException:
            return False
        return True

    def _offers_senders(self) -> bool:
        """Before r24.06, only a decoupled model may ask for a sender."""
        request = self._backend.InferenceRequest(
            model_name=self._config.name, inputs=[], requested_output_names=[]
        )
        try:
            request.get_response_sender()
        except self._backend.TritonModelException:
            return False
        return True

    def read(self, requests: list[Any], parameters: bool, timeouts: bool) -> list[Job]:
        jobs = []
        outputs = len(self._config.outputs)
        for request in requests:
            job = Job(request, {})
            jobs.append(job)
            try:
                if self._simple:
                    job.inputs = {each.name(): each.as_numpy() for each in request.inputs()}
                else:
                    for each in request.inputs():
                        name = each.name()
                        job.inputs[name] = self._tensors.read(
                            each, self._device, name in self._bf16
                        )
                if outputs > 1 and 0 < len(wanted := request.requested_output_names()) < outputs:
                    job.wanted = wanted
                if parameters and (text := request.parameters()) not in ("{}", ""):
                    job.parameters = json.loads(text)
                if timeouts and self._has_timeout:
                    job.timeout = request.timeout() / 1e6
            except ValueError:
                job.fail("INVALID_ARG", "the request's parameters are not valid UTF-8 and JSON")
            except Exception:
                self._log.error(f"a request could not be read\n{traceback.format_exc()}")
                job.fail("INTERNAL", "the request could not be read; see the server's log")
        return jobs

    def response(self, job: Job) -> Any:
        if job.outputs is not None:
            try:
                tensors = list(map(self._tensors.write, job.outputs, job.outputs.values()))
                return self._backend.InferenceResponse(tensors)
            except Exception:
                self._log.error(f"a response could not be built\n{traceback.format_exc()}")
        return self.error(job.error or Failure("INTERNAL", "no response; see the server's log"))

    def error(self, failure: Failure) -> Any:
        """Always a new TritonError: one that is shared by two responses crashes the server."""
        kind = self._backend.TritonError
        error = kind(_printable(failure.message), getattr(kind, failure.code))
        return self._backend.InferenceResponse(output_tensors=[], error=error)

    def send(self, job: Job) -> None:
        """Answers now, and forgets the request: after this, even `is_cancelled` would crash."""
        request, job.handle = job.handle, None
        if request is None:
            return
        try:
            final = self._backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            request.get_response_sender().send(self.response(job), final)
        except Exception:
            self._log.error(f"a response could not be sent\n{traceback.format_exc()}")

    def is_cancelled(self, job: Job) -> bool:
        request = job.handle
        return request is not None and bool(request.is_cancelled())
