"""Puts the parts of one request's output together."""

import functools
from typing import Any

import numpy as np

from .._errors import OutputError
from .._spec.declarations import Input
from .._spec.dtypes import BYTES, FP32, DType, dtype_of
from .._spec.fields import InputField, OutputField
from .arrays import Array, cast, is_tensor, torch_module
from .layout import Layout


def join(field: OutputField, parts: list[Array], left: bool) -> Array:
    """Stacks parts that have rows first, and pads the shorter ones.

    The parts of a flat output are laid end to end instead, as one row.
    """
    if field.declared.flat:
        items = [part.reshape(len(part) * part.shape[1], *part.shape[2:]) for part in parts]
        return _stacked(field, items, left)[None]
    return _stacked(field, parts, left)


def no_rows(field: OutputField) -> Array:
    """The output of a request that became no rows at all."""
    dims = (field.dims or ())[field.declared.flat :]
    return np.empty((0, *(max(size, 0) for size in dims)), (field.dtype or FP32).storage)


def _stacked(field: OutputField, parts: list[Array], left: bool) -> Array:
    if len(parts) == 1:
        return parts[0]
    filled = [part for part in parts if 0 not in part.shape] or parts[:1]
    model, dtypes = filled[0], {dtype_of(part.dtype) for part in filled}
    if field.declared.flat:
        parts = filled  # An empty list of items cannot show what axes an item has.
    if any(part.ndim != model.ndim for part in parts) or (len(dtypes) > 1 and is_tensor(model)):
        raise OutputError(f"output '{field.name}' changes its type or rank from row to row")
    dtype = dtype_of(np.result_type(*(each.storage for each in dtypes)))
    parts = [part.astype(object) if dtype is BYTES else cast(part, dtype) for part in parts]
    layout = _layout(field.name, dtype, model.ndim, left, field.declared.pad)
    if is_tensor(model):
        return torch_module().pad(parts, layout.fields[0], model.device)
    return layout.trusting.collate([{field.name: part} for part in parts], 2**63 - 1)[0][0]


@functools.lru_cache(maxsize=256, typed=True)
def _layout(name: str, dtype: DType, rank: int, left: bool, pad: Any) -> Layout:
    declared = Input(pad=pad, side="left" if left else "right")
    return Layout([InputField(name, dtype, (-1,) * (rank - 1), declared)])
