"""Looks for the setting with the most throughput within a latency, in few measurements."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .setting import Setting

MOST_CALLERS = 1024
PROBES = 3  # The measurements that a setting gets when it is tried.
_LEAST_GAIN = 1.04  # A smaller gain may be noise, and is not worth a change.
_LARGE_GAIN = 1.15  # One measurement is enough to show this much.
_AIM = 0.95  # The next number of callers aims at this share of the latency.


class Point(NamedTuple):
    setting: Setting
    callers: int
    throughput: float
    p50_ms: float
    p95_ms: float


class Search:
    """
    Args:
        measure: Gives the point for a setting and a number of callers, or None if it fails. It
            raises TimeoutError once the time is up.
        has_time: Whether another setting may still be tried.

    Attributes:
        points: Every measurement so far.
        is_cut_short: Whether a setting was left untried for lack of time.
    """

    def __init__(
        self,
        measure: Callable[[Setting, int], Point | None],
        p95_ms: float,
        has_time: Callable[[], bool] = lambda: True,
    ) -> None:
        self.points: list[Point] = []
        self.is_cut_short = False
        self._measure = measure
        self._p95_ms = p95_ms
        self._has_time = has_time
        self._is_time_up = False
        self._tried: dict[Setting, Point | None] = {}

    def meets(self, point: Point | None) -> bool:
        return point is not None and point.p95_ms <= self._p95_ms

    def rank(self, point: Point | None) -> float:
        """Higher is better. Beyond the latency, what counts is how near a point comes to it."""
        if point is None:
            return -math.inf
        return math.log(1 + point.throughput) if self.meets(point) else -math.log1p(point.p95_ms)

    def _gains(self, point: Point | None, over: Point, gain: float = _LEAST_GAIN) -> bool:
        return self.rank(point) > self.rank(over) + math.log(gain)

    def best_of(
        self, setting: Setting, callers: int, probes: int, to_beat: float = 0
    ) -> Point | None:
        """The setting's best point, from up to so many measurements. It starts at `callers`.

        Until one meets the latency it goes on, down to one caller, while it can still measure. It
        gives up once it is clear that the setting cannot reach the throughput `to_beat`.
        """
        found: list[Point] = []
        while point := self._in_time(setting, callers):
            found.append(point)
            callers = self._next_callers(found)
            if callers <= point.callers and _LARGE_GAIN * point.throughput < to_beat:
                break  # It can take no more callers, and fewer would bring even less.
            if met := list(filter(self.meets, found)):
                is_known = any(abs(callers - each.callers) <= 0.08 * callers for each in met)
                if is_known or len(found) >= probes or not self._has_time():
                    break
            elif point.callers == 1:
                break
            elif len(found) > probes:
                callers = min(callers, point.callers // 2)  # Small steps have not helped.
        self.points += found
        self._tried[setting] = max(found, key=self.rank, default=None)
        return self._tried[setting]

    def _in_time(self, setting: Setting, callers: int) -> Point | None:
        try:
            return None if self._is_time_up else self._measure(setting, callers)
        except TimeoutError:
            self._is_time_up = self.is_cut_short = True
            return None

    def _next_callers(self, found: list[Point]) -> int:
        """Latency grows in step with the callers once calls are full, and more slowly before."""
        last = found[-1]
        room = _AIM * self._p95_ms / max(last.p95_ms, 1e-3)
        has_full_calls = last.callers >= last.setting.instances * last.setting.max_batch_size
        factor = room if has_full_calls or room < 1 else room**1.5
        callers = round(last.callers * min(factor, 8))
        too_many = [each.callers for each in found if not self.meets(each)]
        return max(min(callers, min(too_many, default=MOST_CALLERS + 1) - 1), 1)

    def climb(self, start: Point, choices: Sequence[Sequence[dict[str, Any]]]) -> Point:
        """Varies one thing at a time, and keeps each change that gains.

        After a large gain an earlier choice may no longer be the best, so it is made again.
        """
        best = start
        settled_at: dict[int, Point] = {}
        while due := [
            number
            for number in range(len(choices))
            if number not in settled_at or self._gains(best, settled_at[number], _LARGE_GAIN)
        ]:
            for base in self._bases(best, choices[due[0]]):
                for setting in [base.setting._replace(**each) for each in choices[due[0]]]:
                    if not self._is_new(setting):
                        continue
                    if not self._has_time():
                        self.is_cut_short = True
                        return best
                    to_beat = best.throughput if self.meets(best) else 0
                    callers = max(base.callers, setting.instances)
                    point = self.best_of(setting, callers, PROBES, to_beat)
                    if point and self._gains(point, best):
                        best = point
            settled_at[due[0]] = best
        return best

    def _bases(self, best: Point, changes: Sequence[dict[str, Any]]) -> list[Point]:
        """The points to try these changes on.

        The best batch size depends on how many instances share the callers. So another number of
        instances that has come close gets the batch sizes too.
        """
        if not any("max_batch_size" in each for each in changes):
            return [best]
        rivals = [
            each
            for each in self.leaders(len(self._tried))
            if each.setting.instances != best.setting.instances
            and not self._gains(best, each, _LARGE_GAIN)
        ]
        return [best, *rivals[:1]]

    def _is_new(self, setting: Setting) -> bool:
        """A limit on rows that the callers do not reach makes no difference."""

        def in_effect(each: Setting, callers: int) -> Setting:
            return each._replace(
                max_batch_size=min(each.max_batch_size, callers + 1),
                max_rows=min(each.max_rows or each.max_batch_size, callers + 1),
            )

        return setting not in self._tried and not any(
            in_effect(setting, each.callers) == in_effect(each.setting, each.callers)
            for each in filter(None, self._tried.values())
        )

    def confirm(self, today: Point, found: Point) -> tuple[Point, Point]:
        """New measurements of today's setting and of the best, which may be today's.

        The best of many measurements has been lucky. If `found` turns out to fall behind one of the
        next best, that one is measured again too.
        """
        rivals = [each for each in self.leaders(3) if each is not today and each is not found]
        before = best = self.best_of(today.setting, today.callers, probes=2) or today
        for earlier in rivals if found is today else [found, *rivals]:
            if earlier is found or (self._gains(earlier, best) and self._has_time()):
                point = self.best_of(earlier.setting, earlier.callers, probes=2)
                if self._is_time_up and self._gains(earlier, best, _LARGE_GAIN):
                    point = point or earlier
                if point and self._gains(point, best):
                    best = point
        return before, best

    def leaders(self, count: int) -> list[Point]:
        """The best points of the best settings."""
        return sorted(filter(None, self._tried.values()), key=self.rank, reverse=True)[:count]
