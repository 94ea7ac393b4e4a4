"""Turns outcomes into responses. It alone decides that a request is finished.

A request is open from its arrival until it leaves `_rows_left`, which it can do only once. Whoever
takes it out responds, and any later outcome for it is dropped.
"""

import threading
from collections.abc import Callable, Iterable, Sequence

from .._errors import Failure
from .records import Outcome, Request, Rows
from .responses import Part, ResponseBuilder
from .stats import Stats


class Assembler:
    def __init__(
        self,
        builder: ResponseBuilder,
        max_fan_out: int,
        stats: Stats,
        on_close: Callable[[Outcome], None] | None,
    ) -> None:
        self._on_close = on_close
        self._builder = builder
        self._max_fan_out = max_fan_out
        self._stats = stats
        self._rows_left: dict[Request, int] = {}
        self._parts: dict[Request, list[Part]] = {}
        self._rows_made: dict[Request, int] = {}  # By fan-out.
        self._closing = threading.Lock()

    def open(self, requests: list[Request]) -> None:
        """Until it has been checked, a request counts as one row."""
        self._rows_left.update(dict.fromkeys(requests, 1))

    def still_open(self, rows: list[Rows]) -> list[Rows]:
        return [each for each in rows if each.request in self._rows_left]

    def ask(self, requests: list[Request], question: Callable[[Request], bool]) -> list[Request]:
        """The open requests for which the server says yes. None of them can be answered meanwhile,
        because a question about an answered request would crash the server."""
        with self._closing:
            return [each for each in requests if each in self._rows_left and question(each)]

    def collect(
        self, outcomes: Iterable[Outcome], respond: Callable[[Outcome], None]
    ) -> list[Rows]:
        """Responds to the requests that these outcomes finish. Returns the rows still to do."""
        unfinished: list[Rows] = []
        for outcome in outcomes:
            is_response = outcome.error or (outcome.outputs is not None and not outcome.rows)
            response = outcome if is_response else self._count(outcome)
            if response and response.final:
                self._close(response, respond)
                continue
            if response:
                respond(response)
            unfinished += outcome.next_rows
        return self.still_open(unfinished)

    def _count(self, outcome: Outcome) -> Outcome | None:
        """Takes account of rows that went well. Returns the response, if it is due now."""
        request, rows, outputs = outcome.request, outcome.rows, outcome.outputs
        is_last = rows and self._rows_left.get(request) == rows.count and not outcome.next_rows
        is_whole = is_last and outputs is not None and request not in self._parts
        if is_whole and self._builder.sends_as_split:
            outcome.rows = None  # This is the usual case: one call has answered all of a request.
            return outcome
        with self._closing:
            if request not in self._rows_left:
                return None
            left = self._rows_left[request] - (rows.count if rows else 1)
            for each in outcome.next_rows:
                left += each.count
            self._rows_left[request] = left
            if rows and outputs is not None:
                part = Part(
                    rows.place, rows.step, rows.count, rows.group.layout, rows.context, outputs
                )
                self._parts.setdefault(request, []).append(part)
            elif rows and (refusal := self._beyond_fan_out(rows, outcome.next_rows)):
                return refusal
            parts = self._parts.get(request, [])
            if self._builder.streams:
                self._parts.pop(request, None)
        if left and not (parts and self._builder.streams):
            return None
        response = self._builder.build(request, parts)
        response.final = not left or response.error is not None
        return response

    def _beyond_fan_out(self, rows: Rows, made: Sequence[Rows]) -> Outcome | None:
        if not made or len(made[0].place) == len(rows.place):
            return None
        replaced = rows.count if len(rows.place) > 1 else 0
        total = self._rows_made.get(rows.request, 0) + sum(each.count for each in made) - replaced
        self._rows_made[rows.request] = total
        if total <= self._max_fan_out:
            return None
        problem = f"the request makes {total} rows or more, expected at most max_fan_out="
        return Outcome(rows.request, error=Failure("INVALID_ARG", f"{problem}{self._max_fan_out}"))

    def _close(self, response: Outcome, respond: Callable[[Outcome], None]) -> None:
        with self._closing:
            if self._rows_left.pop(response.request, None) is None:
                return
            self._parts.pop(response.request, None)
            self._rows_made.pop(response.request, None)
        if self._on_close:
            self._on_close(response)
        if response.error:
            self._stats.refusals[response.error.code] += 1
            self._stats.wrong_outputs += response.error.is_wrong_output
        respond(response)
