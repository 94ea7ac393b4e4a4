"""`tb.collate` and `tb.split`: batching with no server and no config."""

import functools
import threading
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from .. import _kernel
from .._errors import ConfigError, OutputError
from .._log import IS_INSIDE_TRITON, log
from .._spec.declarations import Input, Output
from .._spec.dtypes import BYTES, DTYPES, dtype_of
from .._spec.fields import InputField, OutputField
from .._spec.options import MAX_BYTES
from .._spec.signature import check_declarations
from . import pytorch
from .arrays import as_array, cast, is_tensor
from .batch import Batch
from .device import Device
from .layout import Layout, default_for
from .placement import open_device
from .split import open_outputs, split_output

_LAYOUTS: dict[Any, Layout] = {}
_DEVICE_LOCK = threading.Lock()  # staging buffers are shared by all callers
_kernel.set_threads(pytorch.threads())


def collate(
    requests: Iterable[Mapping[str, Any]],
    inputs: Mapping[str, Input] | None = None,
    device: Any = "cpu",
    *,
    max_bytes: int = MAX_BYTES,
) -> Batch:
    """Pads and stacks requests, each a mapping from name to an array or tensor with rows first.

    The variable axes are those that `Input(dims=...)` names. Without it they are the axes on which
    the requests differ, or else the first after the rows.

    >>> batch = collate([{"x": [[7, 8]]}, {"x": [[1, 2, 3]]}], {"x": Input(mask="m")})
    >>> batch["x"].tolist(), batch["m"].tolist()
    ([[7, 8, 0], [1, 2, 3]], [[True, True, False], [True, True, True]])

    Raises ValueError for a bad request, or for a result larger than `max_bytes`.
    """
    listed = requests if type(requests) is list else list(requests)
    if device == "cpu":
        try:
            layout = _layout(listed, inputs)
            if not (layout.limited or layout.exact_axes):
                return layout.collate(listed, max_bytes, pytorch, check=True)
        except (TypeError, ValueError, LookupError, AttributeError, BufferError, RuntimeError):
            pass  # the general path converts what it can, and explains the rest
    target = _device(pytorch.check_device(device))
    listed = _normalise(listed, check_declarations(inputs, Input), target.name)
    layout = _layout(listed, inputs)
    shapes = set()
    for index, verdict in enumerate(target.inspect(layout, listed)):
        if isinstance(verdict, str):
            raise ValueError(f"request {index}: {verdict}")
        shapes.add(layout.exact_sizes(verdict[1]))
    if len(shapes) > 1:
        names = [field.name for field in layout.fields if not field.ragged]
        raise ValueError(f"{names} have ragged=False and the sizes {sorted(shapes)}, expected one")
    with _DEVICE_LOCK:
        return target.collate(layout, listed, max_bytes)


def split(
    batch: Batch,
    results: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Output] | None = None,
    *,
    device: Any = None,
) -> list[dict[str, Any]]:
    """Undoes `collate`: one dict of tensors for each request.

    With `results`, it divides those instead of the batch itself, each as `outputs` declares. The
    parts stay where the tensors are; `device="cpu"` brings each tensor over in one copy first.

    >>> batch = collate([{"x": [[7, 8]]}, {"x": [[1, 2, 3]]}])
    >>> parts = split(batch, {"y": batch["x"] * 2}, {"y": Output(like="x")})
    >>> [part["y"].tolist() for part in parts]
    [[[14, 16]], [[2, 4, 6]]]
    """
    if not isinstance(batch, Batch):
        raise TypeError(f"got a {type(batch).__name__} first, expected the batch from tb.collate")
    declared = check_declarations(outputs, Output)
    if results is None:
        results = batch
        fields = [
            OutputField(f.name, Output(like=f.name if f.axes else None), dims=f.dims)
            for f in batch._layout.fields
        ]
    else:
        fields = open_outputs(results, declared, batch, False)
    if device is not None:
        results = {
            name: value.to(device) if is_tensor(value) else value for name, value in results.items()
        }
    answers: list[dict[str, Any]] = [{} for _ in batch._shapes[0]]
    for field in fields:
        for answer, part in zip(answers, split_output(field, results, batch), strict=True):
            if isinstance(part, OutputError):
                raise part
            answer[field.name] = pytorch.to_tensor(part[0] if field.declared.flat else part)
    return answers


@functools.cache
def _device(device: Any) -> Device:
    return open_device(device, log.warning if IS_INSIDE_TRITON else warnings.warn)


def _layout(requests: list[Any], inputs: Mapping[str, Input] | None) -> Layout:
    found = _kernel.survey(requests)
    inputs = inputs or {}
    key = (found, *[(name, declared._key) for name, declared in inputs.items()])
    layout = _LAYOUTS.get(key)
    if layout is None:
        if not found or inputs.keys() - requests[0].keys():
            raise ValueError(
                f"the requests hold {list(requests[0])}, expected {list(inputs) or 'a tensor'}"
            )
        fields = []
        for name, dtype, dims in found:
            declared = inputs.get(name, Input())
            if declared.decode or declared.trim:
                raise ConfigError(f"input '{name}' has decode= or trim=, which need a model")
            fields.append(
                InputField(
                    name,
                    DTYPES[dtype] if declared.dtype is None else dtype_of(declared.dtype),
                    dims if declared.dims is None else tuple(declared.dims),
                    declared,
                    ragged=declared.ragged is not False,
                )
            )
        if len(_LAYOUTS) >= 256:
            _LAYOUTS.clear()
        layout = _LAYOUTS[key] = Layout(fields)
    return layout


def _normalise(requests: list[Any], inputs: dict[str, Input], device: Any) -> list[Any]:
    """The requests with every value an array that the kernel reads, and defaults filled in."""
    if not requests:
        raise ValueError("got no requests, expected at least one")
    converted = []
    for index, request in enumerate(requests):
        if not isinstance(request, Mapping) or not request:
            raise TypeError(
                f"request {index} is {type(request).__name__}, expected a dict of arrays"
            )
        arrays = {}
        for name, value in request.items():
            try:
                arrays[name] = _convert(value, inputs.get(name), device)
            except (TypeError, ValueError) as error:
                raise type(error)(f"request {index}: input '{name}' {error}") from None
        converted.append(arrays)
    examples: dict[str, Any] = {}
    untyped = []  # empty lists
    for request, arrays in zip(requests, converted, strict=True):
        for name, array in arrays.items():
            if 0 in array.shape and isinstance(request[name], list | tuple):
                untyped.append((arrays, name))
            else:
                examples[name] = array
    for arrays, name in untyped:
        arrays[name] = cast(arrays[name], dtype_of(examples.setdefault(name, arrays[name]).dtype))
    for name in {**examples, **inputs}:
        for index, arrays in enumerate(converted):
            if name in arrays:
                continue
            if name not in inputs or inputs[name].default is None:
                raise ValueError(f"request {index}: input '{name}' is missing")
            arrays[name] = _default(name, inputs[name], examples.get(name), arrays)
    return converted


def _convert(value: Any, declared: Input | None, device: Any) -> Any:
    dtype = None if declared is None or declared.dtype is None else dtype_of(declared.dtype)
    if is_tensor(value) and not value.is_cpu and value.device != device:
        value = value.to(device)
    array = as_array(value, dtype)
    if array.ndim == 0:
        raise ValueError("has shape [], expected rows first")
    return array if dtype is None or dtype is BYTES else cast(array, dtype)


def _default(name: str, declared: Input, example: Any, request: dict[str, Any]) -> Any:
    """Another request's `example` may lend its type, but never its length."""
    row = as_array([declared.default])
    like = row if example is None else example
    dims = tuple(row.shape[1:] or declared.dims or (n if n == 1 else -1 for n in like.shape[1:]))
    dtype = dtype_of(like.dtype if declared.dtype is None else declared.dtype)
    field = InputField(name, dtype, dims, Input(default=declared.default))
    alike = (each for each in request.values() if each.ndim == 1 + len(dims))
    sizes = {tuple(each.shape[axis] for axis in field.axes) for each in alike}
    if field.axes and len(sizes) != 1:
        raise ValueError(
            f"input '{name}' is missing, and the request's other inputs do not settle its size. "
            "Give dims=, or a whole row as the default"
        )
    return default_for(field, len(next(iter(request.values()))), min(sizes, default=()))
