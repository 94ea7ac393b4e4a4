"""Keeps each sequence's requests in order, and its state from one of them to the next."""

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._engine.records import Reply
from .._errors import Failure
from .._schedule.records import Request, Rows
from .._spec.config import DISCARD_PARAMETER
from .._spec.signature import Signature

_GRACE_SECONDS = 1.0  # State outlives the server's own idle time by this much.
# While the model works, a sequence's next request may be waiting its turn in the server. So such
# time counts towards the sequence's idle time at this rate only.
_BUSY_RATE = 0.1


@dataclass(slots=True)
class _Kept:
    last_seen: float
    state: Any = None  # It is None until a request succeeds.
    bytes: int = 0
    context: dict[str, Any] = field(default_factory=dict)


class Sequences:
    """
    Attributes:
        due: The requests whose turn in their sequences has come, and that are yet to be admitted.
    """

    def __init__(self, signature: Signature) -> None:
        assert signature.config.sequences
        self.due: list[Request] = []
        self.kept: dict[int | str, _Kept] = {}
        self.state_bytes = 0
        self._options = signature.options
        self._idle_seconds = signature.config.sequences.idle_seconds + _GRACE_SECONDS
        self._open: dict[int | str, list[Request]] = {}  # The first of each has its turn.
        self._followers = 0
        self._proposed: dict[Request, _Kept] = {}
        self._busy_since = self._discounted_seconds = 0.0
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._free_idle, name="tritonbatch-idle", daemon=True).start()

    def take_turns(self, arrivals: list[Request]) -> tuple[list[Request], dict[Request, Reply]]:
        """The requests to compute now, and the replies to those that need no computing."""
        replies: dict[Request, Reply] = {}
        with self._lock:
            if not self._open:
                self._busy_since = time.monotonic()
            for request in arrivals:
                assert request.sequence
                if not request.sequence.id:  # Under `direct`, Triton fills idle slots with these.
                    replies[request] = {}
                elif request.sequence.id not in self._open:
                    self._open[request.sequence.id] = [request]
                    self.due.append(request)
                elif self._followers < self._options.max_queue_rows:
                    self._open[request.sequence.id].append(request)
                    self._followers += 1
                else:
                    replies[request] = Failure("UNAVAILABLE", "the queue is full (max_queue_rows)")
            due, self.due, now = self.due, [], self._now()
            for request in due:
                if refusal := self._begin(request, now):
                    replies[request] = refusal
                elif request.parameters.get(DISCARD_PARAMETER):
                    replies[request] = {}
        return [request for request in due if request not in replies], replies

    def restore(self, rows: Rows) -> None:
        assert rows.request.sequence
        if kept := self.kept.get(rows.request.sequence.id):
            rows.slot.state, rows.context = kept.state, [kept.context | rows.context[0]]

    def propose(self, rows: Rows) -> None:
        """The row's state will be its sequence's, if its request ends well."""
        slot = rows.slot
        self._proposed[rows.request] = _Kept(0.0, slot.state, slot.state_bytes, rows.context[0])

    def settle(self, replies: Mapping[Request, Reply]) -> None:
        """Keeps the state of the requests that have ended well, and lets their followers in."""
        with self._lock:
            now, was_busy = self._now(), bool(self._open)
            for request, reply in replies.items():
                assert request.sequence
                name, proposed = request.sequence.id, self._proposed.pop(request, None)
                waiting = self._open.get(name)
                if not waiting or request is not waiting[0]:
                    if waiting and request in waiting:
                        waiting.remove(request)
                        self._followers -= 1
                    continue
                if request.sequence.ends:
                    self._forget(name)
                elif proposed and name in self.kept and not isinstance(reply, Failure):
                    self.state_bytes += proposed.bytes - self.kept[name].bytes
                    self.kept[name], proposed.last_seen = proposed, now
                del waiting[0]
                if request in self.due:
                    self.due.remove(request)
                if waiting:
                    self.due.append(waiting[0])
                    self._followers -= 1
                else:
                    del self._open[name]
            if was_busy and not self._open:
                self._discounted_seconds = time.monotonic() - now

    def close(self) -> None:
        self._closed.set()

    def _begin(self, request: Request, now: float) -> Failure | None:
        """Starts or finds the request's sequence, or says why that cannot be done."""
        assert request.sequence
        name, most = request.sequence.id, self._options.state_budget
        if request.sequence.starts:
            self._forget(name)
            if self.state_bytes >= most:
                held = f"the running sequences hold {self.state_bytes} bytes of state"
                return Failure("UNAVAILABLE", f"{held}, and max_state_bytes is {most}")
            self.kept[name] = _Kept(now)
        if name not in self.kept:
            return Failure("INVALID_ARG", "the model has no state for this sequence; start it anew")
        self.kept[name].last_seen = now
        return None

    def _now(self) -> float:
        now = time.monotonic()
        busy = now - self._busy_since if self._open else 0.0
        return now - self._discounted_seconds - (1 - _BUSY_RATE) * busy

    def _forget(self, name: int | str) -> None:
        if kept := self.kept.pop(name, None):
            self.state_bytes -= kept.bytes

    def _free_idle(self) -> None:
        """Triton drops an idle sequence without telling the model."""
        while not self._closed.wait(_GRACE_SECONDS):
            with self._lock:
                oldest = self._now() - self._idle_seconds
                for name, kept in list(self.kept.items()):
                    if kept.last_seen < oldest and name not in self._open:
                        self._forget(name)
