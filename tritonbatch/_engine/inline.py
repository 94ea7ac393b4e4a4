"""The default policy: finishes a list of requests on the caller's thread, most urgent first."""

import contextlib
import math
import time
import traceback
from collections import defaultdict, deque

from .loop import Engine
from .records import Call, Group, Outcome, Request, Rows, failures

_SEND_SECONDS = 300e-6  # An early response takes a round trip to the server.
_EARLY_SHARE = 0.02  # Early responses may delay requests of the same level by this share.
_JOIN_SHARE = 0.1  # Less urgent rows may join a call if they lengthen it by at most this share.
_JOIN_CANDIDATES = 32


def run_inline(engine: Engine, requests: list[Request]) -> dict[Request, Outcome]:
    """Answers every request. Returns the responses that were not sent early."""
    policy = _Inline(engine)
    try:
        policy.start(engine.admit(requests, policy.respond))
        engine.run(policy)
    except BaseException:
        with contextlib.suppress(Exception):
            engine.log.error(f"a bug in tritonbatch\n{traceback.format_exc()}")
        outcomes = failures(requests, "INTERNAL", "a bug in tritonbatch; see the server's log")
        engine.assembler.collect(outcomes, policy.respond)
    return policy.responses


class _Inline:
    def __init__(self, engine: Engine) -> None:
        self.responses: dict[Request, Outcome] = {}
        self._engine = engine
        self._config = engine.signature.config
        # Both map a level to its rows, and hold no level without any.
        self._unprepared: dict[int, deque[Rows]] = defaultdict(deque)
        self._ready: dict[int, list[Rows]] = defaultdict(list)
        self._ready_bytes = 0
        self._planned: deque[Call] = deque()
        self._deadlines: dict[Request, float] = {}  # Of the requests that have not started.
        self._calls = 0
        self._last_level = math.inf

    def start(self, admitted: list[Rows]) -> None:
        """Gives each request without a level the one that Triton's order of the list implies.

        Without the batch strategy, a request with only the native priority looks like one with
        none. But Triton sorts the list, so it is at least as urgent as every request behind it.
        """
        behind = self._config.default_level
        for rows in reversed(admitted) if self._config.levels else ():
            rows.level = rows.level or behind
            behind = min(behind, rows.level)
        configured = any(self._config.timeouts.values())
        for rows in admitted:
            if configured or rows.request.timeout:
                timeout = self._config.timeout(rows.level, rows.request.timeout)
                self._deadlines[rows.request] = rows.request.arrived + (timeout or math.inf)
        self.take_back(admitted)

    def respond(self, response: Outcome) -> None:
        if self._engine.signature.streams and self._engine.server.send:
            self._engine.server.send(response)
        else:
            self.responses[response.request] = response

    def take_back(self, rows: list[Rows]) -> None:
        for each in rows:
            if not each.stages_left:
                self._ready[each.level].append(each)
                self._ready_bytes += each.row_bytes * each.count
        if self._engine.signature.prepared:
            # Rows that are part of the way go first, so that few rows are held half prepared.
            for each in reversed(rows):
                if each.stages_left:
                    self._unprepared[each.level].appendleft(each)

    def next_call(self, paused: Call | None) -> Call | None:
        if self._planned:
            level = self._planned[0].level
        elif self._ready or self._unprepared:
            level = min([*self._ready, *self._unprepared])
        else:
            return None
        if self._engine.server.send and self._config.levels > 1:
            self._respond_early(level)
        if not self._planned:
            if rows := self._rows_to_prepare(level):
                return self._without_expired(Call(rows, None, level))
            self._plan(level)
        call = self._planned.popleft()
        call.following = self._planned[0] if self._planned else None
        more = self._planned or self._ready or self._unprepared
        call.is_last = self._engine.server.copies_outputs and not more
        self._calls, self._last_level = self._calls + 1, level
        return self._without_expired(call)

    def _without_expired(self, call: Call) -> Call:
        """Fails the requests whose first call this is, if their time to wait has run out."""
        if self._deadlines:
            now = time.monotonic()
            due = (rows.request for rows in call.rows)
            expired = [each for each in due if self._deadlines.pop(each, math.inf) <= now]
            self._engine.assembler.collect(self._engine.timed_out(expired), self.respond)
        return call

    def _rows_to_prepare(self, level: int) -> list[Rows]:
        if level not in self._unprepared:
            return []
        rows = self._engine.preparation.take(self._unprepared[level], self._ready_bytes)
        if not self._unprepared[level]:
            del self._unprepared[level]
        return rows

    def _plan(self, level: int) -> None:
        """Plans all the rows of this level that are ready, in the order of their requests."""
        started = time.perf_counter()
        rows, self._ready_bytes = self._ready.pop(level), 0
        groups = _by_group(rows)
        calls = [call for group in groups for call in self._cut(group)]
        if len(groups) > 1:
            position = {each.request: index for index, each in enumerate(rows)}
            calls.sort(key=lambda call: position[call.rows[0].request])
        if self._ready:
            calls[-1] = self._topped_up(calls[-1])
        self._planned.extend(calls)
        self._engine.stats.stage_seconds["plan"] += time.perf_counter() - started

    def _cut(self, rows: list[Rows]) -> list[Call]:
        engine = self._engine
        whole = engine.measure(rows)
        plan = engine.planner.plan(rows, rows[0].group.layout.geometry, whole.load)
        if plan is None:
            return [whole]
        spans = (zip(*call, strict=True) for call in plan)
        return [engine.measure([rows[i].cut(a, b) for i, a, b in each]) for each in spans]

    def _topped_up(self, call: Call) -> Call:
        """The call, with those less urgent rows that hardly delay it."""
        alone = self._seconds(call)
        if alone == math.inf:
            return call
        limit = alone * (1 + _JOIN_SHARE) + _SEND_SECONDS
        group = call.rows[0].group
        waiting = (rows for level in sorted(self._ready) for rows in self._ready[level])
        alike = [rows for rows in waiting if rows.group == group]
        for joining in (alike, *([rows] for rows in alike[:_JOIN_CANDIDATES])):
            larger = self._engine.measure(call.rows + joining)
            if self._seconds(larger) <= limit:
                call = larger
                if joining is alike:
                    break
        joined = set(call.rows)
        for level in list(self._ready):
            self._ready[level] = [rows for rows in self._ready[level] if rows not in joined]
            if not self._ready[level]:
                del self._ready[level]
        return call

    def _seconds(self, call: Call) -> float:
        assert call.load
        return self._engine.planner.seconds(call.load) or math.inf

    def _respond_early(self, next_level: int) -> None:
        """Sends the finished responses if they should not wait for the calls to come."""
        if self._last_level >= next_level:
            if self._calls != 1 or not self.responses:
                return
            # The first call held the head of the list, which may have a native priority.
            remaining = sum(map(self._seconds, self._planned))
            if _SEND_SECONDS * len(self.responses) > _EARLY_SHARE * remaining:
                return
        assert self._engine.server.send
        for request in list(self.responses):
            self._engine.server.send(self.responses.pop(request))


def _by_group(rows: list[Rows]) -> list[list[Rows]]:
    first = rows[0].group
    if all(each.group is first for each in rows):
        return [rows]
    groups: dict[Group, list[Rows]] = defaultdict(list)
    for each in rows:
        groups[each.group].append(each)
    return list(groups.values())
