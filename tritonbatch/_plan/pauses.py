"""Decides when a running call gives way to more urgent work, and keeps account of the time."""

import time
from collections.abc import Callable


class Pauses:
    """The pauses of one call.

    A call may be paused for `allowance` seconds, and beyond that for as long as it has run itself.
    So a burst of urgent work passes at once, and a flood of it cannot hold the call up for ever.

    Attributes:
        seconds: How long the call has been paused.
        enabled: It turns false when there is no memory for a second call beside this one.
        in_own_stages: Whether it may also pause between the library's own stages.
    """

    def __init__(
        self,
        allowance: float,
        is_wanted: Callable[[], bool],
        run_urgent_work: Callable[["Pauses"], None],
        keep_pace: Callable[[], None] | None = None,
    ) -> None:
        """`keep_pace` keeps the host from running far ahead of a GPU, which cannot be paused."""
        self.seconds = 0.0
        self.enabled = self.in_own_stages = True
        self._allowance = allowance
        self._is_wanted = is_wanted
        self._run_urgent_work = run_urgent_work
        self._keep_pace = keep_pace
        self._started = self._last_chance = time.perf_counter()
        self._paused_at: float | None = None
        self._longest_gap = 0.0
        self.met_a_layer = False

    def own_time(self) -> float:
        """A clock that stands still while the call is paused."""
        return time.perf_counter() - self.seconds

    def may_last(self) -> bool:
        now = time.perf_counter()
        paused = self.seconds + (0.0 if self._paused_at is None else now - self._paused_at)
        return self.enabled and paused < self._allowance + (now - self._started - paused)

    def between_layers(self) -> None:
        self.met_a_layer = True
        if self._keep_pace:
            self._keep_pace()
        self._offer()

    def between_stages(self) -> None:
        if self.in_own_stages:
            self._offer()

    def longest_gap_share(self) -> float:
        """The share of the call's own time that passed with no chance to pause."""
        now = time.perf_counter()
        longest = max(self._longest_gap, now - self._last_chance)
        return longest / max(now - self._started - self.seconds, longest, 1e-9)

    def _offer(self) -> None:
        now = time.perf_counter()
        if now - self._last_chance > self._longest_gap:
            self._longest_gap = now - self._last_chance
        self._last_chance = now
        if self._is_wanted() and self.may_last():
            self._paused_at = now
            self._run_urgent_work(self)
            self._paused_at, self._last_chance = None, time.perf_counter()
            self.seconds += self._last_chance - now
