"""Chooses the preemptive policy's next call from the requests whose turn it is."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .._plan.queue import Entry
from .loop import Engine
from .records import Call, Request, Rows

_WINDOW_ROWS = 256  # The search for rows of like size looks this far into the queue.
_Spans = dict[Rows, tuple[int, int]]  # The rows of a call: the first and the end of each.


@dataclass(eq=False)
class Queued(Entry[Request]):
    """A request's place in the queue, with its rows that wait for their turn."""

    unprepared: deque[Rows] = field(default_factory=deque)
    ready: deque[Rows] = field(default_factory=deque)
    last_call: int = 0  # The number of the last call that held any of its rows.


class Chooser:
    def __init__(self, engine: Engine, entries: Mapping[Request, Queued]) -> None:
        self._engine = engine
        self._entries = entries
        self._calls = itertools.count(1)
        self._window = max(_WINDOW_ROWS, 2 * engine.planner.max_rows)

    def choose(
        self, turn: Iterator[Queued], levels: Iterable[Iterator[Queued]], paused: Call | None
    ) -> Call | None:
        """The call for the level whose `turn` it is. The other `levels` may fill up a step.

        There is none only if the paused calls leave no memory for it.
        """
        entries = list(itertools.islice(turn, self._window))
        ready = self._front(entry.ready for entry in entries)
        call = self._preparation(entries, ready)
        if not call:
            if self._engine.signature.options.until:
                ready = self._with_other_levels(ready, entries[0].level, levels)
                chosen = self._step(ready, paused)
            else:
                chosen = self._slice(ready, paused)
            call = self._take(ready, chosen, paused)
        number = next(self._calls)
        for rows in call.rows if call else ():
            entry = self._entries[rows.request]
            entry.started, entry.last_call = True, number if call and call.load else entry.last_call
        return call

    def take_back(self, rows: list[Rows]) -> None:
        """Rows that have become ready join the end of their line. Others go on where they were."""
        for each in rows:
            if not (each.stages_left or each.step) and (entry := self._entries.get(each.request)):
                entry.ready.append(each)
        self.put_back([each for each in rows if each.stages_left or each.step])

    def put_back(self, rows: list[Rows]) -> None:
        """Returns rows to the front of their requests' entries, in the same order."""
        for each in reversed(rows):
            if entry := self._entries.get(each.request):
                (entry.unprepared if each.stages_left else entry.ready).appendleft(each)

    def _front(self, lines: Iterable[deque[Rows]]) -> list[Rows]:
        """Takes one window of rows from the front of the lines."""
        window, room = [], self._window
        for waiting in lines:
            while waiting and room:
                rows = waiting.popleft()
                if rows.count > room:
                    waiting.appendleft(rows.cut(room, rows.count))
                    rows = rows.cut(0, room)
                window.append(rows)
                room -= rows.count
        return window

    def _preparation(self, entries: list[Queued], ready: list[Rows]) -> Call | None:
        """Prepares rows until a full call of them is ready, or the budget is used up."""
        engine = self._engine
        if not engine.signature.prepared or sum(r.count for r in ready) >= engine.planner.max_rows:
            return None
        lines = [entry.unprepared for entry in entries if entry.unprepared]
        if not lines:
            return None
        stage = min(line[0].stages_left for line in lines)
        waiting = deque(self._front(line for line in lines if line[0].stages_left == stage))
        held_bytes = sum(rows.row_bytes * rows.count for rows in ready)
        # Nothing can interrupt the most urgent level, so its rows need no time slices.
        taken = engine.preparation.take(waiting, held_bytes, sliced=entries[0].level > 1)
        self.put_back([*waiting, *(ready if taken else ())])
        return Call(taken, None, taken[0].level) if taken else None

    def _slice(self, window: list[Rows], paused: Call | None) -> _Spans:
        """Plans the window, and chooses the call that holds its oldest row."""
        group, room = window[0].group, self._memory_left(paused)
        alike = [rows for rows in window if rows.group == group]
        plan = self._engine.planner.slices(alike, group.layout.geometry, window[0].level > 1, room)
        return {alike[index]: (first, end) for index, first, end in zip(*plan[0], strict=True)}

    def _with_other_levels(
        self, window: list[Rows], level: int, levels: Iterable[Iterator[Queued]]
    ) -> list[Rows]:
        """A step costs much the same for more rows, so no level waits while there is room."""
        for line in levels:
            entries = list(itertools.islice(line, self._engine.planner.max_rows))
            if entries[0].level != level:
                window = window + self._front(entry.ready for entry in entries)
        return window

    def _step(self, window: list[Rows], paused: Call | None) -> _Spans:
        """The first rows of the window that fit a call, whatever step each is at."""
        engine, steps = self._engine, self._engine.steps
        assert steps
        room = engine.signature.options.max_state_bytes - steps.state_bytes
        allowed: list[Rows] = []
        for rows in window:
            if len(allowed) == engine.planner.max_rows:
                break
            if rows.step or room > 0 or not (allowed or steps.live_rows):
                allowed.append(rows)
                room -= 0 if rows.step else steps.initial_bytes
        if not allowed:
            if paused:
                return {}
            allowed = window[:1]  # The rows that hold the memory wait behind these.
        # Groups take turns. A new row has had none, so a prompt's own call comes first.
        leading = [rows for rows in allowed if rows.level == allowed[0].level]
        group = min(leading, key=lambda rows: self._entries[rows.request].last_call).group
        chosen = [rows for rows in allowed if rows.group == group]
        geometry, left = group.layout.geometry, self._memory_left(paused)
        while len(chosen) > 1:
            load = engine.planner.load(chosen, geometry)
            if load.fits and engine.planner.memory_share(load) <= left:
                break
            del chosen[-max(len(chosen) // 4, 1) :]
        return dict.fromkeys(chosen, (0, 1))

    def _take(self, window: list[Rows], chosen: _Spans, paused: Call | None) -> Call | None:
        """Makes the call, and returns the rest of the window to the queue."""
        call = (
            self._engine.measure([rows.cut(*span) for rows, span in chosen.items()])
            if chosen
            else None
        )
        if paused and paused.pauses and not self._fits_beside(call, paused):
            paused.pauses.enabled, call, chosen = False, None, {}
        rest = []
        for rows in window:
            first, end = chosen.get(rows, (0, 0))
            rest += [rows.cut(a, b) for a, b in ((0, first), (end, rows.count)) if a < b]
        self.put_back(rest)
        if call:
            call.paused, call.level = paused, min(rows.level for rows in call.rows)
        return call

    def _fits_beside(self, call: Call | None, paused: Call) -> bool:
        if not (call and call.load):
            return False
        return self._engine.planner.memory_share(call.load) <= self._memory_left(paused)

    def _memory_left(self, paused: Call | None) -> float:
        """The share of the budgets that the paused calls leave."""
        if not (paused and paused.load):
            return 1.0
        return self._memory_left(paused.paused) - self._engine.planner.memory_share(paused.load)
