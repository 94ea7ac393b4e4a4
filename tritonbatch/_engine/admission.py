"""Checks each request by itself, before it may share anything with another."""

import functools
from collections.abc import Mapping, Sequence, Sized
from typing import Any

from .._errors import Failure, OutputError, RequestError
from .._spec.config import LEVEL_PARAMETER
from .._spec.fields import InputField
from .._spec.signature import Signature
from .._tensors.batch import hook_argument
from .._tensors.device import Device
from .._tensors.layout import Layout, Verdict, default_for
from .definition import Hooks
from .isolation import FATAL, Isolator
from .records import Group, Outcome, Request, Rows, failures
from .trimming import Trimmer


class Admission:
    def __init__(
        self, signature: Signature, hooks: Hooks, isolator: Isolator, device: Device, stages: Sized
    ) -> None:
        self._signature = signature
        self._hooks = hooks
        self._isolator = isolator
        self._device = device
        self._stages = len(stages)
        self._layout = Layout(signature.received)
        self._group = Group(self._layout)
        self._optional = [field for field in signature.received if field.default is not None]
        self._group_by = signature.grouping_parameters
        self._trimmer = Trimmer(signature) if signature.trims or signature.grouping_inputs else None
        # With no config and no hook to make the inputs, the declarations say which are needed.
        self._undescribed = not (
            signature.received or hooks.read or hooks.fan_out or hooks.preprocess
        )
        self._one_row_only = signature.streams or bool(signature.config.sequences)
        self._completes = bool(self._optional or self._undescribed or signature.adds_row_axis)

    def check(self, requests: list[Request]) -> list[Outcome]:
        """An outcome for each request: its rows, or its error."""
        if self._isolator.dead:
            return failures(requests, *FATAL)
        refused, candidates = [], []
        for request in requests:
            if request.error:
                refused.append(Outcome(request, error=request.error))
                continue
            rows = Rows(request, request.inputs, 0, (), self._group, 0, self._stages)
            try:
                if request.parameters and self._signature.config.levels:
                    rows.level = self._level(request)
                if self._completes:
                    rows.inputs = self._completed(request.inputs)
                candidates.append(rows)
            except RequestError as error:
                refused += failures([request], "INVALID_ARG", str(error))
        if self._trimmer:
            return [*refused, *map(self._divided, candidates)]
        verdicts = self._verdicts(candidates)
        return refused + [
            self._refusal(rows, verdict) or self._accepted(rows, (rows,))
            for rows, verdict in zip(candidates, verdicts, strict=True)
        ]

    def _verdicts(self, rows: list[Rows]) -> list[Verdict]:
        sent = [each.inputs for each in rows]
        if self._signature.received:
            return self._device.inspect(self._layout, sent)
        return list(map(count_rows, sent))

    def _divided(self, rows: Rows) -> Outcome:
        """The outcome of a request whose rows may differ in their real sizes or their group."""
        assert self._trimmer
        try:
            runs = self._trimmer.divide(rows)
        except RequestError as error:
            return Outcome(rows.request, error=Failure("INVALID_ARG", str(error)))
        refusals = filter(None, map(self._refusal, runs, self._verdicts(runs)))
        return next(refusals, None) or self._accepted(rows, runs)

    def _refusal(self, rows: Rows, verdict: Verdict) -> Outcome | None:
        """The request's error, if the verdict is one. If not, the rows get their size and group."""
        request = rows.request
        if isinstance(verdict, str):
            return Outcome(request, error=Failure("INVALID_ARG", verdict))
        rows.count, rows.size = verdict
        if not rows.count:
            problem = f"input '{next(iter(rows.inputs))}' has no rows, expected 1 or more"
            return Outcome(request, error=Failure("INVALID_ARG", problem))
        if self._group_by or self._layout.exact_axes:
            sent = request.parameters
            settings = [(key, type(sent[key]), sent[key]) for key in self._group_by if key in sent]
            exact_sizes = self._layout.exact_sizes(rows.size)
            rows.group = Group(self._layout, (*rows.group.settings, *settings), exact_sizes)
        return None

    def _accepted(self, whole: Rows, runs: Sequence[Rows]) -> Outcome:
        if self._one_row_only and (count := sum(rows.count for rows in runs)) > 1:
            problem = f"input '{next(iter(whole.inputs))}' has {count} rows, expected 1 in a stream"
            return Outcome(whole.request, error=Failure("INVALID_ARG", f"{problem} or a sequence"))
        if self._hooks.check:
            ask = functools.partial(self._ask_hook, whole, runs)
            return self._isolator.alone("check", whole.request, ask)
        return Outcome(whole.request, None, None, None, runs)

    def _ask_hook(self, rows: Rows, runs: Sequence[Rows]) -> Outcome:
        assert self._hooks.check
        sent = rows.inputs
        if self._signature.adds_row_axis:
            sent = {name: value[0, ...] for name, value in sent.items()}
        verdict = self._hooks.check(hook_argument(sent, rows.request.parameters))
        if verdict is not None:  # False or a message must not pass for consent.
            raise OutputError(
                f"check returned a {type(verdict).__name__}, expected None. "
                "To refuse a request, raise tb.RequestError"
            )
        return Outcome(rows.request, next_rows=runs)

    def _level(self, request: Request) -> int:
        """The level as Triton reads `priority`, with 0 standing for the default."""
        level = request.parameters.get(LEVEL_PARAMETER, 0)
        if isinstance(level, str) and level.isascii() and level.isdigit() and len(level) < 20:
            level = int(level)  # A forwarded header arrives as text.
        levels = self._signature.config.levels
        if type(level) is not int or level < 0:
            raise RequestError(
                f"parameter {LEVEL_PARAMETER} is {level!r:.40}, "
                f"expected an integer from 1 to {levels}"
            )
        return level if level <= levels else 0

    def _completed(self, sent: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs with a row axis, and with the defaults of those that were left out."""
        adds_axis = self._signature.adds_row_axis
        inputs = {name: value[None] if adds_axis else value for name, value in sent.items()}
        count = next((len(value) for value in inputs.values() if getattr(value, "ndim", 1)), 1)
        for field in self._optional:
            if field.name not in inputs:
                inputs[field.name] = default_for(field, count, self._default_sizes(field, inputs))
        for name, declared in self._signature.inputs.items() if self._undescribed else ():
            if name not in inputs and declared.default is None:
                raise RequestError(f"input '{name}' is missing; got {list(sent)!r:.200}")
            inputs.setdefault(name, [declared.default] * count)
        return inputs

    def _default_sizes(self, field: InputField, inputs: Mapping[str, Any]) -> tuple[int, ...]:
        followed = self._signature.followed.get(field.name, [])
        found = {
            tuple(value.shape[axis] for axis in other.axes)
            for other in followed
            if (value := inputs.get(other.name)) is not None and value.ndim > len(other.dims)
        }
        if len(found) > 1:
            raise RequestError(
                f"input '{field.name}' is missing, and its size is open because "
                f"{[other.name for other in followed]} differ in length"
            )
        return found.pop() if found else (0,) * len(field.axes)


def count_rows(inputs: Mapping[str, Any]) -> Verdict:
    """A verdict in the kernel's form, for inputs that no config describes."""
    counts = {name: len(value) for name, value in inputs.items()}
    if len(set(counts.values())) != 1:
        return f"the inputs have these rows: {counts!r:.200}, expected one or more that agree"
    return max(counts.values()), ()
