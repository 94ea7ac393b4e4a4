"""The default driver: finishes a list of requests on the caller's thread."""

import math

from .engine import Engine
from .records import Call, Reply, Request, Respond, Rows, StageCall
from .scheduler import Scheduler


class Inline:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._idle: list[Scheduler] = []  # A list may come while another is paused, in a check.
        self._latest: Scheduler | None = None
        self._config = engine.signature.config
        self._sends_early = engine.host.send and (
            self._config.levels > 1 or engine.signature.streams
        )

    def count_waiting(self) -> dict[int, int]:
        return self._latest.count_waiting() if self._latest else {}

    def answer(self, requests: list[Request]) -> dict[Request, Reply]:
        """Answers every request. Returns the replies that were not sent early."""
        engine = self._engine
        replies: dict[Request, Reply] = {}
        respond: Respond = replies.update
        try:
            scheduler = self._latest = self._idle.pop() if self._idle else Scheduler(engine)
            engine.stats.batches += 1
            rows = engine.admit(requests, respond)
            if self._config.levels:
                _settle_levels(rows, self._config.default_level)
            scheduler.add(rows)
            del rows
            chooser = _EarlyReplies(engine, scheduler, replies) if self._sends_early else scheduler
            scheduler.run(chooser.next_call, respond)
            scheduler.timeouts = None
            self._idle.append(scheduler)
        except BaseException:
            engine.fail_for_bug(requests, respond)
            if engine.steps:
                engine.steps.free_all_but(engine.assembler.still_open)
        return replies


def _settle_levels(rows: list[Rows], default: int) -> None:
    """Gives each request without a level the one that Triton's order of the list implies.

    Without the batch strategy, a request with only the native priority looks like one with none.
    But Triton sorts the list, so it is at least as urgent as every request behind it.
    """
    behind = default
    for each in reversed(rows):
        each.level = each.level or behind
        behind = min(behind, each.level)


class _EarlyReplies:
    """Sends the finished replies before less urgent work, and before a stream's next step."""

    def __init__(self, engine: Engine, scheduler: Scheduler, replies: dict[Request, Reply]) -> None:
        self._engine, self._scheduler, self._replies = engine, scheduler, replies
        self._last_level = math.inf

    def next_call(self) -> Call | StageCall | None:
        call, send = self._scheduler.next_call(), self._engine.host.send
        if call and send and (call.level > self._last_level or self._engine.signature.streams):
            for request in list(self._replies):
                send(request, self._replies.pop(request), True)
        self._last_level = call.level if call else math.inf
        return call
