"""The preemptive policy: a queue of its own, and a worker thread that serves it by priority."""

import contextlib
import dataclasses
import itertools
import math
import threading
import time
import traceback
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from .._current import current
from .._plan.pauses import Pauses
from .._plan.queue import Queue
from .._tensors.arrays import size_of
from .choice import Chooser, Queued
from .loop import Engine
from .records import Call, Outcome, Request, Rows, failures

_CLOSE_SECONDS = 10.0  # Unloading waits this long for the call that is running.
_UNLOADING = "the model is being unloaded"
# A call may be paused for this share of max_wait_ms before it must get half of the time.
_ALLOWANCE_SHARE = 0.25
_HEAD_START_SECONDS = 0.01  # A call that has its turn by age first runs this long.


class Preemptive:
    def __init__(self, engine: Engine) -> None:
        assert engine.server.send
        self._engine = engine
        self._send = engine.server.send
        options = self._options = engine.signature.options
        limits = (options.max_queue_rows, options.max_queue_bytes, options.max_wait_ms / 1000)
        self._queue: Queue[Queued] = Queue(*limits, time.monotonic)
        self._entries: dict[Request, Queued] = {}
        self._chooser = Chooser(engine, self._entries)
        self._changed = threading.Condition()  # It guards the queue and the entries.
        self._closed = False
        self._stages_in_turn = 0
        # Work that interrupts a call runs on a thread for that call's level. It so starts with
        # fresh autograd, autocast and context settings, and leaves those of the paused call alone.
        self._threads: dict[int, ThreadPoolExecutor] = defaultdict(lambda: ThreadPoolExecutor(1))
        self._worker = threading.Thread(target=self._work, name="tritonbatch", daemon=True)
        self._worker.start()

    def submit(self, requests: list[Request]) -> None:
        """Checks the requests on the caller's thread, and queues the good ones."""
        try:
            admitted = self._engine.admit(requests, self._send)
            with self._changed:
                refusals = []
                for request, rows in itertools.groupby(admitted, lambda rows: rows.request):
                    refusals += self._enqueue(request, list(rows))
                self._changed.notify()
        except BaseException:
            self._log_bug()
            refusals = failures(requests, "INTERNAL", "a bug in tritonbatch; see the server's log")
        self._engine.assembler.collect(refusals, self._release)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._worker.join(_CLOSE_SECONDS)
        self._fail_all("UNAVAILABLE", _UNLOADING)
        for thread in list(self._threads.values()):
            thread.shutdown(wait=False)

    def _enqueue(self, request: Request, rows: list[Rows]) -> list[Outcome]:
        """Returns the refusals that follow: of this request, or of less urgent ones."""
        config, options = self._engine.signature.config, self._options
        if self._closed:
            return failures([request], "UNAVAILABLE", _UNLOADING)
        level, count = rows[0].level or config.default_level, 0
        for each in rows:
            each.level, count = level, count + each.count
        size, timeout = size_of(request.inputs.values()), config.timeout(level, request.timeout)
        if count > options.max_queue_rows or size > options.max_queue_bytes:
            got = f"got {count} rows of {size} bytes in all"
            return failures([request], "INVALID_ARG", f"{got}, expected at most {self._limits()}")
        entry = self._entries[request] = Queued(
            request, level, count, size, timeout, request.arrived
        )
        self._chooser.put_back(rows)
        if shed := [each.item for each in self._queue.add(entry)]:
            return failures(shed, "UNAVAILABLE", f"the queue is full ({self._limits()})")
        return []

    def _limits(self) -> str:
        options = self._options
        return f"max_queue_rows={options.max_queue_rows}, max_queue_bytes={options.max_queue_bytes}"

    def _work(self) -> None:
        while not self._closed:
            self._run(None)
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._closed)

    def _run(self, paused: Call | None) -> None:
        try:
            self._engine.run(self, paused)
        except BaseException:
            self._log_bug()
            self._fail_all("INTERNAL", "the worker failed; see the server's log")

    def _log_bug(self) -> None:
        with contextlib.suppress(Exception):
            self._engine.log.error(f"a bug in tritonbatch\n{traceback.format_exc()}")

    def _fail_all(self, code: str, message: str) -> None:
        with self._changed:
            held = list(self._entries)
        self._engine.assembler.collect(failures(held, code, message), self._release)

    def _release(self, response: Outcome) -> None:
        with self._changed:
            if response.final and (entry := self._entries.pop(response.request, None)):
                self._queue.remove(entry)
        self._send(response)

    def respond(self, response: Outcome) -> None:
        self._release(response)
        if (call := current.call) and call.pauses:
            call.pauses.between_stages()

    def take_back(self, rows: list[Rows]) -> None:
        with self._changed:
            self._chooser.take_back(rows)

    def next_call(self, paused: Call | None) -> Call | None:
        with self._changed:
            expired = [entry.item for entry in self._queue.expire()]
        self._engine.assembler.collect(self._engine.timed_out(expired), self._release)
        with self._changed:
            limit = paused.level if paused else math.inf
            if self._closed or self._queue.most_urgent >= limit:
                return None
            if paused and paused.pauses and not paused.pauses.may_last():
                return None
            started = time.perf_counter()
            lines = (self._queue.of_level(each) for each in self._queue.levels() if each < limit)
            call = self._chooser.choose(self._queue.turn(limit), lines, paused)
            self._engine.stats.stage_seconds["plan"] += time.perf_counter() - started
            if call:
                self._count_turn(call)
            if call and call.load and call.level > 1:
                call.pauses = self._pauses(call)
            return call

    def _count_turn(self, call: Call) -> None:
        """The stages that prepare urgent rows share one turn with the call that follows them."""
        prepares_urgent_rows = not call.load and call.level == self._queue.most_urgent
        if prepares_urgent_rows and self._stages_in_turn < len(self._engine.preparation.stages):
            self._stages_in_turn += 1
            self._queue.extend_turn()
        else:
            self._stages_in_turn = 0

    def _pauses(self, call: Call) -> Pauses:
        queue, level, device = self._queue, call.level, self._engine.device
        # This copy stands for the paused call. The call itself would be in a cycle with its pauses.
        outline = Call([], call.load, level, call.paused)

        def run_urgent_work(pauses: Pauses) -> None:
            paused = dataclasses.replace(outline, pauses=pauses)
            self._threads[level].submit(self._run, paused).result()

        allowance = _ALLOWANCE_SHARE * self._options.max_wait_ms / 1000
        has_turn_by_age = queue.most_urgent < level
        pauses = Pauses(
            -_HEAD_START_SECONDS if has_turn_by_age else allowance,
            lambda: queue.most_urgent < level,
            run_urgent_work,
            device.pacer(),
        )
        # Urgent rows will join the next step of a model that takes steps, which is soon enough.
        pauses.in_own_stages = not (has_turn_by_age or self._options.until)
        return pauses
