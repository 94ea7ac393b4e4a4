"""Bounds what the preemptive driver holds, and decides who is shed."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(slots=True)
class _Entry:
    level: int
    rows: int
    bytes: int


class Backlog(Generic[T]):
    """`rows_left` tells how many rows of a request that has started are not finished."""

    def __init__(self, max_rows: int, max_bytes: int, rows_left: Callable[[T], int]) -> None:
        self.rows = self.bytes = 0
        self.levels: Counter[int] = Counter()  # The requests of each level that has any.
        self._max_rows, self._max_bytes, self._rows_left = max_rows, max_bytes, rows_left
        self._entries: dict[T, _Entry] = {}
        self._started: set[T] = set()
        self._unstarted: dict[int, dict[T, None]] = defaultdict(dict)  # By level, oldest first.

    def add(self, request: T, level: int, rows: int, size: int) -> list[T]:
        """Returns what is shed: the newest of the least urgent requests, or else this one."""
        shed: list[T] = []
        if self.rows + rows > self._max_rows or self.bytes + size > self._max_bytes:
            if (found := self._make_room(level, rows, size)) is None:
                return [request]
            self.remove(shed := found)
        self._entries[request], self._unstarted[level][request] = _Entry(level, rows, size), None
        self.levels[level] += 1
        self.rows += rows
        self.bytes += size
        return shed

    def start(self, requests: Iterable[T]) -> None:
        """From now on these cannot be shed."""
        for request in requests:
            if entry := self._entries.get(request):
                self._unstarted[entry.level].pop(request, None)
                self._started.add(request)

    def remove(self, requests: Iterable[T]) -> None:
        for request in requests:
            if entry := self._entries.pop(request, None):
                self._unstarted[entry.level].pop(request, None)
                self._started.discard(request)
                self.rows -= entry.rows
                self.bytes -= entry.bytes
                self.levels[entry.level] -= 1
                if not self.levels[entry.level]:
                    del self.levels[entry.level], self._unstarted[entry.level]

    def _make_room(self, level: int, rows: int, size: int) -> list[T] | None:
        """Less urgent work that has started cannot be shed, so it does not count."""
        stuck_rows = stuck_bytes = 0
        for request in self._started:
            entry = self._entries[request]
            finished = max(entry.rows - self._rows_left(request), 0)
            entry.rows, self.rows = entry.rows - finished, self.rows - finished
            if entry.level > level:
                stuck_rows, stuck_bytes = stuck_rows + entry.rows, stuck_bytes + entry.bytes
        rows, size = self.rows + rows - self._max_rows, self.bytes + size - self._max_bytes
        shed: list[T] = []
        for other in sorted((each for each in self._unstarted if each > level), reverse=True):
            for request in reversed(self._unstarted[other]):
                if rows <= 0 and size <= 0:
                    return shed
                shed.append(request)
                rows, size = rows - self._entries[request].rows, size - self._entries[request].bytes
        return shed if rows <= stuck_rows and size <= stuck_bytes else None
