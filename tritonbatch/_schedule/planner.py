"""Decides which rows share a model call. The search itself is in csrc/batching/cuts.hpp."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from .. import _kernel
from .._spec.options import Options, round_up
from .cost import CallSize, Cost
from .memory import MemoryLimit
from .slices import SliceController

# For each input: elements per position, number of variable axes, bytes per position, whether it is
# packed, and whether max_elements applies to it, which it does not to state.
Geometry = tuple[tuple[int, int, int, bool, bool], ...]
# For each call three lists: its items in ascending order, their first rows and their end rows.
# The calls are in the order of their first items.
Plan = list[list[list[int]]]

# Cutting must save this share of the time, and these seconds, to stand out from the noise.
_LEAST_SAVED_SHARE, _LEAST_SAVED_SECONDS = 0.1, 200e-6
_LEAST_FIXED = 20e-6  # The library's own work for each call takes this long, whatever a fit says.
_TRIAL_SECONDS = 2e-3  # Faster calls have too little to gain from a trial cut.
# A call that can be paused leaves the rest of each budget to the calls that interrupt it.
_PAUSING_MEMORY_SHARE = 0.75


@dataclass
class _Rows:
    """All that the planner reads of an item. `size` lists its variable axes, input by input."""

    count: int
    size: tuple[int, ...]


class Planner:
    """
    Attributes:
        cuts_by_cost: If not, only the budgets cut a call.
    """

    def __init__(self, options: Options, max_batch_size: int) -> None:
        self.controller = SliceController(options.time_slice_ms)
        self.costs = self.controller.costs
        self.options = options
        self.cuts_by_cost = options.plan == "auto"
        allowed = options.allowed_rows
        filled = round_up(max_batch_size, allowed)
        self.max_rows = (options.max_rows or filled) if max_batch_size else 1
        if allowed:
            self.max_rows = min(self.max_rows, allowed[-1])
        self.memory = MemoryLimit()
        self._wasteful_batches = 0
        self._cutter = functools.lru_cache(maxsize=64)(self._new_cutter)

    def _new_cutter(self, geometry: Geometry) -> _kernel.Cutter:
        options = self.options
        budgets = (self.max_rows, options.max_elements or math.inf, options.max_bytes)
        return _kernel.Cutter(geometry, *budgets, options.allowed_rows, options.allowed_lengths)

    def size(self, items: list[Any], geometry: Geometry) -> CallSize:
        """The size of one call on all the items."""
        return tuple.__new__(CallSize, self._cutter(geometry).load(items))

    def fits(self, rows: int, size: tuple[int, ...], geometry: Geometry) -> bool:
        return self.size([_Rows(rows, size)], geometry).fits

    def has_memory(self, size: CallSize) -> bool:
        """Whether the call is within the learned limit, or cannot be made any smaller."""
        fewest_rows = min(self.options.allowed_rows, default=1)
        return size.elements <= self.memory.elements or size.rows == fewest_rows

    def seconds(self, size: CallSize) -> float | None:
        """The expected time of a call. It is infinite beyond a budget, and None while unknown."""
        within = size.fits and size.elements <= self.memory.elements
        return self.costs.seconds(size) if within else math.inf

    def plan(
        self, items: list[Any], geometry: Geometry, whole: CallSize | None = None
    ) -> Plan | None:
        """The calls to make, or None for one call on the items as they are, of the size `whole`."""
        whole = whole or self.size(items, geometry)
        cutter, limit = self._cutter(geometry), self.memory.elements
        fewest = None
        if not whole.fits or whole.elements > limit:
            # With a fixed cost above any padding, this is the least padding in the fewest calls.
            fewest, _ = cutter.cut(items, Cost(1.0, 0.5 / max(whole.elements, 1)), limit, math.inf)
        if not self.cuts_by_cost or whole.rows == 1:
            return fewest
        # Rows of one size gain from a cut only where large calls are known to be slow.
        cost = cost if (cost := self._cost()) and cost.crowding else None
        if whole.real_elements < whole.elements and any(i.size != items[0].size for i in items):
            cost = self._trial(whole) or self._cost()
        if cost is None:
            return fewest
        if fewest is None:
            uncut = cost.seconds(whole)
            unpadded = whole._replace(elements=whole.real_elements)
            at_best = cost._replace(crowding=0.0).seconds(unpadded)
            if uncut - at_best < cost.fixed + _LEAST_SAVED_SECONDS:
                return None
        else:
            calls = (
                [_Rows(end - first, items[i].size) for i, first, end in zip(*call, strict=True)]
                for call in fewest
            )
            uncut = sum(cost.seconds(self.size(call, geometry)) for call in calls)
        cheapest, seconds = cutter.cut(items, cost, limit, math.inf)
        saves = uncut - seconds > max(_LEAST_SAVED_SHARE * uncut, _LEAST_SAVED_SECONDS)
        return cheapest if saves else fewest

    def _cost(self) -> Cost | None:
        cost = self.costs.cost
        return cost._replace(fixed=_LEAST_FIXED) if cost and cost.fixed < _LEAST_FIXED else cost

    def _trial(self, whole: CallSize) -> Cost | None:
        """A cost that invites a cut, now and then, while too few small calls have been timed.

        Calls of one size cannot tell a fixed cost from a cost per element.
        """
        elements = whole.elements
        if whole.real_elements > elements * 2 / 3 or self.costs.calls < 3:
            return None
        seconds = self.costs.seconds(whole) or 0.0
        if seconds < _TRIAL_SECONDS:
            return None
        self._wasteful_batches += 1
        due = self._wasteful_batches & (self._wasteful_batches - 1) == 0  # the 1st, 2nd, 4th, ...
        if not due or self.costs.samples_below(elements / 3) >= 4:
            return None
        fitted = self.costs.cost
        if fitted and fitted.fixed < seconds / 20:
            return None  # the fit invites a cut by itself
        return Cost(seconds / 20, seconds / elements)

    def memory_share(self, size: CallSize) -> float:
        """How much of the tightest of the budgets for memory a call takes."""
        return max(size.budget_share, size.elements / max(self.memory.elements, 1))

    def slices(
        self, items: list[Any], geometry: Geometry, interruptible: bool = False, room: float = 1.0
    ) -> Plan:
        """The cheapest calls that each fit a time slice, or hold a single row.

        `interruptible` tells whether there is a more urgent level, and `room` is the share of the
        budgets for memory that a call may take.
        """
        controller, cutter = self.controller, self._cutter(geometry)
        cost = self._cost() if self.cuts_by_cost else None
        most = controller.trusted_size() if self.cuts_by_cost else 2.0**53
        most = min(self.memory.elements, most)
        may_pause = interruptible and controller.has_seen_pauses
        room *= _PAUSING_MEMORY_SHARE if may_pause else 1.0
        if room < 1:
            whole = self.size(items, geometry)
            most = min(most, max(room, 0) * whole.elements / max(self.memory_share(whole), 1e-12))
        if cost is None:
            return cutter.cut(items, Cost(1.0, 1 / (most + 1)), most, math.inf)[0]
        one_row = cost.seconds(self.size([_Rows(1, items[0].size)], geometry))
        return cutter.cut(items, cost, most, controller.seconds(cost, one_row, may_pause))[0]
