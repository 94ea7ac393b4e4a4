"""The last stage of preparation: runs `preprocess`, and makes each row an array to be planned."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import Failure, OutputError, RequestError, RowError
from .._schedule.records import Failed, Group, Rows, setting
from .._spec.signature import Signature
from .._tensors.arrays import on_host, size_of
from .._tensors.batch import hook_argument
from .._tensors.copies import copy_value
from .._tensors.describe import RowDescriber
from .definition import Hooks
from .records import Outcome, Prepared


class ShapeStage:
    name = "preprocess"
    cuts_requests, runs_on_own_thread = True, False

    def __init__(self, signature: Signature, hooks: Hooks) -> None:
        self._signature = signature
        self._hooks = hooks
        self._describer = RowDescriber(signature, bool(hooks.read), bool(hooks.preprocess))

    def row_bytes(self, rows: Rows) -> Iterator[int] | None:
        return None if self._hooks.preprocess else itertools.repeat(0, rows.count)

    def run(self, rows: list[Rows]) -> list[Outcome]:
        columns: Mapping[str, Sequence[Any]] = {
            name: [row for each in rows for row in each_row(each.inputs[name])]
            for name in rows[0].inputs
        }
        contexts = [row for each in rows for row in each.context or [{} for _ in range(each.count)]]
        if self._hooks.preprocess:
            contexts = list(map(copy_value, contexts))
            columns = self._preprocess(columns, contexts, rows)
            contexts = list(map(copy_value, contexts))
        elif self._hooks.fan_out:
            self._check_declared_names("fan_out", columns, ())
        values = (
            dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
        )
        made = zip(values, contexts, strict=True)
        return [self._outcome(each, list(itertools.islice(made, each.count))) for each in rows]

    def _outcome(self, rows: Rows, made: list[tuple[dict[str, Any], dict[str, Any]]]) -> Outcome:
        """Rows of one, since each may have a shape of its own."""
        shaped = []
        for number, (values, context) in enumerate(made):
            try:
                inputs, layout, size = self._describer.describe(values)
                settings = self._settings(rows.group, inputs)
            except (RequestError, OutputError) as error:
                code = "INVALID_ARG" if isinstance(error, RequestError) else "INTERNAL"
                failure = Failure(code, f"row {rows.client_row(number)}: {error}")
                return Failed(rows.request, failure)
            exact = rows.group.exact_sizes + layout.exact_sizes(size)
            group = Group(layout, settings, exact)
            path = rows.path_of(number)
            # Objects cannot be weighed quickly, so they count as much as what they were made from.
            held = size_of(inputs.values()) + rows.row_bytes * bool(context or layout.has_objects)
            if not self._hooks.preprocess:
                held = rows.row_bytes
            shaped.append(
                Rows(rows.request, inputs, 1, size, group, rows.level, 0, path, [context], held)
            )
        return Prepared(rows, shaped)

    def _preprocess(
        self,
        columns: Mapping[str, Sequence[Any]],
        contexts: list[dict[str, Any]],
        entries: list[Rows],
    ) -> Mapping[str, Sequence[Any]]:
        assert self._hooks.preprocess
        read = bool(self._hooks.read)
        given = {
            name: [plain_row(self._signature, name, row, read) for row in rows]
            for name, rows in columns.items()
        }
        argument = hook_argument(given, entries[0].group.parameters(), contexts)
        argument._senders = senders_of(self._signature, entries)
        made = self._hooks.preprocess(argument)
        if not isinstance(made, Mapping) or not made:
            raise RowError(f"preprocess returned {type(made).__name__}, expected a dict of rows")
        for name, column in made.items():
            sized = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
            if not sized or len(column) != len(contexts):
                found = f"{len(column)} rows" if sized else f"a {type(column).__name__}"
                raise RowError(
                    f"preprocess returned {found} for '{name}', expected {len(contexts)} rows"
                )
        self._check_declared_names("preprocess", made, columns)
        self._describer.check_used_up(columns, made)
        return {name: each_row(column) for name, column in made.items()}

    def _check_declared_names(self, hook: str, made: Collection[str], given: Iterable[str]) -> None:
        known = {*made, *given, *self._signature.config.inputs}
        for name in self._signature.inputs.keys() - known:
            raise RowError(f"input '{name}' is declared, but {hook} returned {list(made)}")

    def _settings(self, group: Group, inputs: Mapping[str, Any]) -> tuple[Any, ...]:
        """The group's settings, and those that `group_by` finds among the inputs that were made."""
        settings = group.settings
        for name in self._signature.options.group_by:
            if name in inputs and name not in group.parameters():
                values = on_host(inputs[name]).ravel().tolist()
                value = values[0] if len(values) == 1 else tuple(values)
                settings += (setting(name, value),)
        return settings


def senders_of(signature: Signature, entries: list[Rows]) -> list[tuple[Mapping[str, Any], int]]:
    """What `Batch.row_parameters` is made of."""
    return [(signature.visible(each.request.parameters), each.count) for each in entries]


def plain_row(signature: Signature, name: str, row: Any, was_read: bool = False) -> Any:
    """A copy of a row, as a hook gets it: a BYTES row of one element is that element."""
    row = copy_value(row)
    if not isinstance(row, np.ndarray) or row.dtype.kind != "O":
        return row
    single = row.shape == (1,) and not was_read and signature.element_dims(name) == (1,)
    return row.item() if row.ndim == 0 or single else row


def each_row(column: Any) -> Sequence[Any]:
    if isinstance(column, np.ndarray):
        return [column[row, ...] for row in range(len(column))]  # The dots keep rank 0 an array.
    return list(column)
