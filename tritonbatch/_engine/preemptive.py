"""The preemptive driver: takes requests at any time, and serves them on threads of its own.

One worker runs the hooks and `predict`. Each level may also have a thread that decodes files
beside it, and one that runs more urgent calls while a call of that level is paused.
"""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from .._current import current
from .._errors import Failure
from .._plan.backlog import Backlog
from .._plan.pauses import Pauses
from .._tensors.arrays import size_of
from .._tensors.threads import limit_threads
from .engine import Engine
from .records import Call, Outcome, Paused, Reply, Request, Rows, StageCall, failures
from .scheduler import Scheduler

_CLOSE_SECONDS = 10.0  # Unloading waits this long for the call that is running.
_UNLOADING = "the model is being unloaded"
# A call may be paused for this share of max_wait_ms before it must get half of the time.
_ALLOWANCE_SHARE = 0.25
_HEAD_START_SECONDS = 0.01  # A call that has its turn by age first runs this long.

_Choose = Callable[[], Call | StageCall | None]


class Preemptive:
    def __init__(self, engine: Engine) -> None:
        assert engine.host.send
        self._engine = engine
        self._send = engine.host.send
        options = self._options = engine.signature.options
        self._scheduler = Scheduler(engine, self._wake)
        self._changed = threading.Condition(self._scheduler.lock)  # It guards the backlog too.
        self._changes = 0
        self._backlog: Backlog[Request] = Backlog(
            options.max_queue_rows, options.max_queue_bytes, engine.assembler.rows_left
        )
        self._limits = (
            f"max_queue_rows={options.max_queue_rows}, max_queue_bytes={options.max_queue_bytes}"
        )
        self._closed = False
        # Work that interrupts a call starts with fresh autograd, autocast and context settings on
        # these threads, and leaves those of the paused call alone.
        self._interrupting: dict[int, ThreadPoolExecutor] = defaultdict(
            lambda: ThreadPoolExecutor(1, initializer=limit_threads, initargs=(options,))
        )
        self._decoding: dict[int, threading.Thread] = {}
        self._worker = self._start_thread(self._next_call)

    def submit(self, requests: list[Request]) -> None:
        """Checks the requests on the caller's thread, and queues the good ones."""
        engine = self._engine
        try:
            engine.stats.batches += 1
            admitted = engine.admit(list(map(self._within_limits, requests)), self._release)
            with self._changed:
                refusals = []
                for request, rows in itertools.groupby(admitted, lambda rows: rows.request):
                    refusals += self._enqueue(request, list(rows))
            engine.assembler.collect(refusals, self._release)
        except BaseException:
            engine.fail_for_bug(requests, self._release)
        self._wake()

    def count_waiting(self) -> dict[int, int]:
        return self._scheduler.count_waiting()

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
            self._scheduler.drop_finished(may_free_state=not self._worker.is_alive())
        for pool in list(self._interrupting.values()):
            pool.shutdown(wait=False)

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
        if self._engine.preparation.stages_beside and level not in self._decoding:
            self._decoding[level] = self._start_thread(
                functools.partial(self._next_decoding, level)
            )
        return failures(shed, "UNAVAILABLE", f"the queue is full ({self._limits})") if shed else []

    def _wake(self) -> None:
        with self._changed:
            self._changes += 1
            self._changed.notify_all()

    def _start_thread(self, choose: _Choose) -> threading.Thread:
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

    def _run(self, choose: _Choose) -> None:
        try:
            self._scheduler.run(choose, self._release)
        except BaseException:
            self._engine.fail_for_bug(self._engine.assembler.open_requests(), self._release)
            self._wake()

    def _release(self, replies: dict[Request, Reply]) -> None:
        with self._changed:
            self._backlog.remove(replies)
            if self._scheduler.timeouts:
                self._scheduler.timeouts.forget(replies)
        for request, reply in replies.items():
            self._send(request, reply, True)
            if (call := current.call) and call.pauses:
                call.pauses.between_stages()

    def _next_decoding(self, level: int) -> StageCall | None:
        with self._changed:
            call = None if self._closed else self._scheduler.next_decoding(level)
            self._backlog.start(rows.request for rows in (call.rows if call else ()))
            return call

    def _next_call(self, paused: Paused | None = None) -> Call | StageCall | None:
        with self._changed:
            if self._closed or (paused and not paused.pauses.may_last()):
                return None
            call = self._scheduler.next_call(paused)
            if paused and not call and self._scheduler.has_work_before(paused.level):
                paused.pauses.enabled = False  # The paused call holds the memory that it needs.
            self._backlog.start(rows.request for rows in (call.rows if call else ()))
            if isinstance(call, Call) and call.level > 1:
                call.pauses = self._pauses(call)
            return call

    def _pauses(self, call: Call) -> Pauses:
        level = call.level
        is_wanted = functools.partial(self._scheduler.has_work_before, level)
        memory_left = call.paused.memory_left if call.paused else 1.0
        memory_left -= call.planner.memory_share(call.size)

        def run_urgent_work(pauses: Pauses) -> None:
            choose = functools.partial(self._next_call, Paused(level, memory_left, pauses))
            self._interrupting[level].submit(self._run, choose).result()

        has_turn_by_age = is_wanted()
        allowance = _ALLOWANCE_SHARE * self._options.max_wait_ms / 1000
        allowance = -_HEAD_START_SECONDS if has_turn_by_age else allowance
        pauses = Pauses(allowance, is_wanted, run_urgent_work, self._engine.device.pacer())
        # Urgent rows will join the next step of a model that takes steps, which is soon enough.
        pauses.in_own_stages = not (has_turn_by_age or self._options.until)
        return pauses
