"""The inline driver: finishes a list of requests on the caller's thread."""

import functools
import math

from .._schedule.pauses import Pauses
from .._schedule.records import Call, Request, Rows, StageCall
from .engine import Engine
from .loop import Loop
from .records import Reply, Respond


class Inline:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle: list[Loop] = []  # A list may come while another is paused, in a check.
        self._latest: Loop | None = None
        self._config, self._streams = engine.signature.config, engine.signature.streams
        self._send_early = engine.host.send if self._config.levels > 1 or self._streams else None
        self._lends_outputs = engine.host.copies_outputs and not engine.steps
        self._last_level = math.inf

    def count_waiting(self) -> dict[int, int]:
        return self._latest.scheduler.count_waiting() if self._latest else {}

    def answer(self, requests: list[Request]) -> dict[Request, Reply]:
        """Answers every request. Returns the replies that were not sent early."""
        engine = self._engine
        replies: dict[Request, Reply] = {}
        respond: Respond = replies.update
        try:
            loop = self._latest = self._idle.pop() if self._idle else Loop(engine, False)
            engine.stats.batches += 1
            admit = functools.partial(self._admit, loop, respond)
            admit(requests)
            self._last_level = math.inf
            loop.run(functools.partial(self._next_call, loop, replies), admit, respond)
            loop.scheduler.timeouts = None
            self._idle.append(loop)
        except BaseException:
            engine.fail_for_bug(requests, respond)
            if engine.steps:
                engine.steps.free_all_but(engine.assembler.still_open)
        if engine.neighbours:
            engine.neighbours.announce_idle()
        return replies

    def _admit(self, loop: Loop, respond: Respond, requests: list[Request]) -> None:
        rows = self._engine.admit(requests, respond)
        if self._config.levels:
            _settle_levels(rows, self._config.default_level)
        loop.scheduler.add(rows)

    def _next_call(self, loop: Loop, replies: dict[Request, Reply]) -> Call | StageCall | None:
        """Finished replies leave before less urgent work, and before a stream's next step."""
        if not (call := loop.next_call()):
            return None
        if self._send_early and (call.level > self._last_level or self._streams):
            for request in list(replies):
                self._send_early(request, replies.pop(request), True)
        self._last_level, neighbours = call.level, self._engine.neighbours
        if neighbours and neighbours.has_company:
            neighbours.announce(call.level)
            if isinstance(call, Call):
                call.pauses = Pauses(at_each_layer=self._engine.layer_waiter())
        if isinstance(call, Call) and self._lends_outputs:
            call.is_last = loop.scheduler.is_empty()
        return call


def _settle_levels(rows: list[Rows], default: int) -> None:
    """Gives each request without a level the one that Triton's order of the list implies.

    Without the batch strategy, a request with only the native priority looks like one with none.
    But Triton sorts the list, so it is at least as urgent as every request behind it.
    """
    behind = default
    for each in reversed(rows):
        each.level = each.level or behind
        behind = min(behind, each.level)
