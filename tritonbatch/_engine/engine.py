"""The parts of one model instance, and what happens to a list of requests and to a call."""

import contextlib
import math
import time
import traceback
from collections.abc import Callable

from .._log import log as library_log
from .._schedule.neighbours import Neighbours
from .._schedule.pauses import running
from .._schedule.planner import Planner
from .._schedule.records import Call, Request, Rows, StageCall
from .._tensors.placement import open_device
from .._tensors.threads import limit_threads, use_threads
from .admission import Admission
from .assembler import Assembler
from .cancellation import find_cancelled
from .definition import Definition
from .isolation import Isolator
from .lone_check import LoneCheck
from .prediction import Predictor
from .preparation import Preparation
from .records import HostCapabilities, Log, Respond, failures
from .reentry import Reentry
from .responses import ResponseBuilder
from .stats import Stats
from .stepping import Ordering, Stepping


class Engine:
    """`add_steps` is for a model with state. It makes the attributes `steps` and `sequences`.

    Attributes:
        neighbours: The server's other instances. A host that knows of any sets it.
        shares_threads: Whether torch takes fewer threads while those are busy.
    """

    def __init__(
        self,
        definition: Definition,
        host: HostCapabilities,
        log: Log | None = None,
        add_steps: Callable[["Engine"], tuple[Stepping, Ordering | None]] | None = None,
    ) -> None:
        self.host = host
        self.neighbours: Neighbours | None = None
        self.shares_threads = False
        self.log: Log = log or library_log
        self.signature = signature = definition.signature()
        self.stats = stats = Stats(signature.config.level_label)
        options, hooks = signature.options, definition.hooks
        self.planner = Planner(options, signature.config.max_batch_size)
        limit_threads(options)
        self.device = device = open_device(definition.device, self.log.warning, options.arrays)
        if signature.pads and not options.allowed_lengths:
            device.expect_ragged_shapes()
        self.isolator = isolator = Isolator(options, device, self.log, stats)
        self.preparation = Preparation(signature, hooks, isolator, stats, self.log)
        self.steps: Stepping | None = None
        self.sequences: Ordering | None = None
        if add_steps:
            self.steps, self.sequences = add_steps(self)
        builder = ResponseBuilder(signature, hooks, isolator)
        self.assembler = Assembler(builder, host, options.max_fan_out, stats, self.sequences)
        self._admission = Admission(signature, hooks, isolator, device, self.preparation.stages)
        can_repeat = not self.steps or self.steps.can_repeat_steps
        self.lone_check = LoneCheck(signature, can_repeat, stats, self.log)
        in_a_call = (hooks.predict, hooks.postprocess)
        self.reentry = Reentry(in_a_call, options.max_retries > 0, self.log)
        self._predictor = Predictor(
            signature, hooks, isolator, device, stats, self.steps, self.lone_check
        )

    def admit(self, requests: list[Request], respond: Respond) -> list[Rows]:
        """Opens and checks requests. Returns the rows of the good ones, and answers the others."""
        started = time.perf_counter()
        self.assembler.open(requests)
        self.device.activate()
        if self.sequences:
            requests, replies = self.sequences.take_turns(requests)
            self.assembler.finish(replies, respond)
        rows, refusals = self._admission.check(requests)
        if refusals:
            self.assembler.finish(refusals, respond)
        rows = self.assembler.expect(rows)
        if rows and not self.signature.prepared:
            rows = self._make_ready(rows, respond)
        self.stats.stage_seconds["check"] += time.perf_counter() - started
        return rows

    def perform(self, call: Call | StageCall, respond: Respond) -> list[Rows]:
        """Runs the call, and answers what it finishes. Returns the rows that need another."""
        assembler, rows = self.assembler, call.rows
        self.device.activate()
        if self.host.is_cancelled and (gone := find_cancelled(call, assembler.ask_if_cancelled)):
            assembler.collect(failures(gone, "CANCELLED", "the request was cancelled"), respond)
            if not (rows := assembler.still_open(rows)):
                return []
        if self.neighbours and self.neighbours.has_company:
            self._give_way()
        if isinstance(call, StageCall):
            with self.device.inference():
                made = assembler.collect(self.preparation.run(rows), respond)
            return made if rows[0].stages_left > 1 else self._make_ready(made, respond)
        running.pauses = call.pauses
        try:
            return assembler.collect(self._predictor.run(call, rows), respond)
        finally:
            running.pauses = None

    def layer_waiter(self) -> Callable[[], float]:
        """What a call that can be paused does at each layer. A GPU cannot be paused, so the host
        must not run far ahead of it."""
        keep_pace = self.device.pacer()

        def wait() -> float:
            if keep_pace:
                keep_pace()
            return self._give_way()

        return wait

    def _give_way(self) -> float:
        if not (self.neighbours and self.neighbours.has_company):
            return 0.0
        waited = self.neighbours.give_way()
        if self.shares_threads:
            use_threads(self.neighbours.thread_share())
        return waited

    def fail_for_bug(self, requests: list[Request], respond: Respond) -> None:
        with contextlib.suppress(Exception):
            self.log.error(f"a bug in tritonbatch\n{traceback.format_exc()}")
        problem = "a bug in tritonbatch; see the server's log"
        self.assembler.collect(failures(requests, "INTERNAL", problem), respond)

    def _make_ready(self, rows: list[Rows], respond: Respond) -> list[Rows]:
        """For rows whose next call is `predict`."""
        fit_together = (
            not self.signature.prepared
            and self.planner.size(rows, rows[0].group.layout.geometry).fits
        )
        if not fit_together:
            rows = self._reject_oversized(rows, respond)
        return self.steps.give_slots(rows) if self.steps else rows

    def _reject_oversized(self, rows: list[Rows], respond: Respond) -> list[Rows]:
        options = self.signature.options
        limits = f"max_bytes={options.max_bytes}"
        if options.max_elements:
            limits = f"max_elements={options.max_elements} and {limits}"
        for each in rows:
            if not self.planner.fits(1, each.size, each.group.layout.geometry):
                name = max(each.group.layout.index, key=lambda n: math.prod(each.inputs[n].shape))
                found = f"input '{name}' has rows of shape {list(each.inputs[name].shape[1:])}"
                problem = f"{found}, expected a row that fits {limits}"
                self.assembler.collect(failures([each.request], "INVALID_ARG", problem), respond)
        return self.assembler.still_open(rows)
