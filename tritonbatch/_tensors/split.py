"""Checks one output of a call and divides it among the requests."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import _kernel
from .._errors import ConfigError, OutputError, RowError
from .._spec.config import matches, reshaped
from .._spec.declarations import Output
from .._spec.dtypes import BYTES, dtype_of
from .._spec.fields import OutputField, variable_axes
from .._spec.options import round_up
from .arrays import Array, as_array, as_plain_array, cast, is_array, on_host, torch_module
from .batch import Batch
from .copies import copy_value
from .joining import join


class _Cut(NamedTuple):
    shapes: NDArray[Any]  # of each request's part, or of each row's
    left: bool = False
    flat: bool = False
    by_row: bool = False


def check_mapping(results: Any, names: Sequence[str]) -> Mapping[str, Any]:
    if type(results) is not dict and not isinstance(results, Mapping):
        expected = f"a dict with the keys {list(names)}" if names else "a dict of tensors"
        raise OutputError(f"the model returned a {type(results).__name__}, expected {expected}")
    for name in names:
        if name not in results:
            returned = [key for key in results if isinstance(key, str)]
            raise RowError(f"output '{name}' is missing; the model returned the keys {returned}")
    return results


def open_outputs(
    results: Any, declared: Mapping[str, Output], batch: Batch, must_declare: bool
) -> list[OutputField]:
    """Where no config lists the outputs: all that was returned, but for lengths used to cut.

    With `must_declare`, an output that may hold the batch's padding needs a declaration.
    """
    cutting = [key for each in declared.values() if (key := each.lengths or each.counts)]
    check_mapping(results, [*declared, *cutting])
    padded = [each.name for each in batch._layout.fields if each.axes]
    fields = []
    for name in results:
        if name not in declared and name in cutting:
            continue
        if must_declare and padded and name not in declared and _has_inner_axes(results[name]):
            raise OutputError(
                f"input '{padded[0]}' is padded, so say how output '{name}' is cut. Add to "
                f'outputs: "{name}": tb.Output(like="{padded[0]}"), or tb.Output() to trim nothing'
            )
        each = declared.get(name) or Output()
        fields.append(OutputField(name, each, dims=None if each.dims is None else tuple(each.dims)))
    return fields


def _has_inner_axes(value: Any) -> bool:
    if not isinstance(value, list | tuple):
        return getattr(value, "ndim", 0) > 1
    return any(isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in value)


def split_output(
    field: OutputField,
    results: Mapping[str, Any],
    batch: Batch,
    wanted: Sequence[bool] | None = None,
    borrow: bool = False,
) -> list[Any]:
    """One part for each request of `batch`: dense, of the configured type and trimmed.

    A part is None if it is not `wanted`, and an OutputError if its own values are at fault. With
    `borrow`, parts may share the memory of the model's output.
    """
    sent, declared, value = batch._shapes[0], field.declared, results[field.name]
    total = sent.item(0) if len(sent) == 1 else sum(sent[:, 0].tolist())
    if field.plain_form and (dense := as_plain_array(value)) is not None:
        dtype, dims = field.plain_form
        if dense.dtype == dtype and dense.shape == (total, *dims):
            return _kernel.split_rows(dense, sent, wanted, borrow)  # This is the usual case.
    rows = sent[:, 0]
    if isinstance(value, tuple) and any(map(is_array, value)):
        # Were it as long as the batch by chance, a request would get every request's rows.
        raise OutputError(
            f"output '{field.name}' is a tuple of tensors, expected one tensor or a list of rows"
        )
    trimmed = declared.like or declared.lengths or declared.counts
    listed = isinstance(value, list | tuple)
    by_row = listed and not trimmed and len(value) == total
    # With no configured type, one array for a whole list would let neighbours change a row's type.
    untyped_list = listed and field.dtype is None
    if not (by_row and untyped_list):
        try:
            plain = untyped_list and not any(map(is_array, value))
            array = as_array(value, BYTES if plain else field.dtype)
            field = field.with_rank(array.ndim + bool(declared.counts))
            if declared.like:
                array, cut = _cut_like(field, array, batch)
            elif trimmed:
                array, cut = _cut_by_lengths(field, array, results, total)
            else:
                array = conform(field, array, total)
                cut = _Cut(_whole_shapes(rows, array.shape[1:]))
            return _divide(field, array, cut, rows, wanted, borrow, plain)
        except (TypeError, OutputError, ConfigError) as error:
            if not by_row and isinstance(error, TypeError):
                raise RowError(f"output '{field.name}' {error}") from None
            if not by_row:
                raise OutputError(error) if isinstance(error, ConfigError) else error from None
    # The rows of a list stand by themselves: each has its own length, and its own faults.
    parts = [_listed_row(field, row) for row in value]
    return _regroup(field, parts, rows, wanted, False, np.empty((0, 0)))


def whole_output(field: OutputField, value: Any, rows: int | None) -> Array:
    """What a hook returned for one request, checked and copied. With None, any rows will do."""
    if rows is None:
        has_axes = isinstance(value, list | tuple) or (is_array(value) and value.ndim > 0)
        rows = len(value) if has_axes else 1
    batch = Batch()
    batch._shapes = [np.array([[rows]])]
    (part,) = split_output(field, {field.name: value}, batch)
    if isinstance(part, OutputError):
        raise part
    return part


def _own_objects(part: Any, from_list: bool) -> Any:
    """A request's own copy of its objects. Those of a list get the type that they share."""
    if not isinstance(part, np.ndarray):
        return part
    return copy_value(as_array(part.tolist()).reshape(part.shape) if from_list else part)


def conform(field: OutputField, array: Array, rows: int, flat: bool = False) -> Array:
    """The array, if its shape is that of the config. A flat array has no axis for the lengths."""
    shape = tuple(array.shape)
    dims = (-1,) * max(len(shape) - 1, 0) if field.dims is None else field.dims[flat:]
    if shape[:1] == (rows,):
        if shape[1:] == dims or matches(shape[1:], dims):
            return array
        if len(shape) == 1 and set(dims) == {1}:
            return array.reshape(rows, *dims)
        if len(shape) == 1 and field.per_step and dims == (-1,):
            return array.reshape(rows, 1)
        if not flat and field.wire_dims is not None and matches(shape[1:], field.wire_dims):
            return array.reshape(reshaped(shape, 1, field.wire_dims, dims))
    # One request's data can change the inner axes. Wrong rows are the model's own mistake.
    raise (RowError if flat or shape[:1] == (rows,) else OutputError)(
        f"output '{field.name}' has shape {field.shown(shape)}, "
        f"expected {field.shown((rows, *dims))}. If clients expect such a reply, declare it with "
        "tb.Output(dims=...), or with tb.Output(flat=True) for one with no row axis"
    )


def _whole_shapes(rows: NDArray[Any], dims: Sequence[int]) -> NDArray[Any]:
    shapes = np.empty((len(rows), 1 + len(dims)), np.int64)
    shapes[:] = (0, *dims)
    shapes[:, 0] = rows
    return shapes


def _cut_like(field: OutputField, array: Array, batch: Batch) -> tuple[Array, _Cut]:
    index = batch._layout.index.get(field.declared.like or "")
    if index is None:
        raise TypeError(
            f"has like='{field.declared.like}', expected one of {list(batch._layout.index)}"
        )
    source, sent = batch._layout.fields[index], batch._shapes[index]
    pairs = field.axes_like(source)
    if source.declared.packed:
        array = conform(field, array, int(sent[:, 0] @ sent[:, 1]), flat=True)
        shapes = _whole_shapes(sent[:, 0], (0, *array.shape[1:]))
        shapes[:, 1] = sent[:, 1]
        return array, _Cut(shapes, flat=True)
    array = conform(field, array, int(sent[:, 0].sum()))
    shapes = _whole_shapes(sent[:, 0], array.shape[1:])
    for mine, theirs in pairs:
        padded = round_up(int(sent[:, theirs].max()), source.allowed)
        if mine >= array.ndim or array.shape[mine] != padded:
            raise TypeError(
                f"has shape {field.shown(array.shape)}, expected {padded} on axis "
                f"{mine - (not field.has_rows)} like input '{source.name}'. "
                "For another length, use tb.Output(lengths=...)"
            )
        shapes[:, mine] = sent[:, theirs]
    return array, _Cut(shapes, left=source.declared.side == "left")


def _cut_by_lengths(
    field: OutputField, array: Array, results: Mapping[str, Any], rows: int
) -> tuple[Array, _Cut]:
    key = field.declared.lengths or field.declared.counts or ""
    try:
        given = as_array(results[key])
        lengths = on_host(given)
    except TypeError as error:
        raise TypeError(f"is cut by '{key}', which {error}") from None
    if field.declared.counts:
        axes: tuple[int, ...] = (1,)
    elif field.dims is not None:
        axes = variable_axes(field.dims)
    else:
        axes = tuple(range(1, 1 + (lengths.shape[1] if lengths.ndim == 2 else 1)))
    if lengths.dtype.kind not in "iu" or lengths.shape not in ((rows,), (rows, len(axes))):
        expected = [rows, len(axes)] if len(axes) > 1 else [rows]
        raise TypeError(
            f"is cut by '{key}', which is {dtype_of(lengths.dtype).name} {list(lengths.shape)}, "
            f"expected integers of shape {expected}"
        )
    lengths = lengths.astype(np.int64).reshape(rows, -1)
    flat = bool(field.declared.counts)
    if flat and lengths.min() < 0:
        raise RowError(f"output '{field.name}' is cut by '{key}', which holds a negative count")
    array = conform(field, array, int(lengths.sum()) if flat else rows, flat)
    if array.ndim + flat <= axes[-1]:
        raise TypeError(
            f"has shape {field.shown(array.shape)}, with too few axes to cut by '{key}'"
        )
    shapes = _whole_shapes(np.ones(rows), (0,) * flat + tuple(array.shape[1:]))
    shapes[:, axes] = lengths
    return array, _Cut(shapes, field.declared.side == "left", flat, by_row=True)


def _divide(
    field: OutputField,
    array: Array,
    cut: _Cut,
    rows: NDArray[Any],
    wanted: Sequence[bool] | None,
    borrow: bool,
    from_list: bool,
) -> list[Any]:
    cast_parts = False
    if field.dtype is not None:
        try:
            array = cast(array, field.dtype)
        except ValueError:
            cast_parts = True  # the misfit may be one request's, or lie in the padding
    shapes, picked, faulty = cut.shapes, wanted, []
    if cut.by_row:
        picked = wanted and np.repeat(wanted, rows).tolist()
        if not cut.flat:
            outside = ((shapes < 0) | (shapes > (1, *array.shape[1:]))).any(axis=1)
            faulty = np.flatnonzero(outside).tolist()
            shapes[faulty, 1:] = 0
    if isinstance(array, np.ndarray):
        parts = _kernel.split(array, shapes, cut.left, cut.flat, picked, borrow)
    else:
        parts = torch_module().cut(array, shapes.tolist(), cut.left, cut.flat, picked)
    if field.dtype is None and array.dtype == object:
        parts = [_own_objects(part, from_list) for part in parts]
    if cast_parts:
        parts = [None if part is None else _cast_part(field, part) for part in parts]
    for row in faulty:
        parts[row] = OutputError(
            f"output '{field.name}' is cut by '{field.declared.lengths}', which holds a length "
            "that is negative or beyond the end of the output"
        )
    if not cut.by_row or (rows == 1).all():
        flat = field.declared.flat
        return (
            [join(field, [p], False) if flat and is_array(p) else p for p in parts]
            if flat
            else parts
        )
    no_rows = array[:0].reshape(0, *(0,) * cut.flat, *array.shape[1:])
    return _regroup(field, parts, rows, wanted, cut.left, no_rows)


def _cast_part(field: OutputField, part: Array) -> Array | OutputError:
    try:
        return part if field.dtype is None else cast(part, field.dtype)
    except ValueError as error:
        return OutputError(f"output '{field.name}' {error}")


def _listed_row(field: OutputField, row: Any) -> Array | OutputError:
    try:
        array = as_array(row)[None] if is_array(row) else as_array([row], field.dtype)
        field = field.with_rank(array.ndim)
        if array.shape == (1, 0) and field.declared.flat:
            field = field.with_rank(len(field.dims or ()) + 1 + ((field.dims or (0,))[0] >= 0))
        if array.shape == (1, 0) and field.dims:  # an empty list cannot show its other axes
            array = array.reshape(1, 0, *(max(size, 0) for size in field.dims[1:]))
        return copy_value(_cast_part(field, conform(field, array, 1)))
    except TypeError as error:
        return OutputError(f"output '{field.name}' {error}")
    except OutputError as error:
        return error.with_traceback(None)


def _regroup(
    field: OutputField,
    parts: list[Any],
    rows: NDArray[Any],
    wanted: Sequence[bool] | None,
    left: bool,
    no_rows: Array,
) -> list[Any]:
    """Turns one part for each row into one part for each request."""
    grouped: list[Any] = []
    end = 0
    for index, count in enumerate(rows.tolist()):
        mine = parts[end : end + count]
        end += count
        if wanted is not None and not wanted[index]:
            grouped.append(None)
        elif count == 0:
            grouped.append(no_rows)
        else:
            error = next((part for part in mine if isinstance(part, OutputError)), None)
            grouped.append(error or _joined_or_fault(field, mine, left))
    return grouped


def _joined_or_fault(field: OutputField, parts: list[Array], left: bool) -> Array | OutputError:
    try:
        return join(field, parts, left)
    except (OutputError, ConfigError) as error:
        return OutputError(str(error))
