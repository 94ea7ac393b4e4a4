"""Chooses the preemptive policy's next call from the requests whose turn it is."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from .._plan.queue import Entry
from .loop import Engine
from .records import Call, Request, Rows

_WINDOW_ROWS = 256  # The search for rows of like size looks this far into the queue.


@dataclass(eq=False)
class Queued(Entry[Request]):
    """A request's place in the queue, with its rows that wait for their turn."""

    unprepared: deque[Rows] = field(default_factory=deque)
    ready: deque[Rows] = field(default_factory=deque)


class Chooser:
    def __init__(self, engine: Engine, entries: Mapping[Request, Queued]) -> None:
        self._engine = engine
        self._entries = entries
        self._window = max(_WINDOW_ROWS, 2 * engine.planner.max_rows)

    def choose(self, turn: Iterator[Queued], paused: Call | None) -> Call | None:
        """None only if the paused calls leave no memory for it."""
        entries = list(itertools.islice(turn, self._window))
        ready = self._front(entry.ready for entry in entries)
        call = self._preparation(entries, ready) or self._slice(ready, paused)
        for rows in call.rows if call else ():
            self._entries[rows.request].started = True
        return call

    def take_back(self, rows: list[Rows]) -> None:
        """Rows that are ready join the end of their line. Others go on where they were."""
        for each in rows:
            if not each.stages_left and (entry := self._entries.get(each.request)):
                entry.ready.append(each)
        self.put_back([each for each in rows if each.stages_left])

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

    def _slice(self, window: list[Rows], paused: Call | None) -> Call | None:
        """Plans the window, and takes the call that holds its oldest row."""
        planner, group = self._engine.planner, window[0].group
        alike = [rows for rows in window if rows.group == group]
        room = self._memory_left(paused)
        plan = planner.slices(alike, group.layout.geometry, window[0].level > 1, room)
        chosen = {alike[index]: (first, end) for index, first, end in zip(*plan[0], strict=True)}
        call = self._engine.measure([rows.cut(*span) for rows, span in chosen.items()])
        assert call.load
        if paused and paused.pauses and planner.memory_share(call.load) > room:
            paused.pauses.enabled = False
            self.put_back(window)
            return None
        rest = []
        for rows in window:
            first, end = chosen.get(rows, (0, 0))
            rest += [rows.cut(a, b) for a, b in ((0, first), (end, rows.count)) if a < b]
        self.put_back(rest)
        call.paused = paused
        return call

    def _memory_left(self, paused: Call | None) -> float:
        """The share of the budgets that the paused calls leave."""
        if not (paused and paused.load):
            return 1.0
        return self._memory_left(paused.paused) - self._engine.planner.memory_share(paused.load)
