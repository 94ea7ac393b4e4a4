"""Priority between the model instances of one server, which are processes of their own.

Each instance writes its most urgent level on the board. One with less urgent work, on the same
cores or GPU, waits at its next pause. Instances with work of one level share the cores.
"""

import time

from .board import Board, Owner

_UNLEVELLED = 2  # The work of a model that has no levels counts as this one.
_CLAIM_SECONDS = 5.0  # A claim that no new call renews lapses, as when its process hangs.
_LINGER_SECONDS = 0.002  # It outlasts its work for so long, since a client's next request is near.
# A process that has used no processor time for so long waits for something, or has died.
_STALLED_SECONDS = 0.03
_LOOK_SECONDS = 0.001  # The time between two looks at the board.
# Once it has waited for `max_wait`, work may wait only so many times as long as it then runs.
_WAIT_PER_RUN, _LEAST_WAIT_SECONDS = 7, 0.02


class Neighbours:
    """
    Args:
        max_wait: The longest that work gives way at a stretch, in seconds.

    Attributes:
        waited_seconds: All the time for which this instance has given way.
    """

    def __init__(self, board: Board, max_wait: float) -> None:
        self.waited_seconds = 0.0
        self._board, self._own = board, board.owner(board.own_slot)
        self._level = _UNLEVELLED
        self._max_wait = self._patience = max_wait
        self._looked_at = self._running_since = 0.0
        self._rivals: list[tuple[int, Owner]] = []
        self._progress: dict[int, tuple[float, float]] = {}  # By slot: processor time, and when.

    @property
    def has_company(self) -> bool:
        return len(self._board.slots()) > 1

    def has_sibling(self) -> bool:
        """Whether the model has another instance."""
        owners = map(self._board.owner, self._board.slots())
        return sum(each.model == self._own.model for each in owners) > 1

    def announce(self, level: int) -> None:
        """Says that this instance has work, of which this is the most urgent level."""
        self._level = level or _UNLEVELLED
        self._board.write_work(self._level, time.monotonic() + _CLAIM_SECONDS)

    def announce_idle(self) -> None:
        self._board.write_work(self._level, time.monotonic() + _LINGER_SECONDS)

    def thread_share(self) -> int:
        """The threads to compute with now. Less urgent instances need none, since they give way."""
        peers = sum(level <= self._level for level, _ in self._look())
        return max(min(self._own.cores.bit_count() // (1 + peers), self._own.threads), 1)

    def give_way(self) -> float:
        """Waits while another instance computes more urgent work. Returns the seconds waited."""
        started = now = time.monotonic()
        ran, self._running_since = started - self._running_since, started
        self._patience = min(self._patience + _WAIT_PER_RUN * ran, self._max_wait)
        if self._patience < min(_LEAST_WAIT_SECONDS, self._max_wait):
            return 0.0
        while now - started < self._patience and self._is_outranked():
            time.sleep(_LOOK_SECONDS)
            now = self._running_since = time.monotonic()
        self._patience -= now - started
        self.waited_seconds += now - started
        return now - started

    def close(self) -> None:
        self._board.close()

    def _is_outranked(self) -> bool:
        rivals = self._look()
        if not any([level < self._level for level, _ in rivals]):
            return False
        cores, threads = self._own.cores, self._own.threads
        for _, owner in rivals:
            cores, threads = cores | owner.cores, threads + owner.threads
        return bool(self._own.gpu) or threads > cores.bit_count()

    def _look(self) -> list[tuple[int, Owner]]:
        """The other instances that compute on the same GPU or cores, each with its level."""
        now, board, own = time.monotonic(), self._board, self._own
        if now - self._looked_at >= _LOOK_SECONDS:
            rivals = []
            for slot in board.slots():
                level, until = board.work(slot)
                if until > now and slot != board.own_slot:
                    owner = board.owner(slot)
                    is_near = owner.gpu == own.gpu and (own.gpu or owner.cores & own.cores)
                    if is_near and self._is_computing(slot, owner.pid, now):
                        rivals.append((level, owner))
            self._looked_at, self._rivals = now, rivals
        return self._rivals

    def _is_computing(self, slot: int, pid: int, now: float) -> bool:
        """One that only waits, perhaps for this very model, must not hold anyone up."""
        try:
            used = time.clock_gettime(~pid << 3 | 2)  # Linux numbers a process's clock so.
        except OSError:
            return False
        if used != self._progress.get(slot, (None,))[0]:
            self._progress[slot] = used, now
        return now - self._progress[slot][1] < _STALLED_SECONDS
