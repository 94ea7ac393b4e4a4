"""Keeps each sequence's state from one of its requests to the next."""

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .._errors import Failure
from .._spec.signature import Signature
from .._tensors.arrays import size_of
from .records import Outcome, Request

_GRACE_SECONDS = 1.0  # State outlives the server's own idle time by this much.
# While the model works, a sequence's next request may be waiting its turn in the server. So such
# time counts towards the sequence's idle time at this rate only.
_BUSY_RATE = 0.1


@dataclass
class _Kept:
    last_seen: float
    state: dict[str, Any] = field(default_factory=dict)  # It is empty until a request succeeds.
    bytes: int = 0


class Sequences:
    def __init__(self, signature: Signature) -> None:
        assert signature.config.sequences
        self._idle_seconds = signature.config.sequences.idle_seconds + _GRACE_SECONDS
        self._max_bytes = signature.options.max_state_bytes
        self._kept: dict[int | str, _Kept] = {}
        self._proposed: dict[Request, dict[str, Any]] = {}
        self.state_bytes = 0
        self._discounted_seconds = 0.0
        self._busy = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._free_idle, name="tritonbatch-idle", daemon=True).start()

    def __len__(self) -> int:
        return len(self._kept)

    def __bool__(self) -> bool:
        return True

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A host holds this around each list of requests."""
        with self._busy:
            started = time.monotonic()
            try:
                yield
            finally:
                self._discounted_seconds += (1 - _BUSY_RATE) * (time.monotonic() - started)

    def _now(self) -> float:
        return time.monotonic() - self._discounted_seconds

    def open(self, request: Request) -> Failure | None:
        """Starts or finds the request's sequence, or says why that cannot be done."""
        assert request.sequence
        name = request.sequence.id
        if request.sequence.starts:
            self._forget(name)
            if self.state_bytes >= self._max_bytes:
                held = f"the running sequences hold {self.state_bytes} bytes of state"
                return Failure("UNAVAILABLE", f"{held}, and max_state_bytes is {self._max_bytes}")
            self._kept[name] = _Kept(self._now())
        if name not in self._kept:
            return Failure("INVALID_ARG", "the model has no state for this sequence; start it anew")
        self._kept[name].last_seen = self._now()
        return None

    def state_of(self, request: Request) -> dict[str, Any]:
        assert request.sequence
        return self._kept[request.sequence.id].state

    def propose(self, request: Request, state: dict[str, Any]) -> None:
        """The state that the sequence will have, if this request ends well."""
        self._proposed[request] = state

    def settle(self, response: Outcome) -> None:
        sequence, state = response.request.sequence, self._proposed.pop(response.request, None)
        if sequence and sequence.ends:
            self._forget(sequence.id)
        elif sequence and state and not response.error and (kept := self._kept.get(sequence.id)):
            size = size_of(state.values())
            self.state_bytes += size - kept.bytes
            kept.state, kept.bytes = state, size

    def _forget(self, name: int | str) -> None:
        if kept := self._kept.pop(name, None):
            self.state_bytes -= kept.bytes

    def _free_idle(self) -> None:
        """Triton drops an idle sequence without telling the model."""
        while not self._closed.wait(_GRACE_SECONDS):
            with self._busy:
                oldest = self._now() - self._idle_seconds
                for name in [name for name, kept in self._kept.items() if kept.last_seen < oldest]:
                    self._forget(name)

    def close(self) -> None:
        self._closed.set()
