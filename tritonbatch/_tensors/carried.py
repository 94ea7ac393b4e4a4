"""The state that a call has returned, kept whole and on the model's device until its next step."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .. import _kernel
from .._errors import RowError
from .._spec.declarations import Output
from .._spec.dtypes import BYTES
from .._spec.fields import InputField, OutputField
from .._spec.options import round_up
from .arrays import Array, as_array, cast, on_host
from .copies import copy_value
from .split import conform


class _Column:
    """One state for all rows of a call, and where each row's real data lies in it."""

    def __init__(self, field: InputField, results: Mapping[str, Any], rows: int) -> None:
        self.field = field
        try:
            described = OutputField(field.name, Output(), field.dtype, field.dims)
            array = conform(described, as_array(results[field.name], field.dtype), rows)
            # This copy is ours alone, so a retry finds it as it was, whatever the model has done.
            self.array = copy_value(cast(array, field.dtype))
            self.axis = field.axes[0] if field.axes else 0
            self.mask = self._real_places(results, rows) if self.axis else np.ones((rows, 1), bool)
        except RowError:
            raise
        except (TypeError, ValueError) as error:
            raise RowError(f"state '{field.name}': {error}") from None
        self.lengths = self.mask.sum(axis=1)
        self._has_holes = np.zeros(rows, bool)
        if self.axis and field.declared.mask:
            self._has_holes = (self.mask != self._places(self.lengths, self.mask.shape[1])).any(1)

    def _places(self, lengths: Any, width: int) -> Any:
        places = np.arange(width)
        return (places[::-1] if self.field.declared.side == "left" else places) < lengths[:, None]

    def _real_places(self, results: Mapping[str, Any], rows: int) -> Any:
        declared, width = self.field.declared, self.array.shape[self.axis]
        key = declared.mask or declared.lengths or ""
        given = on_host(as_array(results[key]))
        expected = (rows, width) if declared.mask else (rows,)
        if given.shape != expected:
            raise ValueError(f"'{key}' has shape {list(given.shape)}, expected {list(expected)}")
        if declared.mask:
            return given != 0
        if given.dtype.kind not in "iu" or ((given < 0) | (given > width)).any():
            raise ValueError(f"'{key}' is expected to hold whole lengths from 0 to {width}")
        return self._places(given, width)

    def copies(self, wanted: list[bool]) -> list[Array]:
        if isinstance(self.array, np.ndarray) and not self._has_holes.any():
            left = self.field.declared.side == "left"
            return _kernel.split(self.array, self.shapes(), left, False, wanted, False)
        return [copy_value(self._row(n)) if each else None for n, each in enumerate(wanted)]

    def _row(self, index: int) -> Array:
        row = self.array[index : index + 1]
        if not self.axis:
            return row
        length, width = int(self.lengths[index]), self.mask.shape[1]
        real: Any = (
            slice(width - length, width) if self.field.declared.side == "left" else slice(length)
        )
        if self._has_holes[index]:
            real = np.flatnonzero(self.mask[index]).tolist()
        return row[(slice(None),) * self.axis + (real,)]

    def is_collated(self) -> bool:
        """Whether collating its rows again would put every value where it is now."""
        width = round_up(int(self.lengths.max()), self.field.allowed)
        return not self.axis or (width == self.mask.shape[1] and not self._has_holes.any())

    def as_input(self) -> dict[str, Array]:
        """A copy for the model, with the pad value in the padding, and its mask and lengths."""
        array, declared = copy_value(self.array), self.field.declared
        width, pad = self.mask.shape[1], self.field.pad[0]
        for index in np.flatnonzero(self.lengths < width).tolist():
            length = int(self.lengths[index])
            padding = slice(width - length) if declared.side == "left" else slice(length, None)
            place = (index, *[slice(None)] * (self.axis - 1), padding)
            array[place] = pad if self.field.dtype is BYTES else pad.item()
        companions = {"mask": self.mask.copy(), "lengths": self.lengths.astype(np.int64)}
        named = {name: companions[role] for role, name, _ in self.field.companions}
        return {self.field.name: array, **named}

    def shapes(self) -> Any:
        shapes = np.tile(np.array([1, *self.array.shape[1:]], np.int64), (len(self.lengths), 1))
        shapes[:, self.axis] = self.lengths
        return shapes


class Carried:
    """Raises RowError if the results do not hold the state that was declared."""

    def __init__(self, fields: Sequence[InputField], results: Mapping[str, Any], rows: int) -> None:
        self.rows = rows
        self.columns = {field.name: _Column(field, results, rows) for field in fields}

    def is_collated(self) -> bool:
        return all(each.is_collated() for each in self.columns.values())

    def apart(self, wanted: list[bool]) -> list[dict[str, Array]]:
        """A copy of the state of each row that is wanted."""
        rows: list[dict[str, Array]] = [{} for _ in wanted]
        for name, column in self.columns.items():
            for row, array in zip(rows, column.copies(wanted), strict=True):
                row[name] = array
        return rows

    def sizes(self) -> list[tuple[int, ...]]:
        """For each row, the sizes of the variable axes."""
        lengths = [each.lengths.tolist() for each in self.columns.values() if each.axis]
        return list(zip(*lengths, strict=True)) if lengths else [()] * self.rows

    def bytes_by_row(self) -> list[int]:
        total = np.zeros(self.rows, np.int64)
        for each in self.columns.values():
            total += each.lengths * (each.array.nbytes // max(each.mask.size, 1))
        return list(total.tolist())
