"""Turns outcomes into responses. It alone decides that a request is finished.

A request is open from its arrival until it leaves `_rows_left`, which it can do only once. Whoever
takes it out responds, and any later outcome for it is dropped.
"""

import threading
from collections.abc import Callable, Iterable

from .records import Outcome, Request, Rows
from .responses import Part
from .stats import Stats


class Assembler:
    def __init__(self, build: Callable[[Request, list[Part]], Outcome], stats: Stats) -> None:
        self._build = build
        self._stats = stats
        self._rows_left: dict[Request, int] = {}
        self._parts: dict[Request, list[Part]] = {}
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
            request, rows = outcome.request, outcome.rows
            if outcome.error:
                self._close(outcome, respond)
                continue
            with self._closing:
                if request not in self._rows_left:
                    continue
                left = self._rows_left[request] - (rows.count if rows else 1)
                for each in outcome.next_rows:
                    left += each.count
                self._rows_left[request] = left
                if rows and outcome.outputs is not None:
                    part = (rows.place, rows.group.layout, outcome.outputs)
                    self._parts.setdefault(request, []).append(part)
            unfinished += outcome.next_rows
            if not left:
                self._close(self._build(request, self._parts.get(request, [])), respond)
        return self.still_open(unfinished)

    def _close(self, response: Outcome, respond: Callable[[Outcome], None]) -> None:
        with self._closing:
            if self._rows_left.pop(response.request, None) is None:
                return
            self._parts.pop(response.request, None)
        if response.error:
            self._stats.refusals[response.error.code] += 1
            self._stats.wrong_outputs += response.error.is_wrong_output
        respond(response)
