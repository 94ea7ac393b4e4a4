"""Decides when it is worth asking the server whether requests have been cancelled."""

import time
from collections.abc import Callable

from .._schedule.records import Call, Request, StageCall, requests_of

# Each question takes a round trip, and the first must also wake a sleeping thread. The questions
# may take this share of the time that is at stake.
_QUESTION_SECONDS, _WAKE_SECONDS, _QUESTION_SHARE = 55e-6, 225e-6, 0.02
_LONG_WAIT_SECONDS = 0.05  # After such a wait, the time already waited counts as at stake too.
_JUST_ARRIVED_SECONDS = 0.002  # Triton has just checked such a request for cancellation.


def find_cancelled(
    call: Call | StageCall, ask: Callable[[list[Request]], list[Request]]
) -> list[Request]:
    rows, now = call.rows, time.monotonic()
    # A row that takes steps is asked about again and again, so it has a clock of its own.
    slots = [each.slot for each in rows] if rows[0].slot else ()
    waited = now - (min(each.asked_at for each in slots) if slots else rows[0].request.arrived)
    if len(rows) == 1 and waited < _JUST_ARRIVED_SECONDS and not slots:
        return []
    at_stake = call.planner.seconds(call.size) if isinstance(call, Call) else 0.0
    if at_stake is not None:
        at_stake += waited if waited >= _LONG_WAIT_SECONDS else 0.0
        if _WAKE_SECONDS + _QUESTION_SECONDS * len(rows) > _QUESTION_SHARE * at_stake:
            return []
    for slot in slots:
        slot.asked_at = now
    return ask(requests_of(rows))
