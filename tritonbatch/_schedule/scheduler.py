"""The one scheduler: it holds the rows that wait, and chooses every call.

It computes nothing. The engine's loop asks it for a call, performs that, and gives back the rows
that need another.
"""

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from .._spec.signature import Signature
from .planner import Plan, Planner
from .records import Call, Failed, Paused, Rows, StageCall
from .rotation import LevelRotation
from .timeouts import Timeouts

_MOST_IDLE_LINES = 16  # Clients may use any number of levels, so further empty lines are dropped.
_WINDOW_ROWS = 256  # The search for rows of like size looks this far into a line.
# Less urgent rows may join a call if they lengthen it by at most this share and these seconds.
_JOIN_SHARE, _JOIN_SECONDS, _JOIN_CANDIDATES = 0.1, 300e-6, 32

_Spans = dict[Rows, tuple[int, int]]  # The rows of a call: the first and the end of each.


class Stages(Protocol):
    """The stages that prepare rows for `predict`. `Preparation` describes each member."""

    all_stages: list[int]
    threaded_stages: list[int]
    worker_stages: list[int]

    def take(self, waiting: list[Rows], held_bytes: int, is_sliced: bool) -> list[Rows]: ...


class Work(NamedTuple):
    """What the scheduler knows of a model.

    Attributes:
        companions: Those of the rows that may share a call with a leader.
        keeps_requests_whole: Whether a request's rows must not be parted now.
        next_step: Plans a step from the ready rows of each level, if rows take steps.
    """

    signature: Signature
    planner: Planner
    stages: Stages
    companions: Callable[[Rows, list[Rows]], list[Rows]]
    keeps_requests_whole: Callable[[], bool]
    next_step: Callable[[list[list[Rows]], Paused | None], Call | None] | None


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
        is_preemptive: Whether requests may arrive while it works. Only then does anything need time
            slices, turns for levels or a decoding thread, and only the next call is ever planned.

    Attributes:
        lock: Guards the lines, for a driver that has several threads.
    """

    def __init__(self, work: Work, is_preemptive: bool) -> None:
        self.lock = threading.RLock()
        self.timeouts: Timeouts | None = None
        self._work, self._is_preemptive = work, is_preemptive
        self._lines: dict[int, _Line] = {}  # By level, the most urgent first.
        self._rotation = LevelRotation(work.signature.options.max_wait_ms / 1000)
        self._stages_in_turn = 0
        self._planned: list[Call] = []

    def add(self, rows: list[Rows]) -> None:
        """Takes the rows of new requests, whose levels are settled."""
        signature = self._work.signature
        with self.lock:
            if signature.has_timeouts or any([each.request.timeout for each in rows]):
                self.timeouts = self.timeouts or Timeouts(signature)
                self.timeouts.add(rows)
            if signature.config.levels:
                for each in rows:
                    self._queue_for(each).append(each)
            elif rows:
                self._queue_for(rows[0]).extend(rows)

    def expire(self) -> Sequence[Failed]:
        with self.lock:
            return self.timeouts.expire() if self.timeouts else ()

    def is_empty(self) -> bool:
        return not (self._planned or any([any(line.waiting) for line in self._lines.values()]))

    def has_work_before(self, level: int) -> bool:
        """Whether a more urgent level has rows for `next_call`. Any thread may ask."""
        stages = self._work.stages.worker_stages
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
        if not self._planned and (stage_call := self._choose(paused)):
            return stage_call
        if not self._planned:
            return None
        call = self._planned.pop(0)
        if self.timeouts or self._work.signature.prepared:
            self._start(call.rows)
        return call

    def next_decoding(self, levels: range) -> StageCall | None:
        """The call for the decoding thread of these levels, which works beside `predict`."""
        stages = self._work.stages.threaded_stages
        lines = ((level, line) for level, line in self._lines.items() if level in levels)
        return next(filter(None, (self._prepare(*each, stages, True) for each in lines)), None)

    def _choose(self, paused: Paused | None) -> StageCall | None:
        """Returns a call that prepares rows, or else plans calls of `predict`."""
        limit = paused.level if paused else math.inf
        lines = {n: line for n, line in self._lines.items() if n < limit and any(line.waiting)}
        if self._work.next_step:
            return self._choose_step(lines, paused)
        for level in self._in_turn(lines):
            call = self._prepare_next(level, lines[level])
            if not call and lines[level].ready:
                self._plan(level, paused)
            if call or self._planned:
                # The stages that prepare urgent rows share one turn with their `predict`.
                has_stages_left = self._stages_in_turn < len(self._work.stages.all_stages)
                shares_turn = call and level == min(lines) and has_stages_left
                self._stages_in_turn = self._stages_in_turn + 1 if shares_turn else 0
                if not shares_turn:
                    self._count_turn(level, lines, paused)
                return call
        return None

    def _choose_step(self, lines: dict[int, _Line], paused: Paused | None) -> StageCall | None:
        """Between two steps, some new rows may pass through their stages, so that they can join."""
        work = self._work
        assert work.next_step
        ready = [line.ready for line in lines.values() if line.ready]
        is_step_due = self._is_preemptive and self._stages_in_turn >= len(work.stages.all_stages)
        if not (is_step_due and ready) and (call := self._prepare_for_steps(lines, paused)):
            return call
        self._stages_in_turn = 0
        if ready and (step := work.next_step(ready, paused)):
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
                stages = len(self._work.stages.all_stages)
                self._stages_in_turn = stages if is_last_stage else self._stages_in_turn + 1
                self._count_turn(level, unprepared, paused)
                return call
        return None

    def _in_turn(self, lines: dict[int, _Line]) -> list[int]:
        return self._rotation.order(lines, time.monotonic()) if self._is_preemptive else list(lines)

    def _count_turn(self, level: int, lines: dict[int, _Line], paused: Paused | None) -> None:
        if self._is_preemptive:
            # The levels that a paused call hides are passed over too.
            limit = paused.level if paused else math.inf
            hidden = [n for n, line in self._lines.items() if n >= limit and any(line.waiting)]
            self._rotation.count_turn(level, [*lines, *hidden], time.monotonic())

    def _prepare_next(self, level: int, line: _Line) -> StageCall | None:
        preparation = self._work.stages
        stages = preparation.worker_stages if self._is_preemptive else preparation.all_stages
        return self._prepare(level, line, stages, False) if stages else None

    def _prepare(
        self, level: int, line: _Line, stages: list[int], on_own_thread: bool
    ) -> StageCall | None:
        """Prepares rows until enough of them are further along, or the budget is used up."""
        work = self._work
        stage = next((each for each in stages if line.waiting[each]), 0)
        if not stage:
            return None
        # Prepare no newer rows first, or a flood of invalid requests would starve the ready ones.
        is_late = line.waiting[stage][0].request.arrived > line.ready_since
        if line.ready and is_late and self._is_preemptive and not on_own_thread:
            return None
        enough = work.planner.max_rows * (2 if on_own_thread else 1)
        ahead = list(itertools.islice(itertools.chain(*line.waiting[:stage]), enough))
        if sum(rows.count for rows in ahead) >= enough:
            return None
        is_sliced = on_own_thread or (level > 1 and self._is_preemptive)
        is_sliced &= not work.keeps_requests_whole()
        held = line.busy_bytes + _bytes(ahead)
        if not (taken := work.stages.take(line.waiting[stage], held, is_sliced)):
            return None
        self._start(taken)
        return StageCall(taken, level)

    def _plan(self, level: int, paused: Paused | None) -> None:
        """Cuts the rows that may share a call with the level's oldest. If anything can change
        before the next call, only the call of that oldest row is kept."""
        work, ready = self._work, self._lines[level].ready
        planner, group = work.planner, ready[0].group
        rows = [each for each in self._window(ready) if each.group is group or each.group == group]
        rows = work.companions(rows[0], rows)
        geometry = group.layout.geometry
        size, room = planner.size(rows, geometry), paused.memory_left if paused else 1.0
        plan: Plan | None
        if self._is_preemptive and work.signature.needs_slices:
            plan = planner.slices(rows, geometry, level > 1, room)
        else:
            plan = planner.plan(rows, geometry, size)
        taken: _Spans = {}
        calls = [Call(rows, level, size, planner, paused)]
        if plan:
            if self._is_preemptive:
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
            self._add_lower_priority_rows(calls[-1])
        self._planned = calls

    def _window(self, ready: list[Rows]) -> list[Rows]:
        room = max(_WINDOW_ROWS, 2 * self._work.planner.max_rows)
        for index, rows in enumerate(ready):
            room -= rows.count
            if room <= 0:
                if room:
                    end = rows.count + room
                    ready[index : index + 1] = rows.cut(0, end), rows.cut(end, rows.count)
                return ready[: index + 1]
        return ready

    def _add_lower_priority_rows(self, call: Call) -> None:
        """Adds less urgent rows that hardly delay the call, and so spares them one of their own."""
        planner, group = call.planner, call.rows[0].group
        limit = (planner.seconds(call.size) or math.inf) * (1 + _JOIN_SHARE) + _JOIN_SECONDS
        lines = (line for level, line in self._lines.items() if level > call.level)
        alike = [r for line in lines for r in line.ready[: planner.max_rows] if r.group == group]
        alike = self._work.companions(call.rows[0], alike)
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
        if self._work.signature.prepared:
            for each in rows:
                self._line(each.level).busy_bytes += each.row_bytes * each.count

    def take_back(self, call: Call | StageCall, unfinished: list[Rows]) -> None:
        """Rows that have been in `predict` go on where they were. Others join their next line."""
        with self.lock:
            for rows in call.rows:
                self._line(rows.level).busy_bytes -= rows.row_bytes * rows.count
            if isinstance(call, StageCall):
                for rows in unfinished:
                    self._queue_for(rows).append(rows)
                return
            if unfinished:  # The rest of the plan may no longer suit the model either.
                unfinished += [rows for planned in self._planned for rows in planned.rows]
                self._planned = []
            for rows in reversed(unfinished):
                self._line(rows.level).ready.insert(0, rows)
            for level in {rows.level for rows in call.rows}:
                self._line(level).ready_since = time.monotonic()

    def _line(self, level: int) -> _Line:
        if not (line := self._lines.get(level)):
            lines = list(self._lines.items())
            if len(lines) >= _MOST_IDLE_LINES:
                lines = [(n, each) for n, each in lines if each.busy_bytes or any(each.waiting)]
            line = _Line(len(self._work.stages.all_stages))
            # The dict is replaced and not changed, because `has_work_before` may be reading it.
            self._lines = dict(sorted([*lines, (level, line)]))
        return line

    def _queue_for(self, rows: Rows) -> list[Rows]:
        line = self._line(rows.level)
        if not (rows.stages_left or line.ready):
            line.ready_since = time.monotonic()
        return line.waiting[rows.stages_left]

    def keep_only(self, still_open: Callable[[list[Rows]], list[Rows]]) -> None:
        """Drops what is left of failed requests."""
        for line in self._lines.values():
            for waiting in line.waiting:
                waiting[:] = still_open(waiting)
        for call in self._planned:
            call.rows = still_open(call.rows)
            if call.rows:
                call.size = call.planner.size(call.rows, call.rows[0].group.layout.geometry)
        self._planned = [call for call in self._planned if call.rows]


def _whole(rows: list[Rows]) -> _Spans:
    return {each: (0, each.count) for each in rows}


def _bytes(rows: list[Rows]) -> int:
    return sum(each.row_bytes * each.count for each in rows)
