"""The stages that read raw bytes: a per-request input function, and a decoder for one input."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._errors import Failure, OutputError, RequestError
from .._spec.declarations import Decoded, Decoder
from .._tensors.arrays import as_array, is_array, size_of
from .._tensors.batch import Batch, hook_argument
from .._tensors.copies import copy_value
from .admission import count_rows
from .isolation import Isolator
from .records import Outcome, Rows


class ReadStage:
    """Makes any number of rows from one whole request."""

    name = "the input function"
    cuts_requests = False

    def __init__(self, read: Callable[[Batch], Mapping[str, Any]], isolator: Isolator) -> None:
        self._read = read
        self._isolator = isolator

    def row_bytes(self, rows: Rows) -> None:
        return None

    def run(self, rows: list[Rows]) -> list[Outcome]:
        alone = self._isolator.alone
        return [alone(self.name, each.request, functools.partial(self._one, each)) for each in rows]

    def _one(self, rows: Rows) -> Outcome:
        inputs = copy_value(dict(self._read(hook_argument(rows.inputs, rows.request.parameters))))
        verdict = count_rows(inputs)
        if isinstance(verdict, str) or not verdict[0]:
            raise RequestError(verdict if isinstance(verdict, str) else "the request has no rows")
        count = verdict[0]
        made = replace(rows, inputs=inputs, count=count, stages_left=rows.stages_left - 1)
        made.row_bytes = size_of(inputs.values()) // count
        return Outcome(rows.request, rows, next_rows=[made])


class DecodeStage:
    """Decodes one BYTES input of many requests in one call. A bad element fails its request."""

    cuts_requests = True

    def __init__(
        self, name: str, decode: Callable[[list[bytes]], Sequence[Any]], budget: int, retries: int
    ) -> None:
        self.name = f"the decoder of '{name}'"
        self._input = name
        self._decode = decode
        self._built_in = decode if isinstance(decode, Decoder) else None
        self._budget = budget
        self._may_retry = retries > 0

    def row_bytes(self, rows: Rows) -> Iterator[int] | None:
        if self._input not in rows.inputs:
            return itertools.repeat(0, rows.count)
        return map(self._decoded_bytes, rows.inputs[self._input]) if self._built_in else None

    def _decoded_bytes(self, row: Any) -> int:
        assert self._built_in
        items = np.asarray(row, dtype=object).flat
        return sum(self._built_in._decoded_bytes(_as_bytes(item) or b"") for item in items)

    def run(self, rows: list[Rows]) -> list[Outcome]:
        if self._input not in rows[0].inputs:
            return [self._passed_on(each, each.inputs, each.context, 0) for each in rows]
        columns = [np.asarray(each.inputs[self._input], dtype=object) for each in rows]
        sizes = [list(self.row_bytes(each) or ()) for each in rows]
        for column, each in zip(columns, sizes, strict=True):
            # One element has its decoder's own limits. Only a row of several can be boundless.
            if column.size > len(column) and max(each, default=0) > self._budget:
                raise RequestError(
                    f"input '{self._input}' has a row that would decode to about {max(each)} "
                    f"bytes, expected at most {self._budget}; send fewer elements in each row"
                )
        values = iter(self._values([item for each in columns for item in each.flat], len(rows)))
        return [
            self._outcome(each, column.shape[1:], list(itertools.islice(values, column.size)), size)
            for each, column, size in zip(rows, columns, sizes, strict=True)
        ]

    def _values(self, elements: list[Any], requests: int) -> Sequence[Any]:
        items = []
        for element in elements:
            if (item := _as_bytes(element)) is None:
                found = type(element).__name__
                raise RequestError(f"input '{self._input}' holds {found}, expected text or bytes")
            items.append(item)
        try:
            values = self._call(items) if items else []
        except RequestError as error:
            if requests > 1 or (len(items) > 1 and not self._may_retry):
                raise
            values = [RequestError(str(error))] if len(items) == 1 else self._one_by_one(items)
        sized = hasattr(values, "__len__") and not isinstance(values, str | bytes)
        if not sized or len(values) != len(items):
            raise OutputError(f"{self.name} must return a list of {len(items)} values")
        return values

    def _call(self, items: list[bytes]) -> Any:
        values = self._decode(items)
        return values if self._built_in else copy_value(values)  # A built-in one keeps nothing.

    def _one_by_one(self, items: list[bytes]) -> list[Any]:
        """Finds the element that made the decoder raise, so that its row can be named."""
        values: list[Any] = []
        for item in items:
            try:
                values.extend(self._call([item]))
            except RequestError as error:
                return values + [RequestError(str(error))] * (len(items) - len(values))
        return values

    def _outcome(
        self, rows: Rows, dims: tuple[int, ...], values: list[Any], sizes: list[int]
    ) -> Outcome:
        width = math.prod(dims)
        contexts = [dict(each) for each in rows.context] or [{} for _ in range(rows.count)]
        column = []
        for number, context in enumerate(contexts):
            try:
                column.append(
                    self._row(values[number * width : (number + 1) * width], dims, context)
                )
            except RequestError as error:
                problem = f"input '{self._input}', row {rows.client_row(number)}: {error}"
                return Outcome(rows.request, error=Failure("INVALID_ARG", problem))
        added = sum(sizes) or size_of(column)
        return self._passed_on(rows, {**rows.inputs, self._input: column}, contexts, added)

    def _passed_on(
        self, rows: Rows, inputs: Mapping[str, Any], context: Sequence[Any], added_bytes: int
    ) -> Outcome:
        made = replace(rows, inputs=inputs, context=context, stages_left=rows.stages_left - 1)
        made.row_bytes += added_bytes // rows.count
        return Outcome(rows.request, rows, next_rows=[made])

    def _row(self, values: list[Any], dims: tuple[int, ...], context: dict[str, Any]) -> Any:
        """One row, from the decoded values of its elements."""
        for value in values:
            if isinstance(value, RequestError):
                # The original would hold its traceback, and so the requests, in a cycle.
                raise RequestError(str(value))
        single = dims in ((), (1,))
        if values and isinstance(values[0], Decoded):
            notes = [value.note for value in values]
            context[self._input] = notes[0] if single else notes
            values = [value.value for value in values]
        if not values and self._built_in and self._built_in._dims:
            inner = (max(size, 0) for size in self._built_in._dims)
            return np.empty((*dims, *inner), self._built_in._dtype)
        if not values or not all(map(is_array, values)):
            return np.fromiter(values, object, len(values)).reshape(dims)
        if single:
            return values[0]
        arrays = [np.asarray(as_array(value)) for value in values]
        if len({array.shape for array in arrays}) > 1:
            raise RequestError(
                f"its elements decode to shapes {[list(array.shape) for array in arrays]!r:.200}, "
                "expected one shape; send each in a row of its own"
            )
        return np.stack(arrays).reshape(*dims, *arrays[0].shape)


def _as_bytes(item: Any) -> bytes | None:
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    return item if isinstance(item, bytes) else None
