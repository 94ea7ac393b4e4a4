"""Checks each request by itself, before it may share anything with another."""

from typing import Any

from .._errors import OutputError, RequestError
from .._spec.config import LEVEL_PARAMETER
from .._spec.fields import InputField
from .._spec.signature import Signature
from .._tensors.checks import outside_bounds
from .._tensors.layout import Layout, default_for
from .hooks import Hooks, with_parameters
from .isolation import Isolator
from .job import Group, Job, Piece


class Admission:
    def __init__(
        self, signature: Signature, hooks: Hooks, isolator: Isolator, on_gpu: bool
    ) -> None:
        self._signature = signature
        self._hooks = hooks
        self._isolator = isolator
        self._on_gpu = on_gpu
        self._layout = Layout(signature.received)
        self._group = Group(self._layout)
        self._optional = [field for field in signature.received if field.default is not None]
        self._group_by = signature.options.group_by

    def admit(self, jobs: list[Job]) -> list[Piece]:
        """One piece for each good request. The others get their error."""
        signature = self._signature
        always = self._optional or not signature.batched
        if always or signature.config.levels:
            for job in jobs:
                if always or job.parameters:
                    self._isolator.alone("reading the request", job, self._complete)
        jobs = [job for job in jobs if job.error is None]
        requests: list[Any] = [job.inputs for job in jobs]
        if signature.received:
            verdicts: list[Any] = self._layout.checking.inspect(requests)
            if self._on_gpu:
                verdicts = outside_bounds(self._layout, requests, verdicts)
        else:
            verdicts = [count_rows(request) for request in requests]
        pieces = []
        layout, group = self._layout, self._group
        for job, verdict in zip(jobs, verdicts, strict=True):
            if type(verdict) is str:
                job.fail("INVALID_ARG", verdict)
                continue
            job.rows, size = verdict
            if not job.rows:
                job.fail(
                    "INVALID_ARG",
                    f"input '{next(iter(job.inputs))}' has no rows, expected 1 or more",
                )
                continue
            if self._group_by or layout.rigid:
                group = Group.of(layout, self._grouping(job), size)
            pieces.append(Piece(job, job.inputs, job.rows, size, group))
        if self._hooks.check:
            for piece in pieces:
                self._isolator.alone("check", piece.job, self._check)
            pieces = [piece for piece in pieces if piece.job.error is None]
        return pieces

    def _grouping(self, job: Job) -> tuple[tuple[str, type, Any], ...]:
        sent = job.parameters
        return tuple(
            (name, type(sent[name]), sent[name]) for name in self._group_by if name in sent
        )

    def _check(self, job: Job) -> None:
        if self._hooks.check:
            sent = job.inputs
            if not self._signature.batched:
                sent = {name: value[0, ...] for name, value in sent.items()}
            verdict = self._hooks.check(with_parameters(sent, job.parameters))
            if verdict is not None:  # False or a message must not pass for consent
                raise OutputError(
                    f"check returned a {type(verdict).__name__}, expected None. "
                    "To refuse a request, raise tb.RequestError"
                )

    def _complete(self, job: Job) -> None:
        if job.error:
            return
        if self._signature.config.levels:
            job.level = self._level(job)
        if not self._signature.batched:
            job.inputs = {name: value[None] for name, value in job.inputs.items()}
        for field in self._optional:
            if field.name not in job.inputs:
                rows = next((len(value) for value in job.inputs.values() if value.ndim), 1)
                job.inputs[field.name] = default_for(field, rows, self._sizes_for(field, job))

    def _level(self, job: Job) -> int:
        """The level as Triton reads `priority`, with 0 standing for the default."""
        level = job.parameters.get(LEVEL_PARAMETER, 0)
        if isinstance(level, str) and level.isascii() and level.isdigit() and len(level) < 20:
            level = int(level)  # a forwarded header
        levels = self._signature.config.levels
        if type(level) is not int or level < 0:
            raise RequestError(
                f"parameter {LEVEL_PARAMETER} is {level!r:.40}, "
                f"expected an integer from 1 to {levels}"
            )
        return level if level <= levels else 0

    def _sizes_for(self, field: InputField, job: Job) -> tuple[int, ...]:
        followed = self._signature.followed.get(field.name, [])
        found = {
            tuple(value.shape[axis] for axis in other.axes)
            for other in followed
            if (value := job.inputs.get(other.name)) is not None and value.ndim > len(other.dims)
        }
        if len(found) > 1:
            raise RequestError(
                f"input '{field.name}' is missing, and its size is open because "
                f"{[other.name for other in followed]} differ in length"
            )
        return found.pop() if found else (0,) * len(field.axes)


def count_rows(inputs: dict[str, Any]) -> tuple[int, tuple[int, ...]] | str:
    """The kernel's verdict, for inputs that no config describes."""
    counts = {name: len(value) for name, value in inputs.items()}
    if len(set(counts.values())) != 1:
        return f"the inputs have these rows: {counts!r:.200}, expected one or more that agree"
    return max(counts.values()), ()
