"""The one loop: it asks the scheduler for a call, has the engine perform it, and goes on.

The two drivers, inline.py and preemptive.py, decide only which thread runs it, and when replies
leave.
"""

import time
from collections.abc import Callable

from .._schedule.records import Call, Paused, Request, Rows, StageCall
from .._schedule.scheduler import Scheduler, Work
from .engine import Engine
from .lone_check import Sharing
from .records import Respond

Choose = Callable[[], Call | StageCall | None]


class Loop:
    """
    Args:
        wake: Tells other threads that rows have come back to the scheduler.
    """

    def __init__(
        self, engine: Engine, is_preemptive: bool, wake: Callable[[], object] = bool
    ) -> None:
        self._engine, self._wake = engine, wake
        lone_check, steps = engine.lone_check, engine.steps
        work = Work(
            engine.signature,
            engine.planner,
            engine.preparation,
            lone_check.companions,
            lambda: lone_check.sharing is Sharing.ONE_REQUEST,
            (lambda lines, paused: steps.next_step(lines, paused)) if steps else None,
        )
        self.scheduler = Scheduler(work, is_preemptive)
        self._failures_seen = engine.assembler.failures

    def run(self, choose: Choose, admit: Callable[[list[Request]], None], respond: Respond) -> None:
        """It ends when `choose`, which asks this object, has no further call.

        `admit` queues new requests, and with them those whose turn in a sequence has come.
        """
        engine, scheduler = self._engine, self.scheduler
        while True:
            if scheduler.timeouts:
                engine.assembler.collect(scheduler.expire(), respond)
            while engine.sequences and engine.sequences.due:
                admit([])
            if (call := choose()) is None:
                return
            unfinished: list[Rows] = []
            try:
                unfinished = engine.perform(call, respond)
            finally:
                if unfinished or engine.signature.prepared:
                    self._give_back(call, unfinished)
            if isinstance(call, Call) and call.is_last and not unfinished:
                return
            del call, unfinished  # The next call may need their memory.

    def next_call(self, paused: Paused | None = None) -> Call | StageCall | None:
        started = time.perf_counter()
        if self._failures_seen != self._engine.assembler.failures:
            self.drop_failed(may_free_state=not paused)
        call = self.scheduler.next_call(paused)
        self._engine.stats.stage_seconds["plan"] += time.perf_counter() - started
        return call

    def next_decoding(self, levels: range) -> StageCall | None:
        if self._failures_seen != self._engine.assembler.failures:
            self.drop_failed(may_free_state=False)
        return self.scheduler.next_decoding(levels)

    def drop_failed(self, may_free_state: bool) -> None:
        """Drops what is left of failed requests. State is freed only between calls."""
        assembler, steps = self._engine.assembler, self._engine.steps
        if may_free_state or not steps:
            self._failures_seen = assembler.failures
        self.scheduler.keep_only(assembler.still_open)
        if steps and may_free_state:
            steps.free_all_but(assembler.still_open)

    def _give_back(self, call: Call | StageCall, unfinished: list[Rows]) -> None:
        with self.scheduler.lock:
            self.scheduler.take_back(call, unfinished)
            if len(self._engine.assembler.still_open(unfinished)) < len(unfinished):
                self._failures_seen = -1  # Another thread has failed a request meanwhile.
        self._wake()
