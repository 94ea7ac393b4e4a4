"""The one loop: asks a policy for the next call, runs it, and hands on the outcomes."""

import logging
import math
import time
from collections.abc import Callable
from typing import Protocol

from .._current import current
from .._plan.planner import Planner
from .._spec.config import DISCARD_PARAMETER
from .._tensors.placement import open_device
from .admission import Admission
from .assembler import Assembler
from .definition import Definition
from .isolation import Isolator
from .prediction import Predictor
from .preparation import Preparation
from .records import Call, Log, Outcome, Request, Rows, Server, failures, requests_of
from .responses import ResponseBuilder
from .sequences import Sequences
from .stats import Stats
from .steps import Steps

# Asking the server whether a request is cancelled takes a round trip, and the first question must
# also wake a sleeping thread. The questions may take this share of the time that is at stake.
_QUESTION_SECONDS, _WAKE_SECONDS, _QUESTION_SHARE = 55e-6, 225e-6, 0.02
_LONG_WAIT_SECONDS = 0.05  # After such a wait, the time already waited counts as at stake too.
_JUST_ARRIVED_SECONDS = 0.002  # Until then, the server's own look at the request still holds.


class Policy(Protocol):
    """Decides which rows run next, and when responses leave."""

    def next_call(self, paused: Call | None) -> Call | None:
        """The next call. While a call is paused, only a more urgent one."""

    def respond(self, response: Outcome) -> None: ...

    def take_back(self, rows: list[Rows]) -> None:
        """Receives the rows that a call has left unfinished."""


class Engine:
    """Does the work of one model instance, whenever a policy drives it."""

    def __init__(self, definition: Definition, server: Server, log: Log | None = None) -> None:
        self.server = server
        self.log: Log = log or logging.getLogger("tritonbatch")
        self.signature = signature = definition.signature()
        self.stats = Stats()
        options = signature.options
        self.planner = Planner(options, signature.config.max_batch_size)
        self.device = device = open_device(
            definition.device, self.log.warning, options.arrays, options.torch_threads
        )
        if signature.pads and not options.allowed_lengths:
            device.expect_ragged_shapes()
        self.isolator = isolator = Isolator(options, device, self.log, self.stats)
        hooks = definition.hooks
        self.preparation = Preparation(signature, hooks, isolator, self.stats)
        self.steps = Steps(signature, device) if signature.step_keys else None
        builder = ResponseBuilder(signature, hooks, isolator)
        self.assembler = Assembler(
            builder,
            options.max_fan_out,
            self.stats,
            self.steps.close if self.steps else None,
        )
        self._admission = Admission(signature, hooks, isolator, device, self.preparation.stages)
        self._predictor = Predictor(
            signature, hooks, isolator, device, self.planner, self.stats, self.log, self.steps
        )
        self._asked_at = 0.0

    def admit(self, requests: list[Request], respond: Callable[[Outcome], None]) -> list[Rows]:
        """Opens and checks requests. Returns the rows of the good ones, and answers the others."""
        started = time.perf_counter()
        self.assembler.open(requests)
        self.stats.batches += 1
        self.device.activate()
        if self.steps and self.steps.sequences:
            requests = self._in_sequence(requests, self.steps.sequences, respond)
        outcomes = self._admission.check(requests)
        rows = self._fit_for_calls(self.assembler.collect(outcomes, respond), respond)
        self.stats.stage_seconds["check"] += time.perf_counter() - started
        return rows

    def _in_sequence(
        self, requests: list[Request], sequences: Sequences, respond: Callable[[Outcome], None]
    ) -> list[Request]:
        """The requests that go on with their sequences. The others are answered."""
        accepted, answered = [], []
        for request in requests:
            if refusal := sequences.open(request):
                answered.append(Outcome(request, error=refusal))
            elif request.parameters.get(DISCARD_PARAMETER):
                answered.append(Outcome(request, outputs={}))
            else:
                accepted.append(request)
        self.assembler.collect(answered, respond)
        return accepted

    def run(self, policy: Policy, paused: Call | None = None) -> None:
        """Works until the policy has no further call. A paused call may run this inside itself."""
        while call := policy.next_call(paused):
            current.call = call
            try:
                unfinished = self.assembler.collect(self._perform(call, policy), policy.respond)
                policy.take_back(self._fit_for_calls(unfinished, policy.respond))
            finally:
                current.call = None
            del call, unfinished  # The next call may need their memory.

    def measure(self, rows: list[Rows]) -> Call:
        """The call of `predict` that holds these rows of one group."""
        return Call(rows, self.planner.load(rows, rows[0].group.layout.geometry), rows[0].level)

    def timed_out(self, requests: list[Request]) -> list[Outcome]:
        return failures(requests, "UNAVAILABLE", "the request's timeout expired in the queue")

    def _perform(self, call: Call, policy: Policy) -> list[Outcome]:
        self.device.activate()
        if self.server.is_cancelled:
            self.assembler.collect(self._cancelled(call), policy.respond)
        if self.steps:
            self.assembler.collect(self._overdue(call), policy.respond)
        live = self.assembler.still_open(call.rows)
        if not live:
            return []
        if call.load:
            return self._predictor.run(call, live)
        with self.device.inference():
            return self.preparation.run(live)

    def _cancelled(self, call: Call) -> list[Outcome]:
        """Asks about the call's requests, unless asking would cost more than it can save."""
        now = time.monotonic()
        # Rows that take many steps are asked about again and again, so their wait starts anew.
        waited = now - (self._asked_at if call.rows[0].step else call.rows[0].request.arrived)
        at_stake = self.planner.seconds(call.load) if call.load else 0.0
        if at_stake is not None:
            at_stake += waited if waited >= _LONG_WAIT_SECONDS else 0.0
            cost = _WAKE_SECONDS + _QUESTION_SECONDS * len(call.rows)
            lone_arrival = len(call.rows) == 1 and waited < _JUST_ARRIVED_SECONDS
            if lone_arrival or cost > _QUESTION_SHARE * at_stake:
                return []
        assert self.server.is_cancelled
        self._asked_at = now if call.rows[0].step else self._asked_at
        cancelled = self.assembler.ask(requests_of(call.rows), self.server.is_cancelled)
        return failures(cancelled, "CANCELLED", "the request was cancelled")

    def _overdue(self, call: Call) -> list[Outcome]:
        """A client's timeout also ends rows between their steps."""
        now, running = time.monotonic(), requests_of(rows for rows in call.rows if rows.step)
        late = [each for each in running if 0 < each.timeout < now - each.arrived]
        return failures(late, "UNAVAILABLE", "the request's timeout expired between two steps")

    def _fit_for_calls(self, rows: list[Rows], respond: Callable[[Outcome], None]) -> list[Rows]:
        """Gives new rows their state, and refuses requests with a row too large for any call."""
        if self.steps:
            rows = [started for each in rows for started in self.steps.start(each)]
        if not rows or (not self.signature.prepared and self._fit_together(rows)):
            return rows
        for each in rows:
            if not each.stages_left and not self.planner.fits(
                1, each.size, each.group.layout.geometry
            ):
                refusal = failures([each.request], "INVALID_ARG", self._too_large(each))
                self.assembler.collect(refusal, respond)
        return self.assembler.still_open(rows)

    def _fit_together(self, rows: list[Rows]) -> bool:
        return self.planner.load(rows, rows[0].group.layout.geometry).fits

    def _too_large(self, rows: Rows) -> str:
        options = self.signature.options
        name = max(rows.group.layout.index, key=lambda name: math.prod(rows.inputs[name].shape))
        limits = f"max_bytes={options.max_bytes}"
        if options.max_elements:
            limits = f"max_elements={options.max_elements} and {limits}"
        shape = list(rows.inputs[name].shape[1:])
        return f"input '{name}' has rows of shape {shape}, expected a row that fits {limits}"
