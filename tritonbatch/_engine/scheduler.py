"""The one scheduler: it holds the rows that wait, and chooses every call.

The two drivers, inline.py and preemptive.py, decide only which thread runs its loop, and when
replies leave.
"""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable

from .._plan.planner import Plan
from .._plan.rotation import LevelRotation
from .engine import Engine
from .lone_check import Sharing
from .records import Call, Paused, Respond, Rows, StageCall
from .timeouts import Timeouts

_WINDOW_ROWS = 256  # The search for rows of like size looks this far into a line.
# Less urgent rows may join a call if they lengthen it by at most this share and these seconds.
_JOIN_SHARE, _JOIN_SECONDS, _JOIN_CANDIDATES = 0.1, 300e-6, 32

_Spans = dict[Rows, tuple[int, int]]  # The rows of a call: the first and the end of each.


class _Line:
    """The rows of one level.

    Attributes:
        waiting: For each number of stages left, its rows, oldest first. With none left, they are
            ready for `predict`.
        ready_since: When the ready rows began to wait for their next call.
        busy_bytes: The memory of the prepared rows that are in a call now.
    """

    def __init__(self, stages: int) -> None:
        self.ready: list[Rows] = []
        self.waiting: list[list[Rows]] = [self.ready, *([] for _ in range(stages))]
        self.ready_since, self.busy_bytes = 0.0, 0


class Scheduler:
    """
    Args:
        on_change: Given only if requests may arrive while it works, and called when there may be
            a new call. Without arrivals, nothing needs time slices, ageing or a decoding thread.

    Attributes:
        lock: Guards the lines, for a driver that has several threads.
    """

    def __init__(self, engine: Engine, on_change: Callable[[], None] | None = None) -> None:
        self.lock = threading.RLock()
        self._engine = engine
        self._on_change = on_change
        self._lines: dict[int, _Line] = {}  # By level, the most urgent first.
        max_wait = engine.signature.options.max_wait_ms / 1000
        self._rotation = LevelRotation(max_wait) if on_change else None
        self.timeouts: Timeouts | None = None
        self._failures_seen = engine.assembler.failures
        self._stages_in_turn = 0
        self._planned: list[Call] = []  # Only without arrivals is there more than the next call.

    def run(self, choose: Callable[[], Call | StageCall | None], respond: Respond) -> None:
        """The one loop. It ends when `choose`, which asks this scheduler, has no further call."""
        engine = self._engine
        while True:
            if self.timeouts:
                with self.lock:
                    expired = self.timeouts.expire()
                engine.assembler.collect(expired, respond)
            while engine.sequences and engine.sequences.due:
                self.add(engine.admit([], respond))
            if (call := choose()) is None:
                return
            unfinished: list[Rows] = []
            try:
                unfinished = engine.perform(call, respond)
            finally:
                if unfinished or engine.signature.prepared:
                    self._take_back(call, unfinished)
            if isinstance(call, Call) and call.is_last and not unfinished:
                return
            del call, unfinished  # The next call may need their memory.

    def add(self, rows: list[Rows]) -> None:
        """Takes the rows of new requests, whose levels are settled."""
        signature = self._engine.signature
        with self.lock:
            if signature.has_timeouts or any([each.request.timeout for each in rows]):
                self.timeouts = self.timeouts or Timeouts(signature)
                self.timeouts.add(rows)
            if signature.config.levels:
                for each in rows:
                    self._line_for(each).append(each)
            elif rows:
                self._line_for(rows[0]).extend(rows)
        if self._on_change:
            self._on_change()

    def has_work_before(self, level: int) -> bool:
        """Whether a more urgent level has rows for `next_call`. Any thread may ask."""
        stages = self._engine.preparation.worker_stages
        lines = (line for each, line in self._lines.items() if each < level)
        return any(line.ready or any(line.waiting[stage] for stage in stages) for line in lines)

    def count_waiting(self) -> dict[int, int]:
        """By level, the rows that have yet to reach `predict`."""
        with self.lock:
            return {
                level: sum(
                    rows.count
                    for rows in itertools.chain(*line.waiting)
                    if not (rows.slot and rows.slot.is_running)
                )
                for level, line in self._lines.items()
            }

    def next_call(self, paused: Paused | None = None) -> Call | StageCall | None:
        """The call of the level whose turn it is. Beside a paused call, only a more urgent one."""
        engine = self._engine
        started = time.perf_counter()
        if self._failures_seen != engine.assembler.failures:
            self.drop_finished(may_free_state=not paused)
        if not self._planned and (stage_call := self._choose(paused)):
            return stage_call
        if not self._planned:
            return None
        call = self._planned.pop(0)
        if self.timeouts or engine.signature.prepared:
            self._start(call.rows)
        if engine.host.copies_outputs and not (self._planned or self._on_change or engine.steps):
            call.is_last = not any([any(line.waiting) for line in self._lines.values()])
        engine.stats.stage_seconds["plan"] += time.perf_counter() - started
        return call

    def next_decoding(self, level: int) -> StageCall | None:
        """The call for this level's decoding thread, which works beside `predict`."""
        if self._failures_seen != self._engine.assembler.failures:
            self.drop_finished(may_free_state=False)
        line = self._lines.get(level)
        stages = self._engine.preparation.stages_beside
        return self._prepare(level, line, stages, True) if line else None

    def _choose(self, paused: Paused | None) -> StageCall | None:
        """Returns a call that prepares rows, or else plans calls of `predict`."""
        limit = paused.level if paused else math.inf
        lines = {n: line for n, line in self._lines.items() if n < limit and any(line.waiting)}
        if self._engine.steps:
            return self._choose_step(lines, paused)
        for level in self._in_turn(lines):
            call = self._prepare_next(level, lines[level])
            if not call and lines[level].ready:
                self._plan(level, paused)
            if call or self._planned:
                # The stages that prepare urgent rows share one turn with their `predict`.
                has_stages_left = self._stages_in_turn < len(self._engine.preparation.stages)
                shares_turn = call and level == min(lines) and has_stages_left
                self._stages_in_turn = self._stages_in_turn + 1 if shares_turn else 0
                if not shares_turn:
                    self._count_turn(level, lines, paused)
                return call
        return None

    def _choose_step(self, lines: dict[int, _Line], paused: Paused | None) -> StageCall | None:
        """Between two steps, some new rows may pass through their stages, so that they can join."""
        engine = self._engine
        assert engine.steps
        ready = [line.ready for line in lines.values() if line.ready]
        is_step_due = self._on_change and self._stages_in_turn >= len(engine.preparation.stages)
        if not (is_step_due and ready) and (call := self._prepare_for_steps(lines, paused)):
            return call
        self._stages_in_turn = 0
        if ready and (step := engine.steps.next_step(ready, paused)):
            self._remove(_whole(step.rows))
            self._planned = [step]
            return None
        return self._prepare_for_steps(lines, paused)

    def _prepare_for_steps(
        self, lines: dict[int, _Line], paused: Paused | None
    ) -> StageCall | None:
        unprepared = {level: line for level, line in lines.items() if any(line.waiting[1:])}
        for level in self._in_turn(unprepared):
            if call := self._prepare_next(level, lines[level]):
                is_last_stage = call.rows[0].stages_left == 1
                stages = len(self._engine.preparation.stages)
                self._stages_in_turn = stages if is_last_stage else self._stages_in_turn + 1
                self._count_turn(level, unprepared, paused)
                return call
        return None

    def _in_turn(self, lines: dict[int, _Line]) -> list[int]:
        return self._rotation.order(lines, time.monotonic()) if self._rotation else list(lines)

    def _count_turn(self, level: int, lines: dict[int, _Line], paused: Paused | None) -> None:
        if self._rotation:
            # The levels that a paused call hides are passed over too.
            hidden = [
                n
                for n, line in self._lines.items()
                if paused and n >= paused.level and any(line.waiting)
            ]
            self._rotation.count_turn(level, [*lines, *hidden], time.monotonic())

    def _prepare_next(self, level: int, line: _Line) -> StageCall | None:
        preparation = self._engine.preparation
        stages = preparation.worker_stages if self._on_change else preparation.all_stages
        return self._prepare(level, line, stages, False) if stages else None

    def _prepare(
        self, level: int, line: _Line, stages: list[int], is_beside: bool
    ) -> StageCall | None:
        """Prepares rows until enough of them are further along, or the budget is used up."""
        engine = self._engine
        stage = next((each for each in stages if line.waiting[each]), 0)
        if not stage:
            return None
        # Ready rows wait only for those that came before them. Bad input could come for ever.
        is_late = line.waiting[stage][0].request.arrived > line.ready_since
        if line.ready and is_late and self._on_change and not is_beside:
            return None
        enough = engine.planner.max_rows * (2 if is_beside else 1)
        ahead = list(itertools.islice(itertools.chain(*line.waiting[:stage]), enough))
        if sum(rows.count for rows in ahead) >= enough:
            return None
        is_sliced = is_beside or (level > 1 and bool(self._on_change))
        is_sliced &= engine.lone_check.sharing is not Sharing.ONE_REQUEST
        held = line.busy_bytes + _bytes(ahead)
        if not (taken := engine.preparation.take(line.waiting[stage], held, is_sliced)):
            return None
        self._start(taken)
        return StageCall(taken, level)

    def _plan(self, level: int, paused: Paused | None) -> None:
        """Cuts the rows that may share a call with the level's oldest. If anything can change
        before the next call, only the call of that oldest row is kept."""
        engine, ready = self._engine, self._lines[level].ready
        planner, group = engine.planner, ready[0].group
        rows = [each for each in self._window(ready) if each.group is group or each.group == group]
        rows = engine.lone_check.companions(rows[0], rows)
        geometry = group.layout.geometry
        size, room = planner.size(rows, geometry), paused.memory_left if paused else 1.0
        plan: Plan | None
        if self._on_change and engine.signature.needs_slices:
            plan = planner.slices(rows, geometry, level > 1, room)
        else:
            plan = planner.plan(rows, geometry, size)
        taken: _Spans = {}
        calls = [Call(rows, level, size, planner, paused)]
        if plan:
            if self._on_change:
                plan = plan[:1]
                taken = {rows[i]: (first, end) for i, first, end in zip(*plan[0], strict=True)}
            cuts = ([rows[i].cut(a, b) for i, a, b in zip(*each, strict=True)] for each in plan)
            calls = [Call(cut, level, planner.size(cut, geometry), planner, paused) for cut in cuts]
        if paused and planner.memory_share(calls[0].size) > room:
            return
        if taken or len(rows) < len(ready):
            self._remove(taken or _whole(rows))
        else:
            ready.clear()
        if not paused and len(self._lines) > 1:
            self._fill_up(calls[-1])
        self._planned = calls

    def _window(self, ready: list[Rows]) -> list[Rows]:
        room = max(_WINDOW_ROWS, 2 * self._engine.planner.max_rows)
        for index, rows in enumerate(ready):
            room -= rows.count
            if room <= 0:
                if room:
                    end = rows.count + room
                    ready[index : index + 1] = rows.cut(0, end), rows.cut(end, rows.count)
                return ready[: index + 1]
        return ready

    def _fill_up(self, call: Call) -> None:
        """Adds less urgent rows that hardly delay the call, and so spares them one of their own."""
        planner, group = call.planner, call.rows[0].group
        limit = (planner.seconds(call.size) or math.inf) * (1 + _JOIN_SHARE) + _JOIN_SECONDS
        lines = (line for level, line in self._lines.items() if level > call.level)
        alike = [r for line in lines for r in line.ready[: planner.max_rows] if r.group == group]
        alike = self._engine.lone_check.companions(call.rows[0], alike)
        for joining in (alike, *([each] for each in alike[:_JOIN_CANDIDATES])):
            size = planner.size(call.rows + joining, group.layout.geometry)
            if (planner.seconds(size) or math.inf) <= limit < math.inf:
                call.rows, call.size = call.rows + joining, size
                self._remove(_whole(joining))
                if joining is alike:
                    break

    def _remove(self, spans: _Spans) -> None:
        """Takes a call's rows out of their lines, at whose fronts they are."""
        for level, taken in Counter(each.level for each in spans).items():
            ready, rest, end = self._lines[level].ready, [], 0
            while taken:
                rows, end = ready[end], end + 1
                first, last = spans.get(rows, (0, 0))
                taken -= first < last
                rest += [rows.cut(a, b) for a, b in ((0, first), (last, rows.count)) if a < b]
            ready[:end] = rest

    def _start(self, rows: list[Rows]) -> None:
        if self.timeouts:
            self.timeouts.start(rows)
        if self._engine.signature.prepared:
            for each in rows:
                self._lines[each.level].busy_bytes += each.row_bytes * each.count

    def _take_back(self, call: Call | StageCall, unfinished: list[Rows]) -> None:
        """Rows that have been in `predict` go on where they were. Others join their next line."""
        with self.lock:
            for rows in call.rows:
                self._lines[rows.level].busy_bytes -= rows.row_bytes * rows.count
            if isinstance(call, StageCall):
                for rows in unfinished:
                    self._line_for(rows).append(rows)
            else:
                if unfinished:  # The rest of the plan may no longer suit the model either.
                    unfinished += [rows for planned in self._planned for rows in planned.rows]
                    self._planned = []
                for rows in reversed(unfinished):
                    self._lines[rows.level].ready.insert(0, rows)
                for level in {rows.level for rows in call.rows}:
                    self._lines[level].ready_since = time.monotonic()
            if len(self._engine.assembler.still_open(unfinished)) < len(unfinished):
                self._failures_seen = -1  # Another thread has failed a request meanwhile.
        if self._on_change:
            self._on_change()

    def _line_for(self, rows: Rows) -> list[Rows]:
        if not (line := self._lines.get(rows.level)):
            line = _Line(len(self._engine.preparation.stages))
            # A new dict, because `has_work_before` may be reading the old one.
            self._lines = dict(sorted([*self._lines.items(), (rows.level, line)]))
        if not (rows.stages_left or line.ready):
            line.ready_since = time.monotonic()
        return line.waiting[rows.stages_left]

    def drop_finished(self, may_free_state: bool) -> None:
        """Drops what is left of failed requests. State is freed only between calls."""
        assembler, steps = self._engine.assembler, self._engine.steps
        if may_free_state or not steps:
            self._failures_seen = assembler.failures
        for line in self._lines.values():
            for waiting in line.waiting:
                waiting[:] = assembler.still_open(waiting)
        for call in self._planned:
            call.rows = assembler.still_open(call.rows)
            if call.rows:
                call.size = call.planner.size(call.rows, call.rows[0].group.layout.geometry)
        self._planned = [call for call in self._planned if call.rows]
        if steps and may_free_state:
            steps.free_all_but(assembler.still_open)


def _whole(rows: list[Rows]) -> _Spans:
    return {each: (0, each.count) for each in rows}


def _bytes(rows: list[Rows]) -> int:
    return sum(each.row_bytes * each.count for each in rows)
