"""The stages in which the author's code makes any number of rows from what a client sent."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from .._errors import Failure, OutputError, RequestError
from .._schedule.records import Failed, Rows
from .._spec.signature import Signature
from .._tensors.arrays import size_of
from .._tensors.batch import Batch, hook_argument
from .._tensors.copies import copy_value
from .._tensors.describe import RowDescriber
from .admission import count_rows
from .isolation import Isolator
from .records import Outcome, Prepared
from .shaping import each_row, plain_row

_Hook = Callable[[Batch], Mapping[str, Any]]


class _PerRequestStage:
    """Its hook sees one request at a time, so a failure needs no search for the culprit."""

    name: str
    runs_on_own_thread = False

    def __init__(self, hook: _Hook, signature: Signature, isolator: Isolator) -> None:
        self._hook = hook
        self._signature = signature
        self._isolator = isolator

    def row_bytes(self, rows: Rows) -> None:
        return None

    def run(self, rows: list[Rows]) -> list[Outcome]:
        outcomes: list[Outcome] = []
        for each in rows:
            made = self._isolator.alone(self.name, functools.partial(self._one, each))
            outcomes.append(Failed(each.request, made) if isinstance(made, Failure) else made)
        return outcomes

    def _one(self, rows: Rows) -> Outcome:
        raise NotImplementedError


class ReadStage(_PerRequestStage):
    """A script's `input_fn`, which makes rows from one whole request."""

    name = "the input function"
    cuts_requests = False

    def _one(self, rows: Rows) -> Outcome:
        inputs = copy_value(dict(self._hook(hook_argument(rows.inputs, rows.request.parameters))))
        verdict = count_rows(inputs)
        if isinstance(verdict, str) or not verdict[0]:
            raise RequestError(verdict if isinstance(verdict, str) else "the request has no rows")
        made = replace(rows, inputs=inputs, count=verdict[0], stages_left=rows.stages_left - 1)
        made.row_bytes = size_of(inputs.values()) // made.count
        return Prepared(rows, [made])


class FanOutStage(_PerRequestStage):
    """The hook `fan_out`, which makes rows from each row."""

    name = "fan_out"
    cuts_requests = True

    def __init__(self, hook: _Hook, signature: Signature, isolator: Isolator) -> None:
        super().__init__(hook, signature, isolator)
        self._describer = RowDescriber(signature, has_reader=False, has_preprocess=False)

    def _one(self, rows: Rows) -> Outcome:
        columns = {name: each_row(column) for name, column in rows.inputs.items()}
        made, total, most = [], 0, self._signature.options.max_fan_out
        for number in range(rows.count):
            row = {
                k: plain_row(self._signature, k, column[number]) for k, column in columns.items()
            }
            context = [copy_value(rows.context[number]) if rows.context else {}]
            argument = hook_argument(row, rows.group.parameters(), context)
            argument._senders = [(self._signature.visible(rows.request.parameters), 1)]
            returned = self._hook(argument)
            if (total := total + self._count(returned)) > most:  # It may be a view of very many.
                return Failed(rows.request, too_many_rows(total, most))
            # Each row gets a copy of its own, even if the hook has listed one object many times.
            inputs = {k: list(map(copy_value, each_row(column))) for k, column in returned.items()}
            self._describer.check_used_up(
                {k: [each[number]] for k, each in columns.items()}, inputs
            )
            if count := len(next(iter(inputs.values()))):
                made.append(rows.made_from(number, inputs, [copy_value(context[0])] * count))
                made[-1].row_bytes = size_of(inputs.values()) // count
        return Prepared(rows, made)

    def _count(self, made: Any) -> int:
        if not isinstance(made, Mapping) or not made:
            raise OutputError(f"fan_out returned {type(made).__name__}, expected a dict of rows")
        for name, column in made.items():
            if not isinstance(column, list | tuple) and not getattr(column, "ndim", 0):
                found = type(column).__name__
                raise OutputError(f"fan_out returned a {found} for '{name}', expected a list")
        counts = {name: len(column) for name, column in made.items()}
        if len(set(counts.values())) > 1:
            raise OutputError(f"fan_out returned these rows: {counts}, expected equal numbers")
        return max(counts.values())


def too_many_rows(count: int, most: int) -> Failure:
    problem = f"the request makes {count} rows or more, expected at most max_fan_out={most}"
    return Failure("INVALID_ARG", problem)
