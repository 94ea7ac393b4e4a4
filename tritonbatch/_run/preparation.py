"""Decoders and the input hook: turns raw rows into the rows that are planned and padded."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import OutputError, RequestError, RowCountError
from .._spec.signature import Signature
from .admission import count_rows
from .copies import own
from .decoding import decode_column
from .hooks import Hooks, with_parameters
from .isolation import Isolator
from .job import Group, Job, Piece
from .shaping import RowShaper


class Preparation:
    def __init__(self, signature: Signature, hooks: Hooks, isolator: Isolator) -> None:
        self._signature = signature
        self._hooks = hooks
        self._isolator = isolator
        self._decoders = {
            name: each.decode for name, each in signature.inputs.items() if each.decode
        }
        self._shaper = RowShaper(signature, hooks)

    def prepare(self, pieces: list[Piece]) -> list[Piece]:
        """One piece for each row of the requests that survive."""
        groups: dict[Any, list[Piece]] = {}
        for piece in pieces:
            job = piece.job
            if self._hooks.read:
                self._isolator.alone("the input function", job, self._read)
            elif self._shaper.clients_own:
                self._complete(job)
            if job.error is None:
                raw = Piece(
                    job, job.inputs, job.rows, (), piece.group, 0, [{} for _ in range(job.rows)]
                )
                groups.setdefault((piece.group, frozenset(job.inputs)), []).append(raw)
        prepared: list[Piece] = []
        for group in groups.values():
            for name in self._decoders.keys() & group[0].inputs.keys():
                group = self._decode(name, group)
            if group:
                self._isolator.together(
                    "preprocess", group, lambda some: prepared.extend(self._rows(some))
                )
        order = {piece.job: index for index, piece in enumerate(pieces)}
        live = (piece for piece in prepared if piece.job.error is None)
        return sorted(live, key=lambda piece: (order[piece.job], piece.start))

    def _complete(self, job: Job) -> None:
        """Where there is no config, the declarations say which inputs a request needs."""
        for name, declared in self._signature.inputs.items():
            if name not in job.inputs and declared.default is None:
                job.fail("INVALID_ARG", f"input '{name}' is missing; got {list(job.inputs)!r:.200}")
            job.inputs.setdefault(name, [declared.default] * job.rows)

    def _read(self, job: Job) -> None:
        if self._hooks.read:
            inputs = own(dict(self._hooks.read(with_parameters(job.inputs, job.parameters))))
            verdict = count_rows(inputs)
            if isinstance(verdict, str) or not verdict[0]:
                raise RequestError(
                    verdict if isinstance(verdict, str) else "the request has no rows"
                )
            job.inputs, job.sent_rows, job.rows = inputs, job.rows, verdict[0]

    def _decode(self, name: str, pieces: list[Piece]) -> list[Piece]:
        decoded: list[Piece] = []
        retry = self._isolator.max_retries > 0

        def work(some: list[Piece]) -> None:
            decoded.extend(decode_column(name, self._decoders[name], some, retry))

        if pieces:
            self._isolator.together(f"the decoder of '{name}'", pieces, work)
        return [piece for piece in decoded if piece.job.error is None]

    def _rows(self, pieces: list[Piece]) -> list[Piece]:
        columns: Mapping[str, Any] = {
            name: [row for piece in pieces for row in _each_row(piece.inputs[name])]
            for name in pieces[0].inputs
        }
        contexts = [context for piece in pieces for context in piece.context or ()]
        if self._hooks.preprocess:
            contexts = list(map(own, contexts))
            columns = self._preprocess(columns, contexts, pieces[0].group)
            contexts = list(map(own, contexts))
        rows: list[Piece] = []
        first = 0
        for piece in pieces:
            for row in range(piece.rows):
                number = piece.start + row
                try:
                    values = {name: column[first + row] for name, column in columns.items()}
                    rows.append(self._shaper.piece(piece, number, values, contexts[first + row]))
                except RequestError as error:
                    piece.job.fail("INVALID_ARG", f"row {number}: {error}")
                except OutputError as error:
                    piece.job.fail("INTERNAL", f"row {number}: {error}")
            first += piece.rows
        return rows

    def _preprocess(
        self, columns: Mapping[str, list[Any]], contexts: list[dict[str, Any]], group: Group
    ) -> Mapping[str, Any]:
        plain = {
            name: [self._plain(name, row) for row in column] for name, column in columns.items()
        }
        rows = with_parameters(plain, group.parameter_values())
        rows.context = contexts
        made = self._hooks.preprocess(rows) if self._hooks.preprocess else rows
        if not isinstance(made, Mapping) or not made:
            raise OutputError(f"preprocess returned {type(made).__name__}, expected a dict of rows")
        for name, column in made.items():
            sized = isinstance(column, list | tuple) or getattr(column, "ndim", 0) > 0
            if not sized or len(column) != len(contexts):
                found = f"{len(column)} rows" if sized else f"a {type(column).__name__}"
                raise RowCountError(
                    f"preprocess returned {found} for '{name}', expected {len(contexts)} rows"
                )
        known = made.keys() | columns.keys()
        for name in self._signature.inputs.keys() - known:
            raise OutputError(f"input '{name}' is declared, but preprocess returned {list(made)}")
        return {name: _each_row(column) for name, column in made.items()}

    def _plain(self, name: str, row: Any) -> Any:
        """A copy of a row, as a hook gets it: a BYTES row of one element is that element."""
        row = own(row)
        if not isinstance(row, np.ndarray):
            return row
        tensor = None if self._hooks.read else self._signature.config.inputs.get(name)
        if row.dtype.kind == "O" and (row.ndim == 0 or (tensor and tensor.dims == (1,))):
            return row.item()
        return row


def _each_row(column: Any) -> Sequence[Any]:
    if isinstance(column, np.ndarray):
        return [column[row, ...] for row in range(len(column))]  # arrays even at rank 0
    return list(column)
