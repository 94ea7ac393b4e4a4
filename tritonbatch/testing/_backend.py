"""A stand-in for `triton_python_backend_utils`, with the parts that models commonly use."""

import collections
import contextlib
import json
import logging
import queue
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from .. import _kernel
from .._spec.dtypes import BF16, dtype_of
from .._tensors.arrays import torch_module

TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = range(2)
PreferredMemory = collections.namedtuple("PreferredMemory", ["memory_type", "device_id"])

# Answers requests that one model makes of another. The model that is running sets it.
forward: "Callable[[InferenceRequest], InferenceResponse] | None" = None


class TritonModelException(Exception):
    def message(self) -> str:
        return str(self)


class TritonError:
    UNKNOWN, INTERNAL, NOT_FOUND = "UNKNOWN", "INTERNAL", "NOT_FOUND"
    INVALID_ARG, UNAVAILABLE, UNSUPPORTED = "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED"
    ALREADY_EXISTS, CANCELLED = "ALREADY_EXISTS", "CANCELLED"

    def __init__(self, message: str, code: str = INTERNAL) -> None:
        self._message, self._code = message, code

    def message(self) -> str:
        return self._message

    def code(self) -> str:
        return self._code


class Tensor:
    """Like Triton's, it borrows the memory that it is given."""

    def __init__(self, name: str, array: Any) -> None:
        self._name, self._data = name, array

    @classmethod
    def from_dlpack(cls, name: str, source: Any) -> "Tensor":
        if isinstance(source, Tensor):
            return cls(name, source._data)
        if isinstance(source, np.ndarray) or not hasattr(source, "__dlpack__"):
            with contextlib.suppress(TypeError):  # A capsule on the host needs no torch.
                capsule = source.__dlpack__() if isinstance(source, np.ndarray) else source
                return cls(name, _kernel.from_dlpack(capsule, BF16.storage))
            return cls(name, torch_module().from_capsule(source, None, copy=False))
        if not source.is_contiguous():
            raise TritonModelException("Triton refuses or misreads a tensor that is not contiguous")
        return cls(name, torch_module().from_tensor(source))

    def name(self) -> str:
        return self._name

    def shape(self) -> list[int]:
        return list(self._data.shape)

    def is_cpu(self) -> bool:
        return bool(getattr(self._data, "is_cpu", True))

    def as_numpy(self) -> Any:
        if not self.is_cpu() or self._data.dtype == BF16.storage:
            raise TritonModelException("a BF16 or GPU tensor cannot be converted to NumPy")
        return self._data

    def to_dlpack(self) -> Any:
        if not self.is_cpu():
            return torch_module().to_capsule(self._data)
        return _kernel.to_dlpack(np.require(self._data, requirements="C"))


class InferenceResponse:
    def __init__(
        self, output_tensors: Iterable[Tensor] = (), error: TritonError | None = None
    ) -> None:
        self._tensors, self._error = list(output_tensors), error

    def output_tensors(self) -> list[Tensor]:
        return self._tensors

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error


class InferenceRequest:
    """Also its own response sender."""

    def __init__(
        self,
        model_name: str,
        inputs: Iterable[Tensor],
        requested_output_names: Iterable[str],
        model_version: int = -1,
        request_id: str = "",
        timeout: int = 0,
        parameters: Mapping[str, Any] | None = None,
        preferred_memory: Any = None,
    ) -> None:
        self.model_name, self.model_version = model_name, model_version
        self._inputs, self._outputs = list(inputs), set(requested_output_names)
        self._id, self._timeout = request_id, timeout
        self._parameters = json.dumps(dict(parameters or {}), separators=(",", ":"))
        self.cancelled = False
        self.decoupled = False
        self.sequence: tuple[int | str, bool, bool] = (0, False, False)
        self.responses: list[InferenceResponse] = []
        self.progress: queue.SimpleQueue[None] = queue.SimpleQueue()  # It gets one for each send.
        self.answered = threading.Event()

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def requested_output_names(self) -> set[str]:
        return set(self._outputs)

    def request_id(self) -> str:
        return self._id

    def parameters(self) -> str:
        return self._parameters

    def timeout(self) -> int:
        return self._timeout

    def correlation_id(self) -> int | str:
        return self.sequence[0]

    def flags(self) -> int:
        return self.sequence[1] + 2 * self.sequence[2]

    def is_cancelled(self) -> bool:
        if self.answered.is_set():
            raise TritonModelException("is_cancelled() after the final response crashes Triton")
        return self.cancelled

    def get_response_sender(self) -> "InferenceRequest":
        return self

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.answered.is_set() or (response and self.responses and not self.decoupled):
            raise TritonModelException("the request has been answered already")
        if response:  # this is the moment at which the server reads the tensors
            tensors = [each for each in response.output_tensors() if each.name() in self._outputs]
            copies = [Tensor(each.name(), _copy(each._data)) for each in tensors]
            self.responses.append(InferenceResponse(copies, response.error()))
        if flags == TRITONSERVER_RESPONSE_COMPLETE_FINAL:
            self.answered.set()
        self.progress.put(None)

    def exec(self) -> InferenceResponse:
        if forward is None:
            raise TritonModelException("no model is running")
        return forward(self)


def _copy(data: Any) -> Any:
    if not isinstance(data, np.ndarray):
        return data.clone()
    if data.dtype.kind not in "OS":
        return data.copy()
    items = [item if type(item) is bytes else str(item).encode() for item in data.ravel().tolist()]
    return np.array(items, dtype=object).reshape(data.shape)


class Logger:
    """Writes to the standard logger `tritonbatch.testing`."""

    _logger = logging.getLogger("tritonbatch.testing")
    log = log_info = _logger.info
    log_warn, log_error, log_verbose = _logger.warning, _logger.error, _logger.debug


class _Metric:
    def __init__(self, labels: Mapping[str, str] | None = None, buckets: Any = None) -> None:
        self._value = 0.0

    def increment(self, value: float) -> None:
        self._value += value

    observe = increment

    def set(self, value: float) -> None:
        self._value = value

    def value(self) -> float:
        return self._value


class MetricFamily:
    COUNTER, GAUGE, HISTOGRAM = range(3)
    Metric = _Metric

    def __init__(self, name: str, description: str, kind: int) -> None:
        self.name = name


def _named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    return next((tensor for tensor in tensors if tensor.name() == name), None)


def get_input_tensor_by_name(request: InferenceRequest, name: str) -> Tensor | None:
    return _named(request.inputs(), name)


def get_output_tensor_by_name(response: InferenceResponse, name: str) -> Tensor | None:
    return _named(response.output_tensors(), name)


def get_input_config_by_name(config: Mapping[str, Any], name: str) -> Any:
    return next((each for each in config.get("input", ()) if each["name"] == name), None)


def get_output_config_by_name(config: Mapping[str, Any], name: str) -> Any:
    return next((each for each in config.get("output", ()) if each["name"] == name), None)


def triton_string_to_numpy(name: str) -> Any:
    return dtype_of(name).storage.type
