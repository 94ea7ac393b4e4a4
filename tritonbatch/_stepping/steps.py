"""Takes rows through their steps, and keeps their state within its budget."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._engine.engine import Engine
from .._engine.records import Computed, Failed, Group, Outcome, Outputs, Rows, Streamed, Unfinished
from .._errors import Failure, OutputError, RowError
from .._plan.planner import Planner
from .._plan.turns import Turns
from .._tensors.arrays import as_array, on_host
from .._tensors.batch import Batch
from .._tensors.carried import Carried
from .._tensors.copies import copy_value
from .folding import Folder
from .sequences import Sequences
from .store import Slot, Store

_LEAST_ELEMENTS = 256  # While its cost is unknown, a step may take this many small rows at once.


class Steps:
    def __init__(self, engine: Engine, store: Store, sequences: Sequences | None) -> None:
        signature = self._signature = engine.signature
        self._options, self._stats = signature.options, engine.stats
        self._store, self._sequences, self._folder = store, sequences, Folder(signature)
        self.can_repeat_steps = store.can_repeat_steps
        self._promised_bytes = 0.0  # What the calls that are running, or paused, may add.
        # A first step, or prefill, costs far more for each element than a later one.
        self._planners = (
            engine.planner,
            Planner(signature.options, signature.config.max_batch_size),
        )
        for each in self._planners:
            each.least_slice_elements = _LEAST_ELEMENTS
            each.cuts_by_cost &= not store.slices_itself
        self._running: dict[Rows, None] = {}
        self._admissions = Turns(signature.options.max_wait_ms / 1000)
        self._numbers, self._turns = itertools.count(), itertools.count(1)
        self._group_turns: dict[Group, int] = {}

    def held(self) -> tuple[int, int]:
        """The running rows or open sequences, and the bytes of their state. Any thread may ask."""
        size = sum(rows.slot.state_bytes for rows in list(self._running))
        if self._sequences:
            return len(self._sequences.kept), size + self._sequences.state_bytes
        return len(self._running), size

    def close(self) -> None:
        if self._sequences:
            self._sequences.close()

    def give_slots(self, ready: list[Rows]) -> list[Rows]:
        """From here on, rows go one by one."""
        singles = [rows.cut(n, n + 1) for rows in ready for n in range(rows.count)]
        for rows in singles:
            rows.slot = Slot(next(self._numbers), rows.request.arrived)
            rows.context = rows.context or [{}]
            if self._sequences:
                self._sequences.restore(rows)
            self._store.reserve(rows)
        return singles

    def allow(self, waiting: list[Rows]) -> list[Rows]:
        """Those of the rows whose next step the budget has room for, by level and age.

        Running rows come before new ones. The first of them may always go on, and so may a new row
        when none is running, so that a full store never stands still.
        """
        waiting.sort(key=lambda rows: (rows.level, rows.slot.number))
        if self._sequences:
            return waiting  # A sequence is turned away when it starts, or not at all.
        room = self._options.max_state_bytes - self.held()[1] - self._promised_bytes
        running = [rows for rows in waiting if rows.slot.is_running]
        allowed: set[Rows] = set()
        for rows in running:
            growth = self._store.growth(rows)
            if growth <= max(room, 0) or not allowed:
                allowed.add(rows)
                room -= growth
        is_short = len(allowed) < len(running)
        blocked_level = math.inf
        for rows in self._in_admission_order([r for r in waiting if not r.slot.is_running]):
            if rows.level >= blocked_level:
                continue
            growth = self._store.growth(rows)
            while growth > room and running and running[-1].level > rows.level:
                victim = running.pop()
                freed = victim.slot.state_bytes
                if self._store.evict(victim):
                    self._stop_running(victim)
                    allowed.discard(victim)
                    room += freed
            if (growth > room or is_short) and (allowed or self._running or self._promised_bytes):
                # Urgent rows wait for an aged one only if it is they who have taken its room.
                taken = sum(r.slot.state_bytes for r in self._running if r.level < rows.level)
                if taken and growth <= room + taken:
                    break
                blocked_level = rows.level
                continue
            allowed.add(rows)
            room -= growth
        return [rows for rows in waiting if rows in allowed]

    def _in_admission_order(self, new: list[Rows]) -> list[Rows]:
        if not new:
            return new
        oldest = {rows.level: rows.request.arrived for rows in reversed(new)}
        leading = self._admissions.order(oldest)[0]
        return sorted(new, key=lambda rows: rows.level != leading)

    def candidates(self, allowed: list[Rows], level: int) -> tuple[list[Rows], int, Planner] | None:
        """The rows that may share this level's next step, the index of the one that must be in it,
        and their planner.

        Groups take turns, so prefill and decode alternate. A step costs much the same for more
        rows, so other levels fill it up.
        """
        own = [rows for rows in allowed if rows.level == level]
        if not own:
            return None
        turns = {
            group: self._group_turns.get(group, 0) for group in dict.fromkeys(r.group for r in own)
        }
        group = min(turns, key=turns.__getitem__)
        self._group_turns = turns | {group: next(self._turns)}
        own = [rows for rows in own if rows.group == group]
        others = [rows for rows in allowed if rows.level != level and rows.group == group]
        leader = min(range(len(own)), key=lambda index: own[index].slot.last_turn)
        planner = self._planners[own[leader].slot.calls > 0]
        return (own + others)[: planner.max_rows], leader, planner

    def run(self, rows: list[Rows], step: Callable[[], list[Outcome]]) -> list[Outcome]:
        """Takes a step, and keeps its share of the budget from any calls that interrupt it."""
        before = self._promised_bytes
        self._promised_bytes += 0 if self._sequences else sum(map(self._store.growth, rows))
        try:
            return step()
        finally:
            self._promised_bytes = before
            for each in rows:
                if not (each.slot.is_running or self._sequences):
                    self._store.free(each)  # A first step that has failed may have taken memory.

    def gather(self, rows: list[Rows], filler: int) -> Batch:
        return self._store.gather(rows, filler)

    def new_states(self, results: Mapping[str, Any], count: int) -> list[Outputs]:
        """What a step of `count` rows would leave each of them with, for a comparison."""
        states = Carried(self._signature.state, results, count).apart([True] * count)
        pairs = zip(states, self._done(results, count), strict=True)
        return [{**state, self._options.until or "done": done} for state, done in pairs]

    def advance(
        self,
        rows: list[Rows],
        results: Mapping[str, Any],
        outputs: list[Outputs],
        contexts: Sequence[Any],
    ) -> list[Outcome]:
        """Commits a step that succeeded, and says what comes of each row."""
        options, turn, now = self._options, next(self._turns), time.monotonic()
        done = self._done(results, len(contexts))
        if self._signature.shows_until:  # The client then sees that the row did not finish.
            for index, each in enumerate(rows):
                done[index] |= each.slot.steps + 1 >= options.max_steps
        replies = self._store.commit(rows, results, outputs, done)
        finished, unfinished = Computed([], []), Unfinished([])
        outcomes: list[Outcome] = []
        for each, reply, is_done, context in zip(rows, replies, done, contexts, strict=False):
            slot, each.context = each.slot, [copy_value(context) if context else {}]
            if not slot.is_running:
                self._admissions.last_level = each.level
                self._running[each], slot.is_running = None, True
            slot.calls, slot.last_turn = slot.calls + 1, turn
            if isinstance(reply, dict) and options.until:
                slot.steps += 1
                reply = self._take_outputs(each, reply, is_done, now)
            if isinstance(reply, Failure):
                outcomes.append(Failed(each.request, reply))
            elif is_done:
                finished.rows.append(each)
                finished.outputs.append(reply or {})
                if self._sequences:
                    self._sequences.propose(each)
                self._free(each)
            else:
                outcomes += [] if reply is None else [Streamed(each, reply)]
                unfinished.rows.append(each)
                if slot.steps >= options.max_steps:
                    problem = f"the row was not finished after max_steps={options.max_steps} steps"
                    outcomes.append(Failed(each.request, Failure("INTERNAL", problem)))
        return [*outcomes, *([finished] if finished.rows else []), unfinished]

    def free_all_but(self, still_open: Callable[[list[Rows]], list[Rows]]) -> None:
        """Frees the state of the rows whose requests have failed."""
        for rows in self._running.keys() - still_open(list(self._running)):
            self._free(rows)

    def _take_outputs(self, rows: Rows, outputs: Outputs, is_done: bool, now: float) -> Any:
        """What the client gets of this step: all of it in a stream, and otherwise nothing until the
        last."""
        slot, stats = rows.slot, self._stats
        if self._signature.streams:
            durations = stats.between_responses if slot.responded_at else stats.first_responses
            durations.add(rows.level, [now - (slot.responded_at or rows.request.arrived)])
            slot.responded_at = now
            return outputs
        try:
            self._folder.add(slot.outputs, outputs)
            return self._folder.joined(slot.outputs) if is_done else None
        except OutputError as error:
            return Failure("INTERNAL", str(error), is_wrong_output=True)

    def _free(self, rows: Rows) -> None:
        self._store.free(rows)
        self._stop_running(rows)

    def _stop_running(self, rows: Rows) -> None:
        del self._running[rows]
        rows.slot.is_running = False

    def _done(self, results: Mapping[str, Any], rows: int) -> list[bool]:
        key = self._options.until
        if not key:
            return [True] * rows
        try:
            flags = on_host(as_array(results[key]))
        except TypeError as error:
            raise RowError(f"'{key}' {error}") from None
        if flags.shape not in ((rows,), (rows, 1)) or flags.dtype.kind not in "biu":
            found = f"{flags.dtype} of shape {list(flags.shape)}"
            raise RowError(f"'{key}' is {found}, expected a bool for each of {rows} rows")
        return list(flags.ravel().astype(bool).tolist())
