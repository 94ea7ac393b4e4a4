"""The stage that decodes one input of many requests in one call."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .._errors import Failure, OutputError, RequestError
from .._schedule.records import Failed, Rows
from .._spec.declarations import Decoded, Decoder
from .._spec.signature import Signature
from .._tensors.arrays import as_array, is_array, on_host, size_of
from .._tensors.copies import Remakeable, copy_value
from .awaiting import blocking
from .records import Outcome, Prepared


class DecodeStage:
    """A bad element fails its own request only."""

    cuts_requests = True

    def __init__(self, name: str, signature: Signature, budget: int) -> None:
        self.name = f"the decoder of '{name}'"
        self._input = name
        decode = signature.inputs[name].decode
        self._decode = blocking(decode)
        self._built_in = decode if isinstance(decode, Decoder) else None
        self._after = self._built_in and self._built_in._after
        if self._built_in and signature.options.arrays == "numpy":
            self._built_in._may_use_torch = False
        self.runs_on_own_thread = bool(self._built_in and self._built_in._runs_on_own_thread)
        self._budget = budget
        self._may_retry = signature.options.max_retries > 0

    def row_bytes(self, rows: Rows) -> Iterator[int] | None:
        if self._input not in rows.inputs:
            return itertools.repeat(0, rows.count)
        return map(self._decoded_bytes, rows.inputs[self._input]) if self._built_in else None

    def _decoded_bytes(self, row: Any) -> int:
        assert self._built_in
        items = _elements([row]).flat
        return sum(self._built_in._decoded_bytes(_as_bytes(item) or b"") for item in items)

    def run(self, rows: list[Rows]) -> list[Outcome]:
        if self._input not in rows[0].inputs:
            return [self._passed_on(each, each.inputs, each.context, 0) for each in rows]
        columns = [_elements(each.inputs[self._input]) for each in rows]
        sizes = [list(self.row_bytes(each) or ()) for each in rows]
        for column, each in zip(columns, sizes, strict=True):
            # One element has its decoder's own limits. Only a row of several can be boundless.
            if column.size > len(column) and max(each, default=0) > self._budget:
                raise RequestError(
                    f"input '{self._input}' has a row that would decode to about {max(each)} "
                    f"bytes, expected at most {self._budget}; send fewer elements in each row"
                )
        items: list[Any] = list(map(_as_bytes, self._texts(self._input, columns)))
        if self._after:
            items = list(zip(self._first_texts(self._after, rows, columns), items, strict=True))
        values = iter(self._values(items, len(rows)))
        return [
            self._outcome(each, column.shape[1:], list(itertools.islice(values, column.size)), size)
            for each, column, size in zip(rows, columns, sizes, strict=True)
        ]

    def _texts(self, name: str, columns: list[Any]) -> list[bytes | str]:
        elements = [element for column in columns for element in column.flat]
        for element in elements:
            if not isinstance(element, bytes | str):
                found = type(element).__name__
                raise RequestError(f"input '{name}' holds {found}, expected text or bytes")
        return elements

    def _first_texts(self, name: str, rows: list[Rows], columns: list[Any]) -> list[bytes | str]:
        """For each element, the text that comes before it in its pair. Pairs that share a text get
        the same object, so that the decoder tokenizes it once."""
        if name not in rows[0].inputs:
            raise OutputError(
                f"{self.name} has after='{name}', expected one of {[*rows[0].inputs]}"
            )
        firsts = []
        for each, column in zip(rows, columns, strict=True):
            first = _elements(each.inputs[name]).reshape(each.count, -1)
            width = column.size // each.count
            if first.shape[1] not in (1, width):
                raise RequestError(
                    f"input '{name}' has {first.shape[1]} texts in a row, expected one, or as "
                    f"many as '{self._input}'"
                )
            firsts.append(np.broadcast_to(first, (each.count, width)))
        return self._texts(name, firsts)

    def _values(self, items: list[Any], requests: int) -> Sequence[Any]:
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
        if not self._built_in:
            return copy_value(values)  # The author's decoder may use them again.
        # A document is nearly always used once, so it is parsed again only for a retry.
        return [
            Remakeable(value, functools.partial(self._again, item))
            if type(value) in (dict, list)
            else value
            for item, value in zip(items, values, strict=True)
        ]

    def _again(self, item: bytes) -> Any:
        return self._decode([item])[0]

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
                return Failed(rows.request, Failure("INVALID_ARG", problem))
        inputs = {name: each for name, each in rows.inputs.items() if name != self._after}
        added = sum(sizes) or size_of(column)
        if not (self._built_in and self._built_in._gives_windows):
            return self._passed_on(rows, {**inputs, self._input: column}, contexts, added)
        if not self._built_in._fans_out:
            made, contexts = self._columns([each[0] for each in column], contexts)
            return self._passed_on(rows, inputs | made, contexts, added)
        fanned = []
        for number, windows in enumerate(column):
            made, notes = self._columns(windows, [contexts[number]] * len(windows))
            others = {name: [each[number]] * len(windows) for name, each in inputs.items()}
            fanned.append(rows.made_from(number, others | made, notes))
            fanned[-1].row_bytes = size_of(made.values()) // len(windows)
        return Prepared(rows, fanned)

    def _columns(self, windows: list[Any], contexts: list[Any]) -> tuple[dict[str, Any], list[Any]]:
        """The inputs and the contexts of one row for each window."""
        made = {name: [each.aligned[name] for each in windows] for name in windows[0].aligned}
        made[self._input] = [each.value for each in windows]
        pairs = zip(contexts, windows, strict=True)
        return made, [
            context | {self._input: w.note} if w.note else context for context, w in pairs
        ]

    def _passed_on(
        self, rows: Rows, inputs: Mapping[str, Any], context: Sequence[Any], added_bytes: int
    ) -> Outcome:
        made = replace(rows, inputs=inputs, context=context, stages_left=rows.stages_left - 1)
        made.row_bytes += added_bytes // rows.count
        return Prepared(rows, [made])

    def _row(self, values: list[Any], dims: tuple[int, ...], context: dict[str, Any]) -> Any:
        """One row, from the decoded values of its elements."""
        for value in values:
            if isinstance(value, RequestError):
                # The original would hold its traceback, and so the requests, in a cycle.
                raise RequestError(str(value))
        single = dims in ((), (1,))
        if self._built_in and self._built_in._gives_windows:
            if len(values) != 1:
                raise RequestError(f"got {len(values)} texts in the row, expected one")
            return values[0]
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


def _elements(column: Any) -> Any:
    """The rows as an array of objects. A file that is sent as UINT8 becomes one element."""
    first = column[0]
    if is_array(first) and first.ndim == 1 and on_host(first).dtype == np.uint8:
        return np.fromiter((on_host(row).tobytes() for row in column), object)[:, None]
    if isinstance(column, list):  # NumPy would keep a row of rank 0 as an element.
        column = [row.item() if is_array(row) and not row.ndim else row for row in column]
    return np.asarray(column, dtype=object)


def _as_bytes(item: Any) -> bytes | None:
    if isinstance(item, str):
        return item.encode(errors="surrogatepass")
    return item if isinstance(item, bytes) else None
