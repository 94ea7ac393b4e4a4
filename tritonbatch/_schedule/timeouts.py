"""Ends the requests whose time has run out."""

import math
import time
from collections.abc import Iterable

from .._errors import Failure
from .._spec.signature import Signature
from .records import Failed, Request, Rows

_IN_QUEUE = Failure("UNAVAILABLE", "the request's timeout expired in the queue")
_BETWEEN_STEPS = Failure("UNAVAILABLE", "the request's timeout expired between two steps")


class Timeouts:
    """A timeout bounds the wait for a request's first call. The client's own timeout also bounds
    all of its steps."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._deadlines: dict[Request, tuple[float, Failure]] = {}
        self._earliest = math.inf

    def add(self, rows: list[Rows]) -> None:
        for each in rows:
            if seconds := self._signature.config.timeout(each.level, each.request.timeout):
                self._set(each.request, seconds, _IN_QUEUE)

    def start(self, rows: list[Rows]) -> None:
        for request in (each.request for each in rows):
            had_deadline = self._deadlines.pop(request, None)
            if had_deadline and request.timeout and self._signature.options.until:
                self._set(request, request.timeout, _BETWEEN_STEPS)

    def forget(self, requests: Iterable[Request]) -> None:
        for request in requests:
            self._deadlines.pop(request, None)

    def expire(self) -> list[Failed]:
        now = time.monotonic()
        if now < self._earliest:
            return []
        late = [request for request, (deadline, _) in self._deadlines.items() if deadline <= now]
        expired = [Failed(each, self._deadlines.pop(each)[1]) for each in late]
        self._earliest = min((each for each, _ in self._deadlines.values()), default=math.inf)
        return expired

    def _set(self, request: Request, seconds: float, failure: Failure) -> None:
        self._deadlines[request] = (request.arrived + seconds, failure)
        self._earliest = min(self._earliest, request.arrived + seconds)
