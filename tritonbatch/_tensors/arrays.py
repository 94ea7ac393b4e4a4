"""Brings lists, arrays and tensors into the library's form, and to the configured type.

Data on the host is a NumPy array. Only data on a GPU is a torch tensor.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np

from .._spec.dtypes import BYTES, DType, dtype_of, to_bytes

Array: TypeAlias = Any


def is_tensor(value: Any) -> bool:
    """Whether it is a torch tensor, which it cannot be if nothing has imported torch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or is_tensor(value)


def torch_module() -> Any:
    """The module that holds all use of torch. Asking for it is what imports torch."""
    from . import pytorch

    return pytorch


def on_host(value: Any) -> Any:
    return as_array(value.cpu()) if is_tensor(value) else value


def with_row_axis(value: Any) -> Any:
    return value[None] if is_array(value) else [value]


def size_of(values: Iterable[Any]) -> int:
    """The bytes in arrays and texts, and in lists and object arrays of those."""
    total = 0
    for value in values:
        if isinstance(value, bytes | str):
            total += len(value)
        elif isinstance(value, list | tuple):
            total += 8 * len(value) + size_of(each for each in value if type(each) is not list)
        else:
            total += getattr(value, "nbytes", 0)
            if isinstance(value, np.ndarray) and value.dtype.kind == "O":
                total += sum(len(each) for each in value.flat if isinstance(each, bytes | str))
    return total


def are_equal(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two requests are known to hold the same inputs."""
    return first.keys() == second.keys() and all(
        isinstance(value, np.ndarray)
        and isinstance(second[name], np.ndarray)
        and np.array_equal(value, second[name])
        for name, value in first.items()
    )


def as_plain_array(value: Any) -> Any:
    """A NumPy array itself, or the one that shares an ordinary host tensor's memory, or None."""
    if type(value) is np.ndarray:
        return value
    try:
        return value.numpy() if is_tensor(value) else None
    except (TypeError, RuntimeError):
        return None


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """A tensor, array or rectangular list in the library's form. `dtype` guides lists only.

    Raises TypeError, with a text that continues a sentence about the tensor.
    """
    if isinstance(value, list | tuple):
        value = _from_list(value, dtype)
    if is_tensor(value):
        return torch_module().from_tensor(value)
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"is of type {type(value).__name__}, expected a tensor, an array or a list")
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        return array.astype(object)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    dtype_of(array.dtype)
    return array


def _from_list(values: Any, dtype: DType | None) -> Array:
    first = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    try:
        if is_tensor(first) and first is values[0]:
            return torch_module().stack(values)
        array = None if dtype is BYTES or isinstance(first, bytes | str) else np.array(values)
        if array is None or array.dtype.kind in "SU":
            # An array of text would lose trailing NULs, and would make text of any numbers.
            return _objects(values)
        if dtype is not None and dtype.kind == "u" and array.dtype.kind == "f":
            exact = np.array(values, dtype=object)  # NumPy reads [1, 2**63] as floats.
            if all(type(item) is int and dtype.holds(item) for item in exact.flat):
                return exact.astype(dtype.storage)
    except (ValueError, RuntimeError):
        raise TypeError("has rows of different shapes, expected equal ones") from None
    return array.astype(np.int64) if array.size == 0 else array


def _objects(values: Any) -> Array:
    array = np.array(values, dtype=object)
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in set(map(type, array.flat))):
        raise ValueError
    return array


def cast(array: Array, dtype: DType) -> Array:
    """The same values in another type. Floats may round; nothing else may change.

    Raises TypeError for a wrong kind of type, and ValueError for values that do not fit.
    """
    found = dtype_of(array.dtype)
    if found is BYTES and dtype is BYTES:
        try:
            return to_bytes(array)
        except TypeError as error:
            raise ValueError(str(error)) from None
        except UnicodeError:
            raise ValueError("holds text that is not valid Unicode") from None
    if found is dtype:
        return array
    if 0 in array.shape:
        return np.empty(tuple(array.shape), dtype.storage)
    if BYTES in (found, dtype) or (found.is_float and not dtype.is_float):
        raise TypeError(f"is {found.name}, expected {dtype.name}")
    low, high = dtype.range
    if not dtype.is_float and (found.range[0] < low or found.range[1] > high):
        on_host = isinstance(array, np.ndarray)
        least, most = (array.min(), array.max()) if on_host else torch_module().extremes([array])[0]
        if int(least) < low or int(most) > high:
            raise ValueError(f"holds {found.name} values that do not fit {dtype.name}")
    return converted(array, dtype)


def converted(array: Array, dtype: DType) -> Array:
    """As `cast`, for values that are known to fit."""
    if not isinstance(array, np.ndarray):
        return array.to(torch_module().TORCH_DTYPES[dtype])
    with np.errstate(over="ignore"):
        return array.astype(dtype.storage)
