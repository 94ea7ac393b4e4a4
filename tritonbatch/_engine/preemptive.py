"""The preemptive policy: a queue of its own, and a worker thread that computes in time slices."""

import itertools
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from .._plan.queue import Entry, Queue
from .._tensors.arrays import size_of
from .loop import Engine
from .records import Call, Outcome, Request, Rows, failures

_WINDOW_ROWS = 256  # The worker looks this far into the queue for rows of like size.
_CLOSE_SECONDS = 10.0  # Unloading waits this long for the call that is running.
_UNLOADING = "the model is being unloaded"


@dataclass(eq=False)
class _Queued(Entry[Request]):
    """A request's place in the queue, with its rows that wait for their turn."""

    unprepared: deque[Rows] = field(default_factory=deque)
    ready: deque[Rows] = field(default_factory=deque)


class Preemptive:
    def __init__(self, engine: Engine) -> None:
        assert engine.server.send
        self._engine = engine
        self._send = engine.server.send
        options = self._options = engine.signature.options
        self._queue: Queue[_Queued] = Queue(
            options.max_queue_rows,
            options.max_queue_bytes,
            options.max_wait_ms / 1000,
            time.monotonic,
        )
        self._entries: dict[Request, _Queued] = {}
        self._window = max(_WINDOW_ROWS, 2 * engine.planner.max_rows)
        self._changed = threading.Condition()  # It guards the queue and the entries.
        self._closed = False
        self._worker = threading.Thread(target=self._work, name="tritonbatch", daemon=True)
        self._worker.start()

    def submit(self, requests: list[Request]) -> None:
        """Checks the requests on the caller's thread, and queues the good ones."""
        try:
            admitted = self._engine.admit(requests, self)
            with self._changed:
                refusals = [outcome for rows in admitted for outcome in self._enqueue(rows)]
                self._changed.notify()
        except BaseException:
            self._engine.log.error(f"a bug in tritonbatch\n{traceback.format_exc()}")
            refusals = failures(requests, "INTERNAL", "a bug in tritonbatch; see the server's log")
        self._engine.assembler.collect(refusals, self.respond)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._worker.join(_CLOSE_SECONDS)
        self._fail_all("UNAVAILABLE", _UNLOADING)

    def _enqueue(self, rows: Rows) -> list[Outcome]:
        """Returns the refusals that follow: of this request, or of less urgent ones."""
        request, config, options = rows.request, self._engine.signature.config, self._options
        if self._closed:
            return failures([request], "UNAVAILABLE", _UNLOADING)
        rows.level = rows.level or config.default_level
        size, timeout = size_of(rows.inputs.values()), config.timeout(rows.level, request.timeout)
        if rows.count > options.max_queue_rows or size > options.max_queue_bytes:
            got = f"got {rows.count} rows of {size} bytes in all"
            return failures([request], "INVALID_ARG", f"{got}, expected at most {self._limits()}")
        entry = self._entries[request] = _Queued(request, rows.level, rows.count, size, timeout)
        (entry.unprepared if rows.stages_left else entry.ready).append(rows)
        if shed := [each.item for each in self._queue.add(entry)]:
            return failures(shed, "UNAVAILABLE", f"the queue is full ({self._limits()})")
        return []

    def _limits(self) -> str:
        options = self._options
        return f"max_queue_rows={options.max_queue_rows}, max_queue_bytes={options.max_queue_bytes}"

    def _fail_all(self, code: str, message: str) -> None:
        with self._changed:
            held = list(self._entries)
        self._engine.assembler.collect(failures(held, code, message), self.respond)

    def _work(self) -> None:
        while not self._closed:
            try:
                self._engine.run(self)
            except BaseException:
                self._engine.log.error(f"the worker failed\n{traceback.format_exc()}")
                self._fail_all("INTERNAL", "the worker failed; see the server's log")
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)

    def respond(self, response: Outcome) -> None:
        with self._changed:
            if entry := self._entries.pop(response.request, None):
                self._queue.remove(entry)
        self._send(response)

    def take_back(self, rows: list[Rows]) -> None:
        with self._changed:
            for each in rows:
                if not each.stages_left and (entry := self._entries.get(each.request)):
                    entry.ready.append(each)
            self._put_back([each for each in rows if each.stages_left])

    def _put_back(self, rows: list[Rows]) -> None:
        """Returns rows to the front of their requests' entries, in the same order."""
        for each in reversed(rows):
            if entry := self._entries.get(each.request):
                (entry.unprepared if each.stages_left else entry.ready).appendleft(each)

    def next_call(self) -> Call | None:
        with self._changed:
            expired = [entry.item for entry in self._queue.expire()]
        outcomes = failures(expired, "UNAVAILABLE", "the request's timeout expired in the queue")
        self._engine.assembler.collect(outcomes, self.respond)
        with self._changed:
            if self._closed or not self._queue:
                return None
            started = time.perf_counter()
            entries = list(itertools.islice(self._queue.turn(), self._window))
            ready = self._front(entry.ready for entry in entries)
            call = self._preparation(entries, ready) or self._slice(ready)
            for rows in call.rows:
                self._entries[rows.request].started = True
            self._engine.stats.stage_seconds["plan"] += time.perf_counter() - started
            return call

    def _front(self, queues: Iterable[deque[Rows]]) -> list[Rows]:
        """Takes one window of rows from the front of the queues."""
        window, room = [], self._window
        for waiting in queues:
            while waiting and room:
                rows = waiting.popleft()
                if rows.count > room:
                    waiting.appendleft(rows.cut(room, rows.count))
                    rows = rows.cut(0, room)
                window.append(rows)
                room -= rows.count
        return window

    def _preparation(self, entries: list[_Queued], ready: list[Rows]) -> Call | None:
        """Prepares rows until a full call of them is ready, or the budget is used up."""
        engine = self._engine
        if not engine.signature.prepared or sum(r.count for r in ready) >= engine.planner.max_rows:
            return None
        heads = [entry.unprepared[0].stages_left for entry in entries if entry.unprepared]
        if not heads:
            return None
        stage = min(heads)
        queues = (entry.unprepared for entry in entries if entry.unprepared)
        waiting = deque(self._front(each for each in queues if each[0].stages_left == stage))
        taken = engine.preparation.take(waiting, sum(r.row_bytes * r.count for r in ready))
        self._put_back([*waiting, *(ready if taken else ())])
        return Call(taken) if taken else None

    def _slice(self, window: list[Rows]) -> Call:
        """Plans the window, and takes the call that holds its oldest row."""
        group = window[0].group
        alike = [rows for rows in window if rows.group == group]
        plan = self._engine.planner.slices(alike, group.layout.geometry)
        chosen = {alike[index]: (first, end) for index, first, end in zip(*plan[0], strict=True)}
        rest = []
        for rows in window:
            first, end = chosen.get(rows, (0, 0))
            rest += [rows.cut(a, b) for a, b in ((0, first), (end, rows.count)) if a < b]
        self._put_back(rest)
        return self._engine.measure([rows.cut(*span) for rows, span in chosen.items()])
