"""Strict priority with ageing: whose turn it is."""

import math
import time
from collections.abc import Mapping


class Turns:
    """Once the oldest request of all has waited `max_wait` seconds, its level gets a turn after
    each turn of the most urgent level. So old work is sure of a share, and new urgent work is next.

    Attributes:
        last_level: The level that had the last turn. Whoever uses the order sets it.
    """

    def __init__(self, max_wait: float) -> None:
        self.last_level = math.inf
        self._max_wait = max_wait

    def order(self, arrivals: Mapping[int, float]) -> list[int]:
        """The order in which to try the levels, given when each one's oldest request came."""
        levels = sorted(arrivals)
        oldest = min(levels, key=arrivals.__getitem__)
        if self.last_level <= levels[0] and time.monotonic() - arrivals[oldest] >= self._max_wait:
            levels.insert(0, levels.pop(levels.index(oldest)))
        return levels
