"""The one step policy: who runs in the next step, with how many tokens, and who is evicted.

It sees plain numbers only. These are its rules:

1. One level leads the step, by strict priority with a turn for overdue levels. Its rows go first,
   the one that has waited longest at their head, and may use a whole time slice.
2. Rows of other levels fill the step up, as far as that costs little. If they cannot join, as their
   group is another, the room that is left unused adds up to a step of their own.
3. A row that needs memory takes it from the least urgent and newest rows that are behind it.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .rotation import LevelRotation


@dataclass(slots=True, eq=False)
class Demand:
    """What one row needs to make its next output."""

    level: int
    number: int  # An older row has a lower one.
    last_step: float  # When it last took a step, or else when it arrived.
    group: Hashable  # Only rows of one group may share a step.
    is_running: bool  # Whether it holds state.
    tokens_left: int = 1
    least_tokens: int = 1  # The smallest part of those that a step can compute.
    needed_bytes: float = 0  # It must have these before any of the tokens is computed.
    held_bytes: float = 0  # Evicting it would free these.
    shared_work: Hashable = None  # Of the rows that have the same, one computes it for all.

    @property
    def seniority(self) -> tuple[int, int]:
        return self.level, self.number


class Limits(NamedTuple):
    rows: int
    tokens: int  # These fit a time slice.
    spare_tokens: int  # These can be added to a step for no more than its fixed cost.
    free_bytes: float
    can_evict: bool  # Whether a row can make its state again.
    is_beside_paused_step: bool = False  # If so, that step's rows hold memory too.


@dataclass
class Step:
    level: int  # The level that leads it.
    tokens: dict[Demand, int] = field(default_factory=dict)
    evicted: list[Demand] = field(default_factory=list)


class StepPolicy:
    def __init__(self, max_wait: float) -> None:
        self._rotation = LevelRotation(max_wait)
        self._saved_tokens = 0
        self._left_out_level: int | None = None  # Its turn has been saved up for.

    def plan(self, rows: Sequence[Demand], limits: Limits, now: float) -> Step | None:
        """The next step, or None if no row can run."""
        levels: dict[int, list[Demand]] = defaultdict(list)
        for row in sorted(rows, key=lambda row: (row.level, row.last_step, row.number)):
            levels[row.level].append(row)
        oldest = {level: min(each, key=lambda row: row.number) for level, each in levels.items()}
        overdue = [oldest[level] for level in self._rotation.overdue(now) if level in levels]
        order = self._rotation.order(levels, now)
        if self._left_out_level in order and order[0] == min(levels):
            order.sort(key=lambda level: level != self._left_out_level)
        for level in order:
            for group in dict.fromkeys(row.group for row in levels[level]):
                memory = _Memory(rows, overdue, limits)
                if step := _fill(level, group, levels, memory, limits):
                    self._rotation.count_turn(level, levels, now)
                    for row in oldest.values():
                        if step.tokens.get(row) == row.tokens_left:
                            self._rotation.count_progress(row.level)
                    self._save_unused_room(step, rows, limits, min(levels))
                    return step
        return None

    def _save_unused_room(
        self, step: Step, rows: Sequence[Demand], limits: Limits, most_urgent: int
    ) -> None:
        used = sum(step.tokens.values())
        left_out = [row for row in rows if row.level > step.level and row not in step.tokens]
        was_saved_for, self._left_out_level = step.level == self._left_out_level, None
        if step.level != most_urgent:
            self._saved_tokens -= (limits.spare_tokens + used) * was_saved_for
        elif not left_out:
            self._saved_tokens = 0
        elif len(step.tokens) < limits.rows and used < limits.tokens:
            first = min(left_out, key=lambda row: row.last_step)
            price = limits.spare_tokens + first.least_tokens
            lent = sum(count for row, count in step.tokens.items() if row.level != step.level)
            saved = self._saved_tokens + max(limits.spare_tokens - lent, 1)
            self._saved_tokens = min(saved, price)
            self._left_out_level = first.level if saved >= price else None


def _fill(
    leading: int,
    group: Hashable,
    levels: dict[int, list[Demand]],
    memory: "_Memory",
    limits: Limits,
) -> Step | None:
    """The step of one group that a level would lead, or None if none of its rows can run."""
    step, claimed, room = Step(leading, evicted=memory.evicted), set(), limits.tokens
    for level in sorted(levels, key=lambda level: level != leading):
        members = [row for row in levels[level] if row.group == group]
        # New rows start only while a step could hold all the running ones.
        places = limits.rows - len(step.tokens) - sum(row.is_running for row in members)
        chosen = []
        for row in members:
            fits = row.least_tokens <= room or not step.tokens
            has_place = len(step.tokens) < limits.rows and (row.is_running or places > 0)
            if fits and has_place and row.shared_work not in claimed and memory.grant(row):
                chosen.append(row)
                step.tokens[row], room = row.least_tokens, room - row.least_tokens
                places -= not row.is_running
                claimed |= {row.shared_work} - {None}
        if not step.tokens:
            return None
        # Each of these rows advances. The rest of the room goes to their prompts, oldest first.
        for row in sorted(chosen, key=lambda row: row.number):
            more = max(min(row.tokens_left - step.tokens[row], room), 0)
            step.tokens[row], room = step.tokens[row] + more, room - more
        room = min(room, limits.spare_tokens)
    return step


class _Memory:
    """The account of memory while one step is filled.

    Args:
        overdue: The oldest row of each overdue level. New rows may not take the memory that it has
            or needs, or a flood of them would starve it.
    """

    def __init__(self, rows: Sequence[Demand], overdue: list[Demand], limits: Limits) -> None:
        self.evicted: list[Demand] = []
        self._rows, self._overdue, self._limits = rows, overdue, limits
        self._free = limits.free_bytes
        self._granted: set[Demand] = set()
        self._running = sorted((r for r in rows if r.is_running), key=lambda row: row.seniority)

    def grant(self, row: Demand) -> bool:
        """Gives the row the memory that it needs, if that can be had."""
        if row in self.evicted:
            return False
        if row.needed_bytes and self._free < math.inf:
            victims = self._victims_for(row)
            if victims is None or not (row.is_running or self._spares_overdue_rows(row)):
                return False
            self._free += sum(each.held_bytes for each in victims) - row.needed_bytes
            self._running = [each for each in self._running if each not in victims]
            self.evicted += victims
        self._granted.add(row)
        return True

    def _victims_for(self, row: Demand) -> list[Demand] | None:
        """The rows to evict so that this one fits, or None if it cannot fit now."""
        others = [each for each in self._running if each is not row]
        candidates = [
            each
            for each in others
            if self._limits.can_evict
            and each.seniority > row.seniority
            and each not in self._granted
            and (row.is_running or each not in self._overdue)
        ]
        victims: list[Demand] = []
        free = self._free
        while free < row.needed_bytes + self._kept_for(row, others):
            if not candidates:
                return victims if self._must_go_on(row, others) else None
            victims.append(victim := candidates.pop())
            others.remove(victim)
            free += victim.held_bytes
        return victims

    def _kept_for(self, row: Demand, running: list[Demand]) -> float:
        """The memory that the row must leave to others. A new row leaves the running ones room to
        grow. State that cannot be evicted must not take what a row before it waits for."""
        waiting = [] if row.is_running else running
        if not (self._limits.can_evict or row in self._overdue):
            before = (each for each in self._rows if each.seniority < row.seniority)
            waiting = [*waiting, *(each for each in before if each.is_running == row.is_running)]
        return sum(each.needed_bytes for each in waiting if each not in self._granted)

    def _must_go_on(self, row: Demand, others: list[Demand]) -> bool:
        """Whether nothing will free memory unless this row runs, whatever the budget says."""
        if self._limits.is_beside_paused_step:
            return False
        if row.is_running and not self._limits.can_evict:
            return row is self._running[0]
        return not (others or self._granted)

    def _spares_overdue_rows(self, row: Demand) -> bool:
        """Whether each less urgent one will fit once the rows that came before it have ended."""
        holders = [*self._running, *(each for each in self._granted if not each.is_running)]
        for owed in self._overdue:
            if owed.level > row.level and not owed.is_running and owed not in self._granted:
                earlier = [r for r in holders if r.number < owed.number or r.level >= owed.level]
                coming_free = self._free + sum(each.held_bytes for each in earlier)
                if holders and coming_free < row.needed_bytes + owed.needed_bytes:
                    return False
        return True
