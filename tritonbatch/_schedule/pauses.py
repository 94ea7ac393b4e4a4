"""Decides when a running call gives way to more urgent work, and keeps account of the time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any


class _Running(threading.local):
    pauses: Any = None  # Those of the call that this thread works on, if it may be paused.


# The author's `predict` stands between the scheduler and a network's layers, so no argument could
# carry this to them.
running = _Running()


@contextlib.contextmanager
def using(pauses: "Pauses | None") -> Iterator[None]:
    before, running.pauses = running.pauses, pauses
    try:
        yield
    finally:
        running.pauses = before


class Pauses:
    """The pauses of one call.

    A call may be paused for `allowance` seconds, and beyond that for as long as it has run itself.
    So a burst of urgent work passes at once, and a flood of it cannot hold the call up for ever.

    Args:
        is_wanted: Tells whether this instance has more urgent work.
        run_urgent_work: Runs that work. It is told whether `predict` may be entered meanwhile.
        at_each_layer: Waits for whatever else must go first, and returns the seconds waited.

    Attributes:
        seconds: How long the call has been paused for this instance's own work.
        enabled: It turns false when no second call can run beside this one.
        in_own_stages: Whether it may also pause between the library's own stages.
        needs_word: Whether it may pause within `predict` only on the author's word.
        is_spoiled: Whether the calls that interrupted it may have changed its answers.
    """

    def __init__(
        self,
        allowance: float = 0.0,
        is_wanted: Callable[[], bool] = bool,
        run_urgent_work: Callable[["Pauses", bool], None] = lambda *_: None,
        at_each_layer: Callable[[], float] = float,
    ) -> None:
        self.seconds = self._waited_seconds = self._longest_gap = 0.0
        self.enabled = self.in_own_stages = True
        self.met_a_layer = self.needs_word = self.is_spoiled = False
        self._allowance, self._is_wanted = allowance, is_wanted
        self._run_urgent_work, self._at_each_layer = run_urgent_work, at_each_layer
        self._started = self._last_chance = time.perf_counter()
        self._paused_at: float | None = None

    def own_time(self) -> float:
        """A clock that stands still while the call is paused."""
        return time.perf_counter() - self.seconds - self._waited_seconds

    def may_last(self) -> bool:
        now = time.perf_counter()
        this_pause = 0.0 if self._paused_at is None else now - self._paused_at
        has_run = now - self._started - self.seconds - self._waited_seconds - this_pause
        return self.enabled and self.seconds + this_pause < self._allowance + has_run

    def between_layers(self, is_reentrant: bool) -> None:
        """`is_reentrant` is the author's word that `predict` may be entered again meanwhile."""
        self.met_a_layer = True
        waited = self._at_each_layer()
        self._waited_seconds += waited
        self._last_chance += waited
        if is_reentrant or not self.needs_word:
            self._offer(is_reentrant)

    def between_stages(self) -> None:
        if self.in_own_stages:
            self._offer(True)

    def longest_gap_share(self) -> float:
        """The share of the call's own time that passed with no chance to pause."""
        longest = max(self._longest_gap, time.perf_counter() - self._last_chance)
        return longest / max(self.own_time() - self._started, longest, 1e-9)

    def _offer(self, is_reentrant: bool) -> None:
        now = time.perf_counter()
        self._longest_gap, self._last_chance = max(self._longest_gap, now - self._last_chance), now
        if self._is_wanted() and self.may_last():
            self._paused_at = now
            self._run_urgent_work(self, is_reentrant)
            self._paused_at, self._last_chance = None, time.perf_counter()
            self.seconds += self._last_chance - now
