"""The preemptive driver: takes requests at any time, and serves them on threads of its own.

One worker runs the hooks and `predict`. Other threads decode files beside it, and run more urgent
calls while one of its calls is paused.
"""

import functools
import itertools
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import replace

from .._errors import Failure
from .._schedule.backlog import Backlog
from .._schedule.pauses import Pauses, running
from .._schedule.records import Call, Paused, Request, Rows, StageCall
from .._tensors.arrays import size_of
from .._tensors.threads import limit_threads
from .engine import Engine
from .loop import Choose, Loop
from .records import Outcome, Reply, failures

_CLOSE_SECONDS = 10.0  # Unloading waits this long for the call that is running.
_UNLOADING = "the model is being unloaded"
_HEAD_START_SECONDS = 0.01  # A call that has its turn by age first runs this long.
_MOST_THREADS = 4  # Of each kind. Further levels share the last that decodes, and pause no more.
_BLOCKED_SECONDS = 2.0  # An urgent call that computes nothing for so long waits for the paused one.


class Preemptive:
    def __init__(self, engine: Engine) -> None:
        assert engine.host.send
        self._engine = engine
        self._send = engine.host.send
        options = self._options = engine.signature.options
        self._loop = Loop(engine, True, self._wake)
        self._scheduler = self._loop.scheduler
        self._changed = threading.Condition(self._scheduler.lock)  # It guards the backlog too.
        self._emptied = threading.Condition(self._scheduler.lock)
        self._changes = self._replies_on_their_way = 0
        self._backlog: Backlog[Request] = Backlog(
            options.max_queue_rows, options.max_queue_bytes, engine.assembler.rows_left
        )
        self._limits = (
            f"max_queue_rows={options.max_queue_rows}, max_queue_bytes={options.max_queue_bytes}"
        )
        self._closed = False
        self._may_pause_within_predict = (
            engine.signature.config.levels > 1 and "torch" in sys.modules
        )
        # Work that interrupts a call starts with fresh autograd, autocast and context settings on
        # these threads, and leaves those of the paused call alone. There is one for each depth.
        self._interrupting: dict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, initializer=limit_threads, initargs=(options,))
        )
        self._decoding: dict[int, threading.Thread] = {}
        self._worker = self._start_thread(self._next_call)

    def submit(self, requests: list[Request]) -> None:
        """Checks the requests on the caller's thread, and queues the good ones."""
        try:
            self._engine.stats.batches += 1
            self._admit(requests)
        except BaseException:
            self._engine.fail_for_bug(requests, self._release)
            self._wake()

    def count_waiting(self) -> dict[int, int]:
        return self._scheduler.count_waiting()

    def wait_until_empty(self) -> None:
        with self._emptied:
            self._emptied.wait_for(lambda: not (self._backlog.levels or self._replies_on_their_way))

    def close(self) -> None:
        self._closed = True
        self._wake()
        self._worker.join(_CLOSE_SECONDS)
        assembler = self._engine.assembler
        held = assembler.open_requests()
        assembler.collect(failures(held, "UNAVAILABLE", _UNLOADING), self._release)
        for thread in list(self._decoding.values()):
            thread.join(_CLOSE_SECONDS)
        with self._changed:
            self._loop.drop_failed(may_free_state=not self._worker.is_alive())
        for pool in list(self._interrupting.values()):
            pool.shutdown(wait=False)

    def _admit(self, requests: list[Request]) -> None:
        engine = self._engine
        admitted = engine.admit(list(map(self._within_limits, requests)), self._release)
        with self._changed:
            refusals = []
            for request, rows in itertools.groupby(admitted, lambda rows: rows.request):
                refusals += self._enqueue(request, list(rows))
            self._announce()
        engine.assembler.collect(refusals, self._release)
        self._wake()

    def _within_limits(self, request: Request) -> Request:
        """Counts a request before anything is spent on it."""
        options, inputs = self._options, request.inputs.values()
        has_rows = not self._engine.signature.adds_row_axis
        count = max((len(each) for each in inputs if has_rows and each.ndim), default=1)
        if count <= options.max_queue_rows and size_of(inputs) <= options.max_queue_bytes:
            return request
        got = f"got {count} rows of {size_of(inputs)} bytes in all, expected at most {self._limits}"
        return replace(request, error=Failure("INVALID_ARG", got))

    def _enqueue(self, request: Request, rows: list[Rows]) -> list[Outcome]:
        """Returns the refusals that follow: of this request, or of less urgent ones."""
        if self._closed:
            return failures([request], "UNAVAILABLE", _UNLOADING)
        level = rows[0].level or self._engine.signature.config.default_level
        for each in rows:
            each.level = level
        count, size = sum(each.count for each in rows), size_of(request.inputs.values())
        shed = self._backlog.add(request, level, count, size)
        if request not in shed:
            self._scheduler.add(rows)
        first = min(level, _MOST_THREADS)
        if self._engine.preparation.threaded_stages and first not in self._decoding:
            levels = range(first, first + 1 if first < _MOST_THREADS else 2**64)
            self._decoding[first] = self._start_thread(
                functools.partial(self._next_decoding, levels)
            )
        return failures(shed, "UNAVAILABLE", f"the queue is full ({self._limits})") if shed else []

    def _wake(self) -> None:
        with self._changed:
            self._changes += 1
            self._changed.notify_all()

    def _start_thread(self, choose: Choose) -> threading.Thread:
        def work() -> None:
            limit_threads(self._options)
            while not self._closed:
                seen = self._changes
                self._run(choose)
                with self._changed:
                    while self._changes == seen and not self._closed:
                        self._changed.wait()

        thread = threading.Thread(target=work, name="tritonbatch", daemon=True)
        thread.start()
        return thread

    def _run(self, choose: Choose) -> None:
        try:
            self._loop.run(choose, self._admit, self._release)
        except BaseException:
            self._engine.fail_for_bug(self._engine.assembler.open_requests(), self._release)
            self._wake()

    def _release(self, replies: dict[Request, Reply]) -> None:
        with self._changed:
            self._backlog.remove(replies)
            self._replies_on_their_way += 1
            if self._scheduler.timeouts:
                self._scheduler.timeouts.forget(replies)
        try:
            for request, reply in replies.items():
                self._send(request, reply, True)
                if running.pauses:
                    running.pauses.between_stages()
        finally:
            with self._changed:
                self._replies_on_their_way -= 1
                self._emptied.notify_all()
                self._announce()

    def _announce(self) -> None:
        if neighbours := self._engine.neighbours:
            if self._backlog.levels:
                neighbours.announce(min(self._backlog.levels))
            else:
                neighbours.announce_idle()

    def _next_decoding(self, levels: range) -> StageCall | None:
        with self._changed:
            call = None if self._closed else self._loop.next_decoding(levels)
            self._backlog.start(rows.request for rows in (call.rows if call else ()))
            return call

    def _next_call(self, paused: Paused | None = None) -> Call | StageCall | None:
        if not paused and self._may_pause_within_predict:
            self._engine.reentry.note_rest(self._engine.stats.calls)
        with self._changed:
            if self._closed or (paused and not paused.pauses.may_last()):
                return None
            call = self._loop.next_call(paused)
            if paused and not call and self._scheduler.has_work_before(paused.level):
                paused.pauses.enabled = False  # The paused call holds the memory that it needs.
            if call:
                self._backlog.start(rows.request for rows in call.rows)
                self._announce()
            if isinstance(call, Call) and call.level != 1:
                call.pauses = self._pauses(call)
            return call

    def _pauses(self, call: Call) -> Pauses:
        level, outer = call.level, call.paused
        depth = outer.depth + 1 if outer else 1
        memory_left = (outer.memory_left if outer else 1.0) - call.planner.memory_share(call.size)

        def run_urgent_work(pauses: Pauses, is_reentrant: bool) -> None:
            choose = functools.partial(self._next_call, Paused(level, memory_left, pauses, depth))
            if is_reentrant:
                self._interrupting[depth].submit(self._run, choose).result()
            else:
                self._interrupt_watchfully(self._interrupting[depth], choose, pauses)

        is_wanted = functools.partial(self._scheduler.has_work_before, level)
        has_turn_by_age = is_wanted()
        allowance = min(self._options.max_wait_ms / 1000, call.longest_pause)
        allowance = -_HEAD_START_SECONDS if has_turn_by_age else allowance
        pauses = Pauses(allowance, is_wanted, run_urgent_work, self._engine.layer_waiter())
        pauses.enabled = depth <= _MOST_THREADS
        pauses.needs_word = not self._engine.reentry.is_allowed
        # Urgent rows will join the next step of a model that takes steps, which is soon enough.
        pauses.in_own_stages = not (has_turn_by_age or self._options.until)
        return pauses

    def _interrupt_watchfully(
        self, pool: ThreadPoolExecutor, choose: Choose, pauses: Pauses
    ) -> None:
        """Runs urgent work within a `predict` whose author has not allowed that, as long as calls
        leave no trace."""
        reentry = self._engine.reentry
        if reentry.is_undisturbed():
            clock = time.pthread_getcpuclockid(pool.submit(threading.get_ident).result())
            work, used = pool.submit(self._run, choose), -1.0
            while wait([work], _BLOCKED_SECONDS).not_done and reentry.is_allowed:
                if used == (used := time.clock_gettime(clock)):
                    reentry.forbid("seems to hold a lock")
            if not work.done() or reentry.is_undisturbed():
                pauses.enabled &= work.done()
                return
            pauses.is_spoiled = True
        pauses.needs_word = True
