"""The stages between checking and planning: `input_fn`, decoders, `fan_out`, `preprocess`.

A small request can decode to gigabytes. So a stage takes only as many rows as the budget has room
for, and the scheduler computes those before it asks for more.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Protocol

from .._schedule.records import Rows
from .._schedule.slices import SliceController
from .._spec.declarations import Decoder
from .._spec.signature import Signature
from .decoding import DecodeStage
from .definition import Hooks
from .fan_out import FanOutStage, ReadStage
from .hook_check import HookCheck
from .isolation import Isolator
from .records import Log, Outcome, Prepared
from .shaping import ShapeStage
from .stats import Stats

_LEAST_BUDGET = 64 << 20  # A small max_bytes is meant for calls, and should not starve the hooks.
_LOOKAHEAD = 256  # The search for rows of one kind passes over at most this many others.
_FIRST_GUESS = 8 << 20  # The bytes that the author's code may make of a row, until it has run.


class Stage(Protocol):
    name: str
    cuts_requests: bool  # Whether it may see some of a request's rows without the others.
    runs_on_own_thread: bool  # Whether it is the library's own code, and lets other threads run.

    def run(self, rows: list[Rows]) -> list[Outcome]: ...

    def row_bytes(self, rows: Rows) -> Iterator[int] | None:
        """The memory that each row will take, or None if only the author's code can tell."""


class Preparation:
    """The lists of stages give each as the `stages_left` of the rows that wait for it."""

    def __init__(
        self, signature: Signature, hooks: Hooks, isolator: Isolator, stats: Stats, log: Log
    ) -> None:
        self._budget = budget = max(signature.options.max_bytes, _LEAST_BUDGET)
        self.stages: list[Stage] = (
            [ReadStage(hooks.read, signature, isolator)] if hooks.read else []
        )
        decoded = [name for name, declared in signature.inputs.items() if declared.decode]
        # What a client sends is decoded before `fan_out`, and what that makes is decoded after it.
        made = [name for name in decoded if hooks.fan_out and name not in signature.config.inputs]
        decoders = {name: DecodeStage(name, signature, budget) for name in decoded}
        self.stages += [decoders[name] for name in decoded if name not in made]
        if hooks.fan_out:
            self.stages.append(FanOutStage(hooks.fan_out, signature, isolator))
        self.stages += [decoders[name] for name in made]
        if signature.prepared:
            self.stages.append(ShapeStage(signature, hooks))
        self._largest_rows = {stage: deque[int](maxlen=16) for stage in self.stages}
        self.all_stages = list(range(1, len(self.stages) + 1))
        self.threaded_stages = [n for n in self.all_stages if self.stages[-n].runs_on_own_thread]
        self.worker_stages = [n for n in self.all_stages if not self.stages[-n].runs_on_own_thread]
        slice_ms = signature.options.time_slice_ms
        self._slices = {stage: SliceController(slice_ms) for stage in self.stages}
        # Only these stages hand the rows of several requests to the author's code at once.
        shared: list[Stage] = [self.stages[-1]] if hooks.preprocess else []
        shared += [
            decoders[n] for n in decoded if not isinstance(signature.inputs[n].decode, Decoder)
        ]
        self._checks = {each: HookCheck(each.name, each.run, isolator, log) for each in shared}
        self._isolator = isolator
        self._stats = stats

    def take(self, waiting: list[Rows], held_bytes: int, is_sliced: bool) -> list[Rows]:
        """Takes the rows for one call from the front of `waiting`, whose rows are at one stage.

        `held_bytes` is the memory of the rows that are further along. If it leaves no room for one
        more row, nothing is taken. With no such rows, one row is always taken.
        """
        stage, kind = self.stages[-waiting[0].stages_left], _kind(waiting[0])
        room = max(self._budget - held_bytes, 0)
        most_rows = self._slices[stage].size() if is_sliced else math.inf
        taken: list[Rows] = []
        skipped: list[Rows] = []
        seen = 0
        while seen < len(waiting) and len(skipped) < _LOOKAHEAD:
            rows, seen = waiting[seen], seen + 1
            if _kind(rows) != kind:
                skipped.append(rows)
                continue
            count = 0
            for size in self._row_bytes(stage, rows):
                if most_rows < 1 or (size > room and (taken or count or held_bytes)):
                    break
                room, most_rows, count = room - size, most_rows - 1, count + 1
            if count:
                count = count if stage.cuts_requests else rows.count
                taken.append(rows.cut(0, count))
            if count < rows.count:
                skipped.append(rows.cut(count, rows.count))
                break
        waiting[:seen] = skipped
        return taken

    def run(self, rows: list[Rows]) -> list[Outcome]:
        started = time.perf_counter()
        stage = self.stages[-rows[0].stages_left]
        check = self._checks.get(stage)
        outcomes = (
            check.run(rows) if check else self._isolator.together(stage.name, rows, stage.run)
        )
        made = [
            sum(each.row_bytes * each.count for each in outcome.made) // outcome.rows.count
            for outcome in outcomes
            if isinstance(outcome, Prepared)
        ]
        if made:
            self._largest_rows[stage].append(max(made))
        seconds = time.perf_counter() - started
        self._slices[stage].observe(sum(each.count for each in rows), seconds)
        self._stats.stage_seconds["decode"] += seconds
        return outcomes

    def _row_bytes(self, stage: Stage, rows: Rows) -> Iterable[int]:
        guess = max(self._largest_rows[stage], default=_FIRST_GUESS)
        return stage.row_bytes(rows) or [guess] * min(rows.count, 1 << 16)


def _kind(rows: Rows) -> object:
    """Only rows of one kind are prepared together."""
    return rows.group, frozenset(rows.inputs)
