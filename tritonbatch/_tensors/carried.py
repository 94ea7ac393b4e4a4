"""The state that a call has returned, kept whole and on the model's device until its next step."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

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
        self._has_holes = (self.mask != self._places(self.lengths, self.mask.shape[1])).any(axis=1)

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

    def row(self, index: int) -> Array:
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
        # The rows whose next step has yet to run, by their index.
        self.waiting: weakref.WeakValueDictionary[int, RowInputs] = weakref.WeakValueDictionary()
        self.columns = {field.name: _Column(field, results, rows) for field in fields}

    def free_if_mostly_used(self) -> None:
        """A few waiting rows get copies of their state, so that the rest of it can be freed."""
        waiting = list(self.waiting.values())
        for each in waiting if 2 * len(waiting) <= self.rows else ():
            results: dict[str, Any] = {}
            for name, column in self.columns.items():
                declared, length = column.field.declared, int(column.lengths[each.index])
                results[name] = column.row(each.index)
                if column.axis and declared.mask:
                    results[declared.mask] = np.ones((1, length), bool)
                elif column.axis and declared.lengths:
                    results[declared.lengths] = np.array([length])
            del self.waiting[each.index]
            fields = [column.field for column in self.columns.values()]
            each.carried, each.index = Carried(fields, results, 1), 0

    def sizes(self, index: int) -> tuple[int, ...]:
        return tuple(int(each.lengths[index]) for each in self.columns.values() if each.axis)

    def bytes_by_row(self) -> list[int]:
        total = np.zeros(self.rows, np.int64)
        for each in self.columns.values():
            total += each.lengths * (each.array.nbytes // max(each.mask.size, 1))
        return list(total.tolist())


class RowInputs(Mapping[str, Any]):
    """One row's inputs for its next step. Its state is cut from the call's on demand."""

    def __init__(
        self, constants: Mapping[str, Any], carried: Carried, index: int, size: int
    ) -> None:
        self.constants = constants
        self.carried = carried
        self.index = index
        self.state_bytes = size
        carried.waiting[index] = self

    def __getitem__(self, name: str) -> Any:
        column = self.carried.columns.get(name)
        return column.row(self.index) if column else self.constants[name]

    def __contains__(self, name: object) -> bool:
        return name in self.constants or name in self.carried.columns

    def __iter__(self) -> Iterator[str]:
        return iter([*self.constants, *self.carried.columns])

    def __len__(self) -> int:
        return len(self.constants) + len(self.carried.columns)
