"""Strict priority that lets no level starve: whose turn it is."""

from collections.abc import Collection


class LevelRotation:
    """The most urgent level goes first. A level that has been passed over for `max_wait` seconds is
    overdue. Overdue levels share every second turn, so new urgent work is always next."""

    def __init__(self, max_wait: float) -> None:
        self._max_wait = max_wait
        self._passed_over_since: dict[int, float] = {}  # The level served least recently is first.
        self._has_urgent_level_had_its_turn = False

    def overdue(self, now: float) -> list[int]:
        waiting = self._passed_over_since.items()
        return [level for level, since in waiting if now - since >= self._max_wait]

    def order(self, levels: Collection[int], now: float) -> list[int]:
        """The order in which to try the levels that have work."""
        by_urgency = sorted(levels)
        if not self._has_urgent_level_had_its_turn:
            return by_urgency
        overdue = [each for each in self.overdue(now) if each in by_urgency[1:]]
        return overdue + [each for each in by_urgency if each not in overdue]

    def count_turn(self, level: int, levels: Collection[int], now: float) -> None:
        """Notes that `level` has taken a turn while the `levels` had work."""
        most_urgent, since = min(levels), self._passed_over_since
        if level in since:
            since[level] = since.pop(level)
        since |= {each: now for each in levels if each > level and each not in since}
        self._passed_over_since = {
            each: time for each, time in since.items() if each in levels and each != most_urgent
        }
        self._has_urgent_level_had_its_turn = level == most_urgent

    def count_progress(self, level: int) -> None:
        """The level's work has advanced within a turn, and so starts its wait anew."""
        self._passed_over_since.pop(level, None)
