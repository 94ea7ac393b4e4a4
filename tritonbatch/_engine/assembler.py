"""Turns outcomes into replies. It alone decides that a request is finished.

A request is open from its arrival until it leaves `_rows_left`, which it can do only once. Whoever
takes it out responds, and any later outcome for it is dropped.
"""

import threading
import time
from collections.abc import Iterable

from .._errors import Failure
from .._schedule.records import Failed, Request, Rows
from .fan_out import too_many_rows
from .records import Computed, HostCapabilities, Outcome, Prepared, Reply, Respond, Streamed
from .responses import Part, ResponseBuilder
from .stats import Stats
from .stepping import Ordering


class Assembler:
    """
    Attributes:
        failures: How many requests have failed. Each may have left rows with the scheduler.
    """

    def __init__(
        self,
        builder: ResponseBuilder,
        host: HostCapabilities,
        max_fan_out: int,
        stats: Stats,
        sequences: Ordering | None,
    ) -> None:
        self.failures = 0
        self._builder, self._host, self._stats, self._sequences = builder, host, stats, sequences
        self._max_fan_out = max_fan_out
        self._rows_left: dict[Request, int] = {}
        self._parts: dict[Request, list[Part]] = {}
        self._rows_made: dict[Request, int] = {}  # By fan-out.
        self._lock = threading.Lock()

    def open(self, requests: list[Request]) -> None:
        self._rows_left.update(dict.fromkeys(requests, 0))

    def expect(self, rows: list[Rows]) -> list[Rows]:
        """Takes account of the rows that were admitted, and returns those of open requests."""
        with self._lock:
            left = self._rows_left
            rows = [each for each in rows if each.request in left]
            for each in rows:
                left[each.request] += each.count
        return rows

    def open_requests(self) -> list[Request]:
        return list(self._rows_left)

    def rows_left(self, request: Request) -> int:
        return self._rows_left.get(request, 0)

    def still_open(self, rows: list[Rows]) -> list[Rows]:
        return [each for each in rows if each.request in self._rows_left]

    def ask_if_cancelled(self, requests: list[Request]) -> list[Request]:
        """None of the requests can be answered meanwhile, because a question about an answered
        request would crash the server."""
        assert self._host.is_cancelled
        with self._lock:
            return [r for r in requests if r in self._rows_left and self._host.is_cancelled(r)]

    def collect(self, outcomes: Iterable[Outcome], respond: Respond) -> list[Rows]:
        """Responds to the requests that these outcomes finish. Returns the rows still to do."""
        unfinished: list[Rows] = []
        for outcome in outcomes:
            if isinstance(outcome, Computed):
                self._add_outputs(outcome, respond)
            elif isinstance(outcome, Failed):
                self.finish({outcome.request: outcome.failure}, respond)
            elif isinstance(outcome, Prepared):
                self._replace_rows(outcome, respond)
                unfinished += outcome.made
            elif isinstance(outcome, Streamed):
                self._stream(outcome, respond)
            else:
                unfinished += outcome.rows
        return self.still_open(unfinished) if unfinished else unfinished

    def finish(self, replies: dict[Request, Reply], respond: Respond) -> None:
        """Gives each request that is still open its final reply."""
        with self._lock:
            take_out = self._rows_left.pop
            if None in (taken := [take_out(request, None) for request in replies]):
                pairs = zip(replies.items(), taken, strict=True)
                replies = dict(item for item, left in pairs if left is not None)
            for request in replies if self._parts or self._rows_made else ():
                self._parts.pop(request, None)
                self._rows_made.pop(request, None)
            for failure in [each for each in replies.values() if isinstance(each, Failure)]:
                self.failures += 1
                self._stats.count_failure(failure)
        if self._sequences:
            self._sequences.settle(replies)
        respond(replies)

    def _add_outputs(self, computed: Computed, respond: Respond) -> None:
        rows, left = computed.rows, self._rows_left
        requests = [each.request for each in rows]
        is_plain = self._builder.sends_as_split and self._parts.keys().isdisjoint(requests)
        replies: dict[Request, Reply]
        # This is the usual case: one call has answered all of each request.
        if is_plain and list(map(left.get, requests)) == [each.count for each in rows]:
            replies = dict(zip(requests, computed.outputs))  # noqa: B905 (strict= is slow)
        else:
            whole: dict[Rows, list[Part]] = {}
            with self._lock:
                for each, outputs in zip(rows, computed.outputs, strict=True):
                    if (request := each.request) in left:
                        self._parts.setdefault(request, []).append(Part.of(each, outputs))
                        left[request] -= each.count
                        if not left[request]:
                            whole[each] = self._parts[request]
            rows = list(whole)
            replies = {r.request: self._builder.build(r.request, whole[r]) for r in rows}
        self._stats.latencies.add_ages(rows, time.monotonic())
        self.finish(replies, respond)

    def _replace_rows(self, prepared: Prepared, respond: Respond) -> None:
        rows, made = prepared
        request, count = rows.request, sum(each.count for each in made)
        with self._lock:
            if request not in self._rows_left:
                return
            left = self._rows_left[request] = self._rows_left[request] + count - rows.count
            total = 0
            if made and len(made[0].row_path) > len(rows.row_path):
                replaced = rows.count if len(rows.row_path) > 1 else 0
                total = self._rows_made[request] = (
                    self._rows_made.get(request, 0) + count - replaced
                )
            parts = self._parts.get(request, [])
        if total > self._max_fan_out:
            self.finish({request: too_many_rows(total, self._max_fan_out)}, respond)
        elif not left:
            self.finish({request: self._builder.build(request, parts)}, respond)

    def _stream(self, streamed: Streamed, respond: Respond) -> None:
        request = streamed.rows.request
        reply = self._builder.build(request, [Part.of(*streamed)])
        if isinstance(reply, Failure):
            self.finish({request: reply}, respond)
        elif self._host.send:
            with self._lock:  # Nothing may follow a final reply, which another thread may send.
                if request in self._rows_left:
                    self._host.send(request, reply, False)
