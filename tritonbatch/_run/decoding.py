"""Applies a decoder to one BYTES input of many requests, in one call."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from .._errors import OutputError, RequestError
from .._spec.declarations import Decoded
from .._tensors.arrays import as_array
from .copies import own
from .job import Piece

_Decoder = Callable[[list[bytes]], Sequence[Any]]


def decode_column(name: str, decoder: _Decoder, pieces: list[Piece], retry: bool) -> list[Piece]:
    """The pieces with that input decoded, as a list of rows. A bad element fails its request."""
    columns = [np.asarray(piece.inputs[name], dtype=object) for piece in pieces]
    items = [_as_bytes(name, item) for column in columns for item in column.flat]
    try:
        values = _decode(decoder, items) if items else []
    except RequestError as error:
        if len(pieces) > 1:
            raise
        values = _find_culprit(decoder, items, error, retry)
    if (
        isinstance(values, str | bytes)
        or not hasattr(values, "__len__")
        or len(values) != len(items)
    ):
        raise OutputError(f"the decoder of '{name}' must return a list of {len(items)} values")
    decoded = []
    end = 0
    for piece, column in zip(pieces, columns, strict=True):
        width = math.prod(column.shape[1:])
        rows, contexts = [], [dict(context) for context in piece.context or ()]
        for row in range(piece.rows):
            try:
                mine = [values[end + row * width + i] for i in range(width)]
                rows.append(_row(name, decoder, mine, column.shape[1:], contexts[row]))
            except RequestError as error:
                piece.job.fail("INVALID_ARG", f"input '{name}', row {piece.start + row}: {error}")
        end += column.size
        inputs = {**piece.inputs, name: rows}
        decoded.append(Piece(piece.job, inputs, piece.rows, (), piece.group, piece.start, contexts))
    return decoded


def _decode(decoder: _Decoder, items: list[bytes]) -> Any:
    values = decoder(items)
    return values if hasattr(decoder, "_dims") else own(values)  # a built-in one keeps nothing


def _as_bytes(name: str, item: Any) -> bytes:
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    if not isinstance(item, bytes):
        raise RequestError(f"input '{name}' holds {type(item).__name__}, expected text or bytes")
    return item


def _find_culprit(
    decoder: _Decoder, items: list[bytes], error: RequestError, retry: bool
) -> list[Any]:
    """For a decoder that raised on one request: its results item by item, so the row is known."""
    if len(items) == 1:
        return [RequestError(str(error))]
    if not retry:
        raise RequestError(str(error))
    values: list[Any] = []
    for item in items:
        try:
            values.extend(_decode(decoder, [item]))
        except RequestError as refusal:
            return values + [RequestError(str(refusal))] * (len(items) - len(values))
    return values


def _row(
    name: str, decoder: _Decoder, values: list[Any], dims: tuple[int, ...], context: dict[str, Any]
) -> Any:
    for value in values:
        if isinstance(value, RequestError):
            # A copy: the original would hold its traceback, and so the requests, in a cycle.
            raise RequestError(str(value))
    single = dims in ((), (1,))
    if values and isinstance(values[0], Decoded):
        notes = [value.note for value in values]
        context[name] = notes[0] if single else notes
        values = [value.value for value in values]
    inner = getattr(decoder, "_dims", ())
    if not values and inner:
        return np.empty(
            (*dims, *(max(size, 0) for size in inner)), getattr(decoder, "_dtype", None)
        )
    if not values or not all(isinstance(value, np.ndarray | torch.Tensor) for value in values):
        objects = np.empty(len(values), dtype=object)
        for index, value in enumerate(values):
            objects[index] = value
        return objects.reshape(dims)
    if single:
        return values[0]
    arrays = [np.asarray(as_array(value)) for value in values]
    if len({array.shape for array in arrays}) > 1:
        raise RequestError(
            f"its elements decode to shapes {[list(array.shape) for array in arrays]!r:.200}, "
            "expected one shape; send each in a row of its own"
        )
    return np.stack(arrays).reshape(*dims, *arrays[0].shape)
