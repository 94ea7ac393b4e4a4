"""The way of a request: check, decode, plan, collate, predict, split."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._plan.planner import Planner
from .._spec.config import ModelConfig
from .._spec.declarations import Input, Output
from .._spec.dtypes import BYTES
from .._spec.options import Options
from .._spec.signature import Signature
from .._tensors.batch import Batch
from .._tensors.device import open_device
from .._tensors.layout import repeat_row
from .admission import Admission
from .answers import Answers
from .copies import own
from .hooks import Hooks, with_parameters
from .isolation import FATAL, Isolator
from .job import Job, Log, Piece
from .preparation import Preparation
from .stats import Stats

# Asking the server about a request takes a round trip, and the first must wake a sleeping thread.
_ASK_SECONDS, _WAKE_SECONDS = 55e-6, 225e-6
_ASK_SHARE = 0.02  # that it may add to the work it could spare
_LONG_WAIT_SECONDS = 0.05  # after which it is asked anyway, unless the call is a large one


class Runner:
    """Does the work for one model instance. A scheduler decides when, and on which pieces."""

    def __init__(
        self,
        config: ModelConfig,
        hooks: Hooks,
        inputs: Mapping[str, Input] | None,
        outputs: Mapping[str, Output] | None,
        options: Options | None,
        device: str | torch.device,
        log: Log | None = None,
    ) -> None:
        self.log: Log = log or logging.getLogger("tritonbatch")
        self.signature = signature = Signature(
            config,
            inputs,
            outputs,
            options,
            makes_inputs=bool(hooks.read or hooks.preprocess),
            makes_outputs=bool(hooks.write),
        )
        self.options = signature.options
        self.stats = Stats()
        self.planner = Planner(self.options, config.max_batch_size)
        self.device = open_device(device, self.log.warning)
        self.isolator = Isolator(self.options.max_retries, self.log, self.stats)
        self._hooks = hooks
        self._admission = Admission(signature, hooks, self.isolator, self.device.overlaps)
        self._preparation = Preparation(signature, hooks, self.isolator)
        self._answers = Answers(signature, hooks, self.isolator)
        self._staged: tuple[list[Piece], Batch] | None = None

    def in_one_call(self, inputs: Mapping[str, Input], watch: Callable[[Batch], None]) -> "Runner":
        """A runner for the same model that cuts neither by cost, by `max_elements` nor after a
        failure, with some declarations replaced. `watch` sees each batch before the model does."""
        old, hooks = self.signature, self._hooks

        def predict(batch: Batch) -> Any:
            watch(batch)
            return hooks.predict(batch)

        uncut = {"plan": "single", "max_elements": str(2**62), "max_retries": "0"}
        return Runner(
            dataclasses.replace(old.config, parameters={**old.config.parameters, **uncut}),
            dataclasses.replace(hooks, predict=predict),
            {**old.inputs, **inputs},
            old.outputs,
            old.options,
            self.device.torch,
            self.log,
        )

    def admit(self, jobs: list[Job]) -> list[Piece]:
        """Checks and decodes requests. Returns the pieces to compute; other jobs have failed."""
        self.device.activate()
        stats = self.stats
        stats.batches += 1
        arrived = time.perf_counter()
        for job in jobs:
            job.arrived = arrived
            if self.isolator.dead:
                job.fail(*FATAL)
        pieces = self._admission.admit(jobs)
        checked = time.perf_counter()
        stats.stage_seconds["check"] += checked - arrived
        if self.signature.prepared:
            with torch.inference_mode():
                pieces = self._preparation.prepare(pieces)
            stats.stage_seconds["decode"] += time.perf_counter() - checked
        elif pieces and self.load(pieces)[3]:
            return pieces
        for piece in pieces:
            if not self.planner.row_fits(piece, piece.group.layout.geometry):
                piece.job.fail("INVALID_ARG", self._too_large(piece))
        return [piece for piece in pieces if piece.job.error is None]

    def _too_large(self, piece: Piece) -> str:
        name = max(piece.group.layout.index, key=lambda name: math.prod(piece.inputs[name].shape))
        limits = f"max_bytes={self.options.max_bytes}"
        if self.options.max_elements:
            limits = f"max_elements={self.options.max_elements} and {limits}"
        shape = list(piece.inputs[name].shape[1:])
        return f"input '{name}' has rows of shape {shape}, expected a row that fits {limits}"

    def load(self, pieces: list[Piece]) -> tuple[float, float, float, bool]:
        return self.planner.load(pieces, pieces[0].group.layout.geometry)

    def seconds(self, pieces: list[Piece]) -> float | None:
        return self.planner.seconds(pieces, pieces[0].group.layout.geometry)

    def plan(self, pieces: list[Piece]) -> list[list[Piece]]:
        """The calls for pieces of one group."""
        plan = self.planner.plan(pieces, pieces[0].group.layout.geometry)
        if plan is None:
            return [pieces]
        return [
            [pieces[i].cut(first, end) for i, first, end in zip(*call, strict=True)]
            for call in plan
        ]

    def drop_cancelled(self, call: list[Piece], is_cancelled: Callable[[Job], bool]) -> None:
        """Fails the call's cancelled requests, unless asking would cost more than it can spare."""
        seconds = self.seconds(call)
        waited = time.perf_counter() - call[0].job.arrived
        if seconds is not None and waited >= _LONG_WAIT_SECONDS:
            seconds += waited
        if seconds is None or seconds * _ASK_SHARE >= _WAKE_SECONDS + _ASK_SECONDS * len(call):
            for job in dict.fromkeys(piece.job for piece in call):
                if job.error is None and is_cancelled(job):
                    job.fail("CANCELLED", "the request was cancelled")

    def run(self, call: list[Piece], then: list[Piece] | None = None, borrow: bool = False) -> None:
        """Computes one call, and finishes or fails the requests that it completes.

        `then` is the call to stage while this one runs. With `borrow`, outputs may share the
        model's memory, which is safe only if they are copied before it is called again.
        """
        live = [piece for piece in call if piece.job.error is None]

        def work(some: list[Piece]) -> None:
            self._call(some, then if some is live else None, borrow and some is live)

        if live:
            self.isolator.together("predict", live, work, self)

    def fits_memory(self, pieces: list[Piece]) -> bool:
        rows, elements, *_ = self.load(pieces)
        return elements <= self.planner.ceiling or rows == min(self.options.allowed_rows, default=1)

    def stay_within(self, halves: list[list[Piece]]) -> None:
        worked = max(self.load(half)[1] for half in halves)
        if worked < self.load(halves[0] + halves[1])[1]:  # filler may make a half as large
            self.planner.ceiling = min(self.planner.ceiling, worked)

    def _call(self, pieces: list[Piece], then: list[Piece] | None, borrow: bool) -> None:
        started = time.perf_counter()
        staged, self._staged = self._staged, None
        rows, elements, real, _ = self.load(pieces)
        batch = staged[1] if staged and staged[0] == pieces else self._collate(pieces, int(rows))
        del staged
        collated = time.perf_counter()
        with torch.inference_mode():
            wishes, results = self._answers.select(self._predict(batch), pieces, batch)
            wait = self.device.fetch(results, self.options.keep_on_device)
            if then and self.device.overlaps:
                self._stage(then)
            fetched = wait()
            predicted = time.perf_counter()
            self._answers.deliver(wishes, fetched, pieces, batch, borrow)
        if self.options.keep_on_device:
            self.device.settle()
        ended = time.perf_counter()

        self.planner.costs.observe(rows, elements, ended - started)
        stats = self.stats
        stats.calls += 1
        stats.real_elements += real
        stats.padding_elements += elements - real
        stats.stage_seconds["collate"] += collated - started
        stats.stage_seconds["predict"] += predicted - collated
        stats.stage_seconds["split"] += ended - predicted
        stats.rows += sum([piece.rows for piece in pieces])
        stats.note_waits([piece.job for piece in pieces if not piece.start], started)

    def _stage(self, pieces: list[Piece]) -> None:
        # If this fails, the call is collated again in its own turn, where a failure is its own.
        with contextlib.suppress(MemoryError, RuntimeError):
            self._staged = (pieces, self._collate(pieces, int(self.load(pieces)[0])))

    def _collate(self, pieces: list[Piece], rows: int) -> Batch:
        group = pieces[0].group
        requests: list[Any] = [piece.inputs for piece in pieces]
        context = []
        if pieces[0].context:
            context = [row for piece in pieces for row in piece.context or ()]
        if self.options.allowed_rows and (filler := rows - sum(piece.rows for piece in pieces)):
            # Copies of a real row are valid input for any model.
            model = min(pieces, key=lambda piece: piece.size)
            shaped = model.inputs.items()
            requests.append({k: repeat_row(v[:1], (filler, *v.shape[1:])) for k, v in shaped})
            context += (model.context or [])[:1] * filler
        # The planner has kept the call within max_bytes, lengths and offsets aside.
        batch = self.device.collate(group.layout, requests, 2**62)
        if self.signature.prepared:  # the kernel has copied the references to decoded objects only
            for field in group.layout.fields:
                if field.dtype is BYTES:
                    batch[field.name] = own(batch[field.name])
        batch.parameters = group.parameter_values()
        batch.context = list(map(own, context))
        return batch

    def _predict(self, batch: Batch) -> Any:
        if not self.signature.batched:
            context = batch.context
            batch = with_parameters({k: v[0, ...] for k, v in batch.items()}, batch.parameters)
            batch.context = context
        results = self._hooks.predict(batch)
        return self._hooks.postprocess(results, batch) if self._hooks.postprocess else results
