"""The one slice controller: it turns measured times into the size of the next piece of work.

Urgent work waits for the piece that is running, so pieces should be short. Each piece also has a
fixed cost, so they should not be too short. A piece is a call, a step or a job of decoding.
"""

import statistics
from collections import deque

from .cost import CallSize, Cost, CostModel

SLICE_SECONDS = 0.010
SLICE_FIXED_COSTS = 7  # The default slice spends at most a seventh of its time on the fixed cost.
_PAUSING_FIXED_COSTS = 70  # A call that can be paused may be this many fixed costs long.


class SliceController:
    """Sizes are in the caller's own unit, such as elements, tokens or rows.

    Args:
        stated_ms: The length of a slice, if the author has set one.
        first_size: A piece may be this large before any has been timed.
    """

    def __init__(self, stated_ms: float | None, first_size: int = 0) -> None:
        self.costs = CostModel()
        self._stated_ms, self._first_size = stated_ms, first_size
        self._gap_shares: deque[float] = deque(maxlen=9)

    @property
    def has_seen_pauses(self) -> bool:
        return bool(self._gap_shares)

    def observe(self, size: int, seconds: float) -> None:
        self.costs.observe(CallSize(size, size, size), seconds)

    def observe_gap(self, share: float) -> None:
        """Learns what share of a call's time is its longest stretch with no chance to pause."""
        self._gap_shares.append(share)

    def trusted_size(self) -> float:
        """A fit is not trusted far beyond its samples, so pieces start small and grow."""
        return max(self.costs.largest * (4 if self.costs.cost else 2), self._first_size)

    def seconds(self, cost: Cost, smallest_seconds: float, may_pause: bool = False) -> float:
        """How long the next piece may take, if the smallest one takes `smallest_seconds`."""
        gap = statistics.median(self._gap_shares) if may_pause else 1.0
        if self._stated_ms is not None:
            return max(self._stated_ms / 1000, 1.25 * cost.fixed) / gap
        efficient = min(SLICE_FIXED_COSTS / gap, _PAUSING_FIXED_COSTS) * cost.fixed
        # A fixed cost that is fitted too low gives pieces too small ever to correct it, so a larger
        # one is tried now and then.
        period, multiple = (4, 4.5) if self.costs.calls < 64 else (64, 2.5)
        trial = multiple * smallest_seconds if self.costs.calls % period == 0 else 0.0
        return max(SLICE_SECONDS / gap, efficient, trial)

    def size(self) -> int:
        """The largest piece that fits a slice."""
        cost = self.costs.cost
        if not cost:
            return max(int(self.trusted_size()), 1)
        return self._size_in(cost, self.seconds(cost, cost.seconds(CallSize(1, 1, 1))) - cost.fixed)

    def expected_seconds(self, size: int) -> float:
        return self.costs.seconds(CallSize(size, size, size)) or 0.0

    def spare_size(self) -> int:
        """What can be added to a piece for no more than its fixed cost."""
        cost = self.costs.cost
        return min(self._size_in(cost, cost.fixed), self.size()) if cost else self.size()

    def _size_in(self, cost: Cost, seconds: float) -> int:
        each = max(cost.linear + cost.quadratic, 1e-12)
        return max(int(min(seconds / each, self.trusted_size())), 1)
