"""HTTP bodies as rows, and outputs as HTTP bodies: JSON, or NPY without pickles."""

import io
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._errors import RequestError
from .._spec.dtypes import BF16

JSON, NPY = "application/json", "application/x-npy"
MOST_ROWS = 65536  # in one request


def read_body(body: Any, content_type: str, name: str) -> dict[str, Any]:
    """Rows by input name. A body that names no inputs fills the input `name`."""
    if isinstance(body, bytes | bytearray):
        body = bytes(body)
        if content_type == NPY or body.startswith(np.lib.format.MAGIC_PREFIX):
            return {name: _counted(name, _read_npy(name, body))}
        if not content_type.endswith("json"):
            return {name: [body]}
        try:
            body = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"expected JSON, but: {error!s:.200}") from None
    elif isinstance(body, str) and not content_type.endswith("json"):
        return {name: [body]}
    columns = body if isinstance(body, dict) else {name: body}
    return {key: _counted(key, _read_rows(key, rows)) for key, rows in columns.items()}


def _counted(name: str, rows: Any) -> Any:
    if len(rows) > MOST_ROWS:
        raise RequestError(f"input '{name:.80}' has {len(rows)} rows, expected at most {MOST_ROWS}")
    return rows


def _read_rows(name: str, rows: Any) -> Any:
    if isinstance(rows, str):
        return [rows]
    if not isinstance(rows, list):
        raise RequestError(f"input '{name:.80}' is {type(rows).__name__}, expected a list of rows")
    # JSON writers drop the point of a whole float, so one float makes floats of all the rows.
    try:
        arrays = [np.array(row) for row in _counted(name, rows) if not isinstance(row, str | dict)]
    except ValueError:
        return rows
    kinds = {array.dtype.kind for array in arrays if array.size}
    if len(arrays) == len(rows) and kinds == {"i", "f"}:
        return [array.astype(np.float64).tolist() for array in arrays]
    return rows


def _read_npy(name: str, body: bytes) -> Any:
    file = io.BytesIO(body)
    npy: Any = np.lib.format
    try:
        first = npy.read_magic(file) == (1, 0)
        shape, fortran, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
            file
        )
    except Exception:  # the header's parser raises many kinds
        raise RequestError(f"input '{name}' has a damaged header, expected an NPY file") from None
    if dtype.kind not in "biufSU" or not dtype.itemsize or not shape or min(shape) < 0:
        raise RequestError(
            f"input '{name}' is NPY of type {dtype!s:.40} and shape {list(shape)}, expected rows "
            "of numbers or strings; pickles are never read"
        )
    expected, found = math.prod(shape) * dtype.itemsize, len(body) - file.tell()
    try:
        flat = np.frombuffer(body, dtype, offset=file.tell())
        return flat.reshape(shape, order="F" if fortran else "C")
    except ValueError:
        raise RequestError(
            f"input '{name}' has {found} bytes of data, expected {expected}"
        ) from None


def write_body(outputs: Mapping[str, Any], accept: str) -> tuple[bytes, str]:
    """The body and its content type: NPY if that is accepted and there is one numeric output."""
    arrays = {
        name: value.astype(np.float32) if getattr(value, "dtype", None) is BF16.storage else value
        for name, value in outputs.items()
    }
    if NPY in accept and len(arrays) == 1:
        (array,) = arrays.values()
        if isinstance(array, np.ndarray) and array.dtype != object:
            file = io.BytesIO()
            np.save(file, array, allow_pickle=False)
            return file.getvalue(), NPY
    return json.dumps(arrays, default=_plain).encode(), JSON


def _plain(value: Any) -> Any:
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else value.tolist()
