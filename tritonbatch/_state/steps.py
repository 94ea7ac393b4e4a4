"""Takes rows through their steps, and keeps their state within its budget."""

import itertools
import math
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._engine.engine import Engine
from .._engine.records import Computed, Outcome, Outputs, Streamed, Unfinished
from .._errors import Failure, OutputError, RowError
from .._schedule.planner import Planner
from .._schedule.records import Call, Failed, Paused, Rows
from .._schedule.slices import SliceController
from .._schedule.step_policy import Demand, Limits, StepPolicy
from .._tensors.arrays import as_array, on_host
from .._tensors.batch import Batch
from .._tensors.carried import Carried
from .._tensors.copies import copy_value
from .folding import Folder
from .sequences import Sequences
from .store import Slot, Store

_FIRST_STEP_TOKENS = 64  # While its cost is unknown, a step may take this many tokens.


class Steps:
    """The step policy chooses, the store holds the state, and this class joins the two."""

    def __init__(self, engine: Engine, store: Store, sequences: Sequences | None) -> None:
        signature = self._signature = engine.signature
        options = self._options = signature.options
        self._engine, self._stats = engine, engine.stats
        self._store, self._sequences, self._folder = store, sequences, Folder(signature)
        self.can_repeat_steps = store.can_repeat_steps
        self._policy = StepPolicy(options.max_wait_ms / 1000)
        self._slices = SliceController(options.time_slice_ms, _FIRST_STEP_TOKENS)
        # A first step, or prefill, costs far more for each element than a later one.
        self._planners = (engine.planner, Planner(options, signature.config.max_batch_size))
        self._running: dict[Rows, None] = {}
        self._numbers = itertools.count()

    def held(self) -> tuple[int, int]:
        """The running rows or open sequences, and the bytes of their state. Any thread may ask."""
        if self._sequences:
            return len(self._sequences.kept), self._sequences.state_bytes
        return len(self._running), self._store.used_bytes

    def close(self) -> None:
        if self._sequences:
            self._sequences.close()

    def give_slots(self, ready: list[Rows]) -> list[Rows]:
        """From here on, rows go one by one."""
        singles = [rows.cut(n, n + 1) for rows in ready for n in range(rows.count)]
        for rows in singles:
            arrived = rows.request.arrived
            rows.slot = Slot(next(self._numbers), asked_at=arrived, last_step=arrived)
            rows.context = rows.context or [{}]
            if self._sequences:
                self._sequences.restore(rows)
            self._store.start(rows)
        return singles

    def next_step(self, lines: list[list[Rows]], paused: Paused | None) -> Call | None:
        """Carries out what the policy chooses from the lines, which hold the rows of each level."""
        most_rows = self._engine.planner.max_rows
        # Rows that have taken a step are at the front of their line.
        fronts = (line[: len(self._running) + 2 * most_rows] for line in lines)
        waiting = {self._demand(rows): rows for front in fronts for rows in front}
        # A sequence is turned away when it starts, or not at all.
        free = math.inf if self._sequences else self._store.free_bytes()
        tokens = self._slices.size() if self._options.until else sys.maxsize
        spare = self._slices.spare_size()
        limits = Limits(most_rows, tokens, spare, free, self._store.can_evict, bool(paused))
        step = self._policy.plan(list(waiting), limits, time.monotonic())
        if not step:
            return None
        counts = {waiting[demand]: count for demand, count in step.tokens.items()}
        call = self._first_call(list(counts), step.level, paused)
        if paused and call.planner.memory_share(call.size) > paused.memory_left:
            return None
        # The rows of a paused step cannot join the urgent ones, so they must soon have their turn.
        call.longest_pause = 2 * self._slices.expected_seconds(sum(counts.values()))
        self._stats.evictions += len(step.evicted)
        for demand in step.evicted:
            self._free(waiting[demand])
        for rows in call.rows:
            self._running[rows], rows.slot.is_running = None, True
            rows.slot.tokens = counts[rows]
            self._store.allot(rows)
        return call

    def _demand(self, rows: Rows) -> Demand:
        slot, group = rows.slot, (rows.group, self._engine.lone_check.sharing_key(rows))
        needs = self._store.needs(rows)
        return Demand(rows.level, slot.number, slot.last_step, group, slot.is_running, *needs)

    def _first_call(self, rows: list[Rows], level: int, paused: Paused | None) -> Call:
        """The rows may be too many, or too unlike in size, for one padded call. Those that do not
        go with the first have then waited longest when the next step is planned."""
        planner, geometry = self._planners[rows[0].slot.calls > 0], rows[0].group.layout.geometry
        leader, rows = rows[0], sorted(rows, key=lambda each: (each.level, each.slot.number))
        if plan := planner.plan(rows, geometry):
            rows = [
                rows[n] for n in next(call[0] for call in plan if rows.index(leader) in call[0])
            ]
        return Call(rows, level, planner.size(rows, geometry), planner, paused)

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
        seconds: float,
    ) -> list[Outcome]:
        """Commits a step that succeeded, and says what comes of each row."""
        options, now = self._options, time.monotonic()
        self._slices.observe(sum([each.slot.tokens for each in rows]), seconds)
        done = self._done(results, len(contexts))
        if self._signature.shows_until:  # The client then sees that the row did not finish.
            for index, each in enumerate(rows):
                done[index] |= each.slot.steps + 1 >= options.max_steps
        replies = self._store.commit(rows, results, outputs, done)
        finished, unfinished = Computed([], []), Unfinished([])
        outcomes: list[Outcome] = []
        for each, reply, is_done, context in zip(rows, replies, done, contexts, strict=False):
            slot, each.context = each.slot, [copy_value(context) if context else {}]
            slot.calls, slot.last_step = slot.calls + 1, now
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
