"""The preemptive scheduler's policy: who is held, who is shed, and whose turn it is."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class Entry(Generic[T]):
    item: T
    level: int  # lower is more urgent
    rows: int
    bytes: int
    timeout: float = 0.0  # seconds; 0 means none
    arrived: float = math.nan  # The queue sets it, unless the entry knows an earlier time.
    started: bool = False  # work on it has begun, so it is neither shed nor expired


E = TypeVar("E", bound=Entry[Any])


class Queue(Generic[E]):
    """Strict priority, first come first served within a level, with ageing.

    Once the oldest entry of all has waited `max_wait`, its level gets a turn after each turn of the
    most urgent level. So old work is sure of a share, and a new urgent entry is still next.
    """

    def __init__(
        self, max_rows: int, max_bytes: int, max_wait: float, clock: Callable[[], float]
    ) -> None:
        self.rows = self.bytes = 0
        self.most_urgent: float = math.inf  # The lowest level held. Any thread may read it.
        self._max_rows, self._max_bytes, self._max_wait = max_rows, max_bytes, max_wait
        self._clock = clock
        self._levels: dict[int, OrderedDict[E, None]] = {}  # These are ordered sets, none empty.
        self._last_level = math.inf
        self._next_expiry = math.inf

    def __bool__(self) -> bool:
        return bool(self._levels)

    def __iter__(self) -> Iterator[E]:
        return itertools.chain.from_iterable(self._levels.values())

    def add(self, entry: E) -> list[E]:
        """Returns what is shed: the newest of the least urgent entries, or else this one."""
        rows = self.rows + entry.rows - self._max_rows
        size = self.bytes + entry.bytes - self._max_bytes
        shed = []
        candidates = (
            other
            for level in sorted(self._levels, reverse=True)
            if level > entry.level
            for other in reversed(self._levels[level])
            if not other.started
        )
        while rows > 0 or size > 0:
            other = next(candidates, None)
            if other is None:
                return [entry]
            shed.append(other)
            rows, size = rows - other.rows, size - other.bytes
        for other in shed:
            self.remove(other)
        entry.arrived = self._clock() if math.isnan(entry.arrived) else entry.arrived
        self.most_urgent = min(self.most_urgent, entry.level)
        self._levels.setdefault(entry.level, OrderedDict())[entry] = None
        self.rows += entry.rows
        self.bytes += entry.bytes
        self._next_expiry = min(self._next_expiry, _expiry(entry))
        return shed

    def remove(self, entry: E) -> bool:
        """Returns whether it was held."""
        level = self._levels.get(entry.level)
        if not level or entry not in level:
            return False
        del level[entry]
        if not level:
            del self._levels[entry.level]
            self.most_urgent = min(self._levels, default=math.inf)
        self.rows -= entry.rows
        self.bytes -= entry.bytes
        return True

    def expire(self) -> list[E]:
        """Removes and returns the entries whose timeout has passed."""
        now = self._clock()
        if now < self._next_expiry:
            return []
        expired = [entry for entry in self if _expiry(entry) <= now]
        for entry in expired:
            self.remove(entry)
        self._next_expiry = min(map(_expiry, self), default=math.inf)
        return expired

    def of_level(self, level: int) -> Iterator[E]:
        return iter(self._levels[level])

    def levels(self) -> list[int]:
        return sorted(self._levels)

    def turn(self, below: float = math.inf) -> Iterator[E]:
        """The entries of the level to serve now, oldest first. The slice must hold the first.

        Only levels with a number below `below` take part, and there must be one.
        """
        level = min(self._levels)
        heads = (next(iter(entries)) for each, entries in self._levels.items() if each < below)
        oldest = min(heads, key=lambda entry: (entry.arrived, entry.level))
        if self._last_level <= level and self._clock() - oldest.arrived >= self._max_wait:
            level = oldest.level
        self._last_level = level
        return iter(self._levels[level])

    def extend_turn(self) -> None:
        """The most urgent level gets the next turn too, however old the other work is."""
        self._last_level = math.inf


def _expiry(entry: Entry[Any]) -> float:
    return entry.arrived + entry.timeout if entry.timeout and not entry.started else math.inf
