"""`tb.forward`: a `predict` that hands the padded batch to another model on the same server."""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from ..._errors import ConfigError, ForwardedError, OutputError
from ..._spec.dtypes import dtype_of
from ..._tensors.arrays import as_array, cast, is_tensor, torch_module
from .wire import Tensors, backend

_CODES = (
    "INTERNAL",
    "NOT_FOUND",
    "INVALID_ARG",
    "UNAVAILABLE",
    "UNSUPPORTED",
    "ALREADY_EXISTS",
    "CANCELLED",
)

# Triton's own words for a full queue, an expired request and a model that is not loaded.
_UNAVAILABLE = re.compile(r"Exceeds maximum queue size|Request timeout expired| is not ready")


def _forwarded(model: str, error: Any) -> ForwardedError:
    kinds, text = backend().TritonError, error.message()
    code = next((name for name in _CODES if getattr(kinds, name) == error.code()), "UNKNOWN")
    if code == "INTERNAL":
        # Before r25.04 the server makes every code INTERNAL, and only the text can tell.
        named, _, rest = text.partition(": ")
        if named in _CODES:
            code, text = named, rest
        elif _UNAVAILABLE.search(text[:200]):
            code = "UNAVAILABLE"
    return ForwardedError(model, code, text)


class _Forward:
    """Not a function, so that it stays unbound as a class attribute."""

    def __init__(self, model: str, version: int, dtypes: Mapping[str, Any]) -> None:
        self._model = model
        self._version = version
        try:
            self._dtypes = {name: dtype_of(spelt) for name, spelt in dtypes.items()}
        except TypeError as error:
            raise ConfigError(f"an entry of dtypes {error}") from None

    @functools.cached_property
    def _tensors(self) -> Tensors:
        return Tensors()

    def __call__(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        server = backend()
        arrays = {name: as_array(value) for name, value in batch.items()}
        for name, dtype in self._dtypes.items():
            if name not in arrays:
                raise OutputError(f"dtypes names '{name}', expected one of {list(arrays)}")
            arrays[name] = cast(arrays[name], dtype)
        inputs = [self._tensors.write(name, array) for name, array in arrays.items()]
        # The other model's outputs go where this model is, and in the form that it works with.
        tensors = [value for value in batch.values() if is_tensor(value)]
        gpu = next((each.device for each in tensors if each.is_cuda), None)
        if gpu:
            torch_module().synchronize()  # The other model has a stream of its own.
        on_host = {"preferred_memory": server.PreferredMemory(server.TRITONSERVER_MEMORY_CPU, 0)}
        response = server.InferenceRequest(
            model_name=self._model,
            model_version=self._version,
            inputs=inputs,
            requested_output_names=[],
            **({} if gpu else on_host),
        ).exec()
        if response.has_error():
            raise _forwarded(self._model, response.error())
        outputs = {
            tensor.name(): self._tensors.read(tensor, gpu or "cpu", copy=True)
            for tensor in response.output_tensors()
        }
        if gpu:
            torch_module().synchronize()  # Dropping the response frees what is being copied.
        only_bytes = all(array.dtype == object for array in arrays.values())
        if tensors or (only_bytes and "torch" in sys.modules):
            return {name: torch_module().to_tensor(value) for name, value in outputs.items()}
        return outputs


def forward(
    model: str, *, version: int = -1, dtypes: Mapping[str, Any] | None = None
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A `predict` that sends every tensor of the batch to `model`, and returns all its outputs.

    A client gets that model's error code. `dtypes` converts tensors on the way, as in
    `{"attention_mask": "INT64"}`. The default version is the server's choice.

    INVALID_ARG and INTERNAL are traced to their request by halving. Other codes fail the call.
    """
    return _Forward(model, version, dtypes or {})
