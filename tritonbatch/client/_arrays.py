"""Turns what a caller has (arrays, lists, strings) into requests, and responses into a result."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.utils import triton_to_np_dtype

from .._spec.config import ModelConfig, TensorConfig, matches
from .._spec.dtypes import BF16, BYTES, DType, to_bytes

Arrays = dict[str, NDArray[Any]]


def wire_dtype(dtype: DType) -> Any:
    """The NumPy type that tritonclient uses. For BF16 that depends on its version."""
    return triton_to_np_dtype("BF16") if dtype is BF16 else dtype.storage


class _Uneven(ValueError):
    pass


def _plain(value: Any, depth: int = 2) -> Any:
    """Without torch tensors (torch itself is not imported here) and without byte buffers."""
    if hasattr(value, "requires_grad"):
        value = value.detach().cpu()
        return (value.float() if "bfloat16" in str(value.dtype) else value).numpy()
    if isinstance(value, bytearray | memoryview):
        return bytes(value)  # NumPy would read it as numbers
    if (
        depth
        and isinstance(value, list | tuple)
        and value
        and not isinstance(value[0], int | float)
    ):
        return [_plain(item, depth - 1) for item in value]
    return value


def _typed(tensor: TensorConfig, value: Any) -> NDArray[Any]:
    """The value in the input's type. Floats may round; nothing else may change."""
    dtype = tensor.dtype
    value = _plain(value)
    if dtype.name == "UINT8" and isinstance(value, bytes):
        return np.frombuffer(value, np.uint8)  # A whole file.
    if dtype.name == "UINT8" and isinstance(value, list):
        value = [np.frombuffer(row, np.uint8) if isinstance(row, bytes) else row for row in value]
    try:
        array = np.asarray(value, dtype=object if dtype is BYTES else None)
    except ValueError:
        raise _Uneven("has rows of different lengths") from None
    if array.dtype == object and any(
        isinstance(item, list | tuple | np.ndarray) for item in array.flat
    ):
        raise _Uneven("has rows of different lengths")
    if dtype is BYTES:
        if any(isinstance(item, Mapping) for item in array.flat):
            raise TypeError(
                "holds a dict, expected bytes or str. Send JSON as text: json.dumps(...)"
            )
        try:
            return to_bytes(array)
        except UnicodeError:
            raise ValueError("holds text that is not valid Unicode") from None
    wanted = wire_dtype(dtype)
    if array.dtype == wanted or array.size == 0:
        return array.astype(wanted, copy=False)
    if array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if isinstance(value, list | tuple) and array.dtype.kind == "f" and not dtype.is_float:
        array = np.asarray(value, dtype=object)  # NumPy reads [1, 2**63] as floats
    if array.dtype.kind in "biu":
        fits = dtype.holds(array.min()) and dtype.holds(array.max())
    elif array.dtype.kind == "f" and dtype.is_float:
        fits = dtype.holds(np.abs(array[np.isfinite(array)]).max(initial=0))
    elif array.dtype == object and all(isinstance(item, int) for item in array.flat):
        fits = all(map(dtype.holds, array.flat))
    else:
        kinds = {type(item).__name__ for item in array.ravel()[:1000].tolist()} - {"int"}
        found = " and ".join(sorted(kinds - {"float"} or kinds or {"other"}))
        raise TypeError(f"holds {found} values, expected {dtype.name}")
    if not fits:
        raise ValueError(f"holds values that do not fit {dtype.name}")
    return array.astype(wanted)


def _shaped(tensor: TensorConfig, array: NDArray[Any], batched: bool) -> NDArray[Any]:
    dims = tensor.wire_dims
    if array.ndim == 0 and matches((1,), dims):
        array = array.reshape(1)
    if not batched:
        if matches(array.shape, dims):
            return array
    elif dims == (1,) and array.ndim == 1:
        return array[:, None]
    elif array.ndim and matches(array.shape[1:], dims):
        return array
    elif matches(array.shape, dims):
        return array[None]
    expected = ", ".join(["rows"] * batched + [str(size) for size in dims])
    raise ValueError(f"has shape {list(array.shape)}, expected [{expected}]")


def _column(tensor: TensorConfig, value: Any, batched: bool) -> Any:
    """An array with rows first, or a list of rows that differ in shape."""
    try:
        try:
            return _shaped(tensor, _typed(tensor, value), batched)
        except _Uneven:
            if not batched:
                raise
        return [_shaped(tensor, _typed(tensor, row), False) for row in value]
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"input '{tensor.name}' {error}") from None


def to_requests(
    inputs: Any, config: ModelConfig, most_bytes: float = math.inf
) -> tuple[list[Arrays], bool]:
    """The requests that carry `inputs` in order, and whether its rows differ in shape."""
    if not isinstance(inputs, Mapping):
        raise TypeError(f"got {type(inputs).__name__}, expected a dict with {list(config.inputs)}")
    for name in inputs.keys() - config.inputs.keys():
        raise ValueError(f"got input '{name}', expected one of {list(config.inputs)}")
    for name, tensor in config.inputs.items():
        if name not in inputs and not tensor.optional:
            raise ValueError(f"input '{name}' is missing")
    most = config.max_batch_size
    columns = {
        name: _column(config.inputs[name], value, most > 0) for name, value in inputs.items()
    }
    if not most or not columns:
        return [columns], False
    counts = {name: len(column) for name, column in columns.items()}
    rows = max(counts.values())
    if min(counts.values()) != rows or rows == 0:
        raise ValueError(f"the inputs have these rows: {counts}, expected one or more that agree")
    uneven = [column for column in columns.values() if isinstance(column, list)]
    runs = [rows]
    if uneven:
        shapes = zip(*([row.shape for row in column] for column in uneven), strict=True)
        runs = [len(list(run)) for _, run in itertools.groupby(shapes)]
    requests = []
    for run, end in zip(runs, itertools.accumulate(runs), strict=True):
        for first in range(end - run, end, most):
            part = slice(first, min(first + most, end))
            arrays = {name: np.asarray(column[part]) for name, column in columns.items()}
            requests += _within(arrays, most_bytes)
    return requests, bool(uneven)


def _within(arrays: Arrays, most_bytes: float) -> list[Arrays]:
    """Halves a request until each part is small enough, or is one row."""
    rows = len(next(iter(arrays.values())))
    size = sum(
        sum(len(item) + 4 for item in array.flat) if array.dtype == object else array.nbytes
        for array in arrays.values()
    )
    if rows == 1 or size <= most_bytes:
        return [arrays]
    halves = (slice(rows // 2), slice(rows // 2, None))
    parts = ({name: array[half] for name, array in arrays.items()} for half in halves)
    return [request for part in parts for request in _within(part, most_bytes)]


def to_result(responses: Sequence[Arrays], config: ModelConfig, uneven: bool) -> dict[str, Any]:
    """Rejoins responses. Rows that may differ in shape make a list, and are never padded."""
    if len(responses) == 1:
        return responses[0]
    result: dict[str, Any] = {}
    for name in responses[0]:
        parts = [response[name] for response in responses]
        dims = config.outputs[name].wire_dims
        has_rows = all(part.ndim == 1 + len(dims) for part in parts)
        parts = list(map(np.atleast_1d, parts))
        variable = has_rows and uneven and -1 in dims
        if variable or len({part.shape[1:] for part in parts}) > 1:
            result[name] = [row for part in parts for row in part]
        else:
            result[name] = np.concatenate(parts)
    return result


def parts_of(output: Any) -> list[Any]:
    """An output is a list where its rows differ in shape."""
    return output if isinstance(output, list) else [output]
