"""Triton's requests and responses. Every trap of the Python backend is handled here, once."""

import contextlib
import functools
import importlib
import json
import time
import traceback
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import numpy as np

from ... import _kernel
from ..._engine.records import HostCapabilities, Reply
from ..._errors import ConfigError, Failure
from ..._log import IS_INSIDE_TRITON, printable
from ..._schedule.records import Request
from ..._spec.config import ARRIVAL_PARAMETER, LEVEL_PARAMETER, ModelConfig, SequencePlace
from ..._spec.dtypes import BF16, BYTES
from ..._tensors.arrays import torch_module
from ..._tensors.device import Device

_ARRIVAL_KEY = f'"{ARRIVAL_PARAMETER}":'
_BF16_KIND = BF16.storage.kind
_NOTHING: Mapping[str, Any] = MappingProxyType({})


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
        return self._prefix + printable(message)

    def info(self, message: str) -> None:
        self._logger.log_info(self._line(message))

    def warning(self, message: str) -> None:
        self._logger.log_warn(self._line(message))

    def error(self, message: str) -> None:
        self._logger.log_error(self._line(message))


@functools.cache
def speed_up_serialising(utilities: Any) -> None:
    """The stub serialises a BYTES tensor with a loop in Python, at a microsecond for each element.
    This has the kernel write the same bytes, and leaves any other array to that loop."""
    if loop := getattr(utilities, "serialize_byte_tensor", None):
        utilities.serialize_byte_tensor = lambda array: _kernel.serialise(array) or loop(array)


class Tensors:
    """Converts between Triton's tensors and the library's arrays."""

    def __init__(self) -> None:
        self._tensor = backend().Tensor
        speed_up_serialising(backend())
        # A stub older than r24.11 misreads NumPy 2's type records. Only DLPack is sound there.
        probe = self._tensor("probe", np.array([1, 2], np.int32))
        self.numpy_is_sound = self._tensor.from_dlpack("copy", probe).as_numpy().tolist() == [1, 2]

    def read(self, tensor: Any, device: Any, copy: bool, maybe_bf16: bool = True) -> Any:
        """Triton frees a GPU tensor with its request or response. Without `copy`, the result is a
        view of it. With `copy`, the caller must still wait for the device before letting go."""
        if not tensor.is_cpu():
            return torch_module().from_capsule(tensor.to_dlpack(), device, copy)
        if self.numpy_is_sound:
            if not maybe_bf16:
                return tensor.as_numpy()
            with contextlib.suppress(backend().TritonModelException):  # BF16 has no NumPy form.
                return tensor.as_numpy()
        return _kernel.from_dlpack(tensor.to_dlpack(), BF16.storage)

    def write(self, name: str, array: Any) -> Any:
        if not isinstance(array, np.ndarray):
            # A bare capsule spares a GPU synchronisation for each tensor.
            return self._tensor.from_dlpack(name, torch_module().to_capsule(array))
        if self.numpy_is_sound and array.dtype.kind != _BF16_KIND:
            return self._tensor(name, array)
        dense = np.require(array, requirements=["C", "A"])
        return self._tensor.from_dlpack(name, _kernel.to_dlpack(dense))


class Wire:
    def __init__(
        self, config: ModelConfig, log: ServerLog, has_strategy: bool, has_steps: bool
    ) -> None:
        # A stream drops an error's code, so its text starts with that.
        self._names_codes = config.decoupled and has_steps
        self._has_strategy = has_strategy
        self._backend = backend()
        self._config = config
        self._log = log
        self._tensors = Tensors()
        self._write = self._tensors.write
        self._check_types()
        self._bf16 = {name for name, tensor in config.inputs.items() if tensor.dtype is BF16}
        on_host = config.parameters.get("FORCE_CPU_ONLY_INPUT_TENSORS", "yes") == "yes"
        self._simple = self._tensors.numpy_is_sound and on_host and not self._bf16
        self._has_read_from_gpu = False  # Since the last wait for it.
        self._is_cut_off, self._unanswered = False, 0
        self._has_controls = bool(config.sequences and config.sequences.controls)
        self._has_timeout = hasattr(self._backend.InferenceRequest, "timeout")

    def capabilities(self) -> HostCapabilities:
        can_send = self._config.decoupled or self._offers_senders()
        can_cancel = hasattr(self._backend.InferenceRequest, "is_cancelled")
        return HostCapabilities(
            self.send if can_send else None, _is_cancelled if can_cancel else None, True
        )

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
            self._tensors.write("probe", np.zeros(1, BF16.storage))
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

    def read(self, handles: list[Any], device: Device, outlive_execute: bool) -> list[Request]:
        """Each question to the stub costs time, so only what the model needs is read."""
        requests = []
        now, outputs = time.monotonic(), len(self._config.outputs)
        for handle in handles:
            place = _sequence_place(handle) if self._config.sequences else None
            if place and not place.id:
                # Under `direct`, Triton fills idle slots with requests of uninitialised memory.
                requests.append(Request(handle, _NOTHING, now, _NOTHING, sequence=place))
                continue
            try:
                if self._simple:
                    inputs = {each.name(): each.as_numpy() for each in handle.inputs()}
                else:
                    inputs = self._inputs(handle, device, outlive_execute)
                parameters, wanted, arrived = _NOTHING, None, now
                if outputs > 1 and 0 < len(names := handle.requested_output_names()) < outputs:
                    wanted = names
                if (text := handle.parameters()) not in ("{}", ""):
                    # The strategy's own value is the last parameter. A client's would come before.
                    start, _, stamp = text.rpartition(_ARRIVAL_KEY)
                    if self._has_strategy and stamp[:-1].isdigit():
                        arrived = min(int(stamp[:-1]) / 1e9, now)
                    if start != "{" or "," in stamp:
                        parameters = read = json.loads(text)
                        read.pop(ARRIVAL_PARAMETER, None)
                        # HTTP's generate endpoints pass `priority` on, and do not act on it.
                        level = read.get("priority")
                        if self._config.levels and type(level) is int and level > 0:
                            read[LEVEL_PARAMETER] = level
                timeout = handle.timeout() / 1e6 if self._has_timeout else 0.0
                if place and self._has_controls:
                    inputs |= self._controls(place)
                requests.append(
                    Request(handle, inputs, arrived, parameters, wanted, timeout, None, place)
                )
                continue
            except ValueError:
                error = Failure(
                    "INVALID_ARG", "the request's parameters are not valid UTF-8 and JSON"
                )
            except Exception:
                self._log.error(f"a request could not be read\n{traceback.format_exc()}")
                error = Failure("INTERNAL", "the request could not be read; see the server's log")
            requests.append(Request(handle, _NOTHING, now, _NOTHING, error=error, sequence=place))
        if outlive_execute:
            self.release_inputs(device)
        return requests

    def _controls(self, place: SequencePlace) -> dict[str, Any]:
        """The control inputs, made from the request's flags, so that they always have its rows."""
        assert self._config.sequences
        shape = (1, 1) if self._config.max_batch_size else (1,)
        return {
            each.tensor.name: each.tensor.dtype.store([each.value(place)]).reshape(shape)
            for each in self._config.sequences.controls
        }

    def _inputs(self, handle: Any, device: Device, copy: bool) -> dict[str, Any]:
        device.activate()
        tensors = handle.inputs()
        self._has_read_from_gpu |= not all(each.is_cpu() for each in tensors)
        return {
            each.name(): self._tensors.read(
                each,
                device.name if device.is_asynchronous else "cpu",
                copy,
                each.name() in self._bf16,
            )
            for each in tensors
        }

    def release_inputs(self, device: Device) -> None:
        """Waits until the GPU has read the inputs that Triton frees when `execute` returns."""
        if self._has_read_from_gpu:
            self._has_read_from_gpu = False
            with contextlib.suppress(RuntimeError):  # The next call finds out about a dead context.
                device.settle()

    def response(self, reply: Reply) -> Any:
        if isinstance(reply, Failure):
            return self.error(reply)
        try:
            return self._backend.InferenceResponse(list(map(self._write, reply, reply.values())))
        except Exception:
            self._log.error(f"a response could not be built\n{traceback.format_exc()}")
            return self.error(Failure("INTERNAL", "no response; see the server's log"))

    def error(self, failure: Failure) -> Any:
        """Always a new TritonError: one that is shared by two responses crashes the server."""
        kind = self._backend.TritonError
        message = f"{failure.code}: " * self._names_codes + failure.message
        error = kind(printable(message), getattr(kind, failure.code))
        return self._backend.InferenceResponse(output_tensors=[], error=error)

    @contextlib.contextmanager
    def finalizing(self) -> Iterator[None]:
        """Triton unloads a model only when every request has been answered. But it ends a surplus
        instance at once, and a `send` from that would never return, nor would the reload."""
        self._is_cut_off = IS_INSIDE_TRITON
        yield
        if self._unanswered:
            self._log.error(f"Triton ended this instance while it held {self._unanswered} requests")

    def send(self, request: Request, reply: Reply, is_final: bool) -> None:
        """Answers now. After a final response, even asking about cancellation would crash."""
        if request.handle is None:
            return  # It is a rehearsal of the warm-up, which no client waits for.
        if self._is_cut_off:
            self._unanswered += is_final
            return
        try:
            flags = self._backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_final else 0
            request.handle.get_response_sender().send(self.response(reply), flags)
        except Exception:
            self._log.error(f"a response could not be sent\n{traceback.format_exc()}")


def _is_cancelled(request: Request) -> bool:
    return request.handle is not None and bool(request.handle.is_cancelled())


def _sequence_place(handle: Any) -> SequencePlace:
    flags = handle.flags()
    return SequencePlace(handle.correlation_id(), bool(flags & 1), bool(flags & 2))
