"""Decides which rows share a model call. The search itself is in csrc/cuts.hpp."""

import functools
import math
from typing import Any, NamedTuple, Protocol

from .. import _kernel
from .._spec.options import Options, round_up
from .cost import Cost, CostModel

# For each input: elements per position, number of variable axes, bytes per position, packed.
Geometry = tuple[tuple[int, int, int, bool], ...]
# For each call three lists: its items in ascending order, their first rows and their end rows.
# The calls are in the order of their first items.
Plan = list[list[list[int]]]

_CLEAR_SHARE = 0.1  # cutting must save this share of the time
_CLEAR_SECONDS = 200e-6  # and this much, which is below the noise of a timing
_LEAST_FIXED = 20e-6  # the library's own work per call, should a fit find less
_TRIAL_SECONDS = 2e-3  # faster calls have too little to gain from a trial cut
_SLICE_SECONDS = 0.010
_SLICE_FIXED_COSTS = 7  # the default slice spends a seventh of its time on the fixed cost, at most


class Item(Protocol):
    """Rows of one size. `size` lists their variable axes, input by input."""

    rows: int
    size: tuple[int, ...]


class _Row(NamedTuple):
    rows: int
    size: tuple[int, ...]


class Planner:
    def __init__(self, options: Options, max_batch_size: int) -> None:
        self.costs = CostModel()
        self.options = options
        allowed = options.allowed_rows
        filled = round_up(max_batch_size, allowed)
        self.max_rows = (options.max_rows or filled) if max_batch_size else 1
        if allowed:
            self.max_rows = min(self.max_rows, allowed[-1])
        self.ceiling = math.inf  # elements; lowered when memory runs out
        self._wasteful_batches = 0
        self._cutter = functools.lru_cache(maxsize=64)(self._new_cutter)

    def _new_cutter(self, geometry: Geometry) -> _kernel.Cutter:
        options = self.options
        elements = options.max_elements or math.inf
        return _kernel.Cutter(
            geometry, self.max_rows, elements, options.max_bytes, options.allowed_rows
        )

    def load(self, items: list[Any], geometry: Geometry) -> tuple[float, float, float, bool]:
        """For one call on all items: rows, elements, real elements, and whether it is in budget."""
        return self._cutter(geometry).load(items)

    def row_fits(self, item: Item, geometry: Geometry) -> bool:
        return self.load([_Row(1, item.size)], geometry)[3]

    def seconds(self, items: list[Any], geometry: Geometry) -> float | None:
        """The expected time of one call on all items, infinite if that is over budget."""
        rows, elements, _, fits = self.load(items, geometry)
        return self.costs.seconds(rows, elements) if fits and elements <= self.ceiling else math.inf

    def plan(self, items: list[Any], geometry: Geometry) -> Plan | None:
        """The calls to make, or None for one call on the items as they are."""
        cutter = self._cutter(geometry)
        rows, elements, real, fits = cutter.load(items)
        fewest = None
        if not fits or elements > self.ceiling:
            # With a fixed cost above any padding, this is the least padding in the fewest calls.
            fewest = cutter.cut(items, (1.0, 0.5 / max(elements, 1), 0.0), self.ceiling, math.inf)[
                0
            ]
        if self.options.plan == "single" or len(items) == 1 or real == elements:
            return fewest
        cost = self._trial(rows, elements, real) or self._cost()
        if cost is None or all(item.size == items[0].size for item in items):
            return fewest
        if fewest is None:
            plain = cost.seconds(rows, elements)
            if plain - cost.seconds(rows, real) < cost.fixed + _CLEAR_SECONDS:
                return None
        else:
            parts = (
                [_Row(end - first, items[i].size) for i, first, end in zip(*call, strict=True)]
                for call in fewest
            )
            plain = sum(cost.seconds(*cutter.load(call)[:2]) for call in parts)
        cheapest, seconds = cutter.cut(items, cost, self.ceiling, math.inf)
        return cheapest if plain - seconds > max(_CLEAR_SHARE * plain, _CLEAR_SECONDS) else fewest

    def _cost(self) -> Cost | None:
        cost = self.costs.cost
        return cost and Cost(max(cost.fixed, _LEAST_FIXED), cost.linear, cost.quadratic)

    def _trial(self, rows: float, elements: float, real: float) -> Cost | None:
        """A cost that invites a cut, now and then, while too few small calls have been timed.

        Calls of one size cannot tell a fixed cost from a cost per element.
        """
        if real > elements * 2 / 3 or self.costs.calls < 3:
            return None
        seconds = self.costs.seconds(rows, elements) or 0.0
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

    def _slice_seconds(self, cost: Cost) -> float:
        if self.options.time_slice_ms is None:
            return max(_SLICE_SECONDS, _SLICE_FIXED_COSTS * cost.fixed)
        return max(self.options.time_slice_ms / 1000, 1.25 * cost.fixed)

    def slices(self, items: list[Any], geometry: Geometry) -> Plan:
        """The cheapest calls that each fit a time slice, or hold a single row."""
        # A fit is not trusted far beyond its samples, so calls start small and grow.
        cost = self._cost()
        most = min(self.ceiling, self.costs.largest * (4 if cost else 2))
        if cost is None:
            return self._cutter(geometry).cut(items, (1.0, 1 / (most + 1), 0.0), most, math.inf)[0]
        seconds, calls = self._slice_seconds(cost), self.costs.calls
        early = calls < 64
        if self.options.time_slice_ms is None and calls % (4 if early else 64) == 0:
            # A fixed cost that is fitted too low gives slices too short ever to correct it.
            row = cost.seconds(*self.load([_Row(1, items[0].size)], geometry)[:2])
            seconds = max(seconds, (4.5 if early else 2.5) * row)
        return self._cutter(geometry).cut(items, cost, most, seconds)[0]
