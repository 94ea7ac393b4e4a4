"""Conversions between lists, NumPy arrays and torch tensors.

Within the library, host data is a NumPy array. Only BF16 data and data on a GPU are torch tensors.
"""

from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

from .._spec.dtypes import BF16, BYTES, DTYPES, DType, dtype_of, to_bytes

Array: TypeAlias = NDArray[Any] | torch.Tensor

TORCH_DTYPES = {
    dtype: torch.bfloat16 if dtype is BF16 else getattr(torch, dtype.storage.name)
    for dtype in DTYPES.values()
    if dtype is not BYTES
}


def from_storage(stored: NDArray[Any], dtype: DType) -> Array:
    """An array of the storage type as an array of the real type."""
    return torch.from_numpy(stored).view(torch.bfloat16) if dtype is BF16 else stored


def to_torch(array: Array) -> Any:
    """A tensor that shares the array's memory where it can. Object arrays stay as they are."""
    if isinstance(array, torch.Tensor) or array.dtype.kind == "O":
        return array
    flags = array.flags
    usable = flags.aligned and flags.writeable and min(array.strides, default=0) >= 0
    return torch.from_numpy(array if usable else array.copy())


def dense_copy(array: Array) -> Array:
    if isinstance(array, np.ndarray):
        return array.copy(order="C")
    return array.clone(memory_format=torch.contiguous_format)


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """A tensor, array or rectangular list in the library's form. `dtype` guides lists only.

    Raises TypeError, with a text that continues a sentence about the tensor.
    """
    if isinstance(value, torch.Tensor):
        if value.requires_grad:
            value = value.detach()
        dtype_of(value.dtype)
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError("is a sparse or nested tensor, expected a dense one")
        on_host = value.is_cpu and value.dtype is not torch.bfloat16
        value = value.resolve_neg()
        tensor: Array = value.numpy() if on_host else value
        return tensor
    if isinstance(value, list | tuple):
        value = _from_list(value, dtype)
        if isinstance(value, torch.Tensor):
            return as_array(value)
    elif not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"is of type {type(value).__name__}, expected a tensor, an array or a list")
    array = np.asarray(value)
    if array.dtype.kind in "SUT":
        return array.astype(object)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if dtype_of(array.dtype) is BF16:
        return from_storage(np.array(array.view(np.int16)), BF16)
    return array


def _from_list(values: Any, dtype: DType | None) -> Array:
    first = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    try:
        if isinstance(first, torch.Tensor) and first is values[0]:
            return torch.stack(list(values))
        if dtype is BYTES or isinstance(first, bytes | str):
            array = np.array(values, dtype=object)  # an "S" array would lose trailing NULs
            if any(isinstance(item, list | tuple | np.ndarray) for item in array.flat):
                raise ValueError
            return array
        array = np.array(values)
        if dtype is not None and dtype.kind == "u" and array.dtype.kind == "f":
            exact = np.array(values, dtype=object)  # NumPy reads [1, 2**63] as floats
            if all(type(item) is int and dtype.holds(item) for item in exact.flat):
                return exact.astype(dtype.storage)
    except (ValueError, RuntimeError):
        raise TypeError("has rows of different shapes, expected equal ones") from None
    return array.astype(np.int64) if array.size == 0 else array


def cast(array: Array, dtype: DType) -> Array:
    """The same values in another type. Floats may round; nothing else may change.

    Raises TypeError for a wrong kind of type, and ValueError for values that do not fit.
    """
    found = dtype_of(array.dtype)
    if found is BYTES and dtype is BYTES:
        try:
            return to_bytes(np.asarray(array))
        except TypeError as error:
            raise ValueError(str(error)) from None
        except UnicodeError:
            raise ValueError("holds text that is not valid Unicode") from None
    if found is dtype:
        return array
    if 0 in array.shape:
        return from_storage(np.empty(tuple(array.shape), dtype.storage), dtype)
    if BYTES in (found, dtype) or (found.is_float and not dtype.is_float):
        raise TypeError(f"is {found.name}, expected {dtype.name}")
    low, high = dtype.range
    narrows = not dtype.is_float and (found.range[0] < low or found.range[1] > high)
    if narrows and (int(array.min()) < low or int(array.max()) > high):
        raise ValueError(f"holds {found.name} values that do not fit {dtype.name}")
    if isinstance(array, np.ndarray) and dtype is not BF16:
        with np.errstate(over="ignore"):
            return array.astype(dtype.storage)
    return as_array(to_torch(array).to(TORCH_DTYPES[dtype]))
