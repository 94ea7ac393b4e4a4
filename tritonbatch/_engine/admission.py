"""Checks each request by itself, before it may share anything with another."""

import functools
from collections.abc import Mapping, Sized
from typing import Any

from .._errors import Failure, OutputError, RequestError
from .._spec.config import LEVEL_PARAMETER
from .._spec.fields import InputField
from .._spec.signature import Signature
from .._tensors.batch import hook_argument
from .._tensors.device import Device
from .._tensors.layout import Layout, default_for
from .definition import Hooks
from .isolation import FATAL, Isolator
from .records import Group, Outcome, Request, Rows, failures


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
        self._group_by = signature.options.group_by
        # With no config and no hook to make the inputs, the declarations say which are needed.
        self._undescribed = not (signature.received or hooks.read or hooks.preprocess)
        self._completes = bool(self._optional or self._undescribed or not signature.batched)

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
        sent = [rows.inputs for rows in candidates]
        if self._signature.received:
            verdicts = self._device.inspect(self._layout, sent)
        else:
            verdicts = list(map(count_rows, sent))
        return [*refused, *map(self._outcome, candidates, verdicts)]

    def _outcome(self, rows: Rows, verdict: tuple[int, tuple[int, ...]] | str) -> Outcome:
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
            rows.group = Group(self._layout, tuple(settings), self._layout.exact_sizes(rows.size))
        if self._hooks.check:
            return self._isolator.alone("check", request, functools.partial(self._ask_hook, rows))
        return Outcome(request, None, None, None, (rows,))

    def _ask_hook(self, rows: Rows) -> Outcome:
        assert self._hooks.check
        sent = rows.inputs
        if not self._signature.batched:
            sent = {name: value[0, ...] for name, value in sent.items()}
        verdict = self._hooks.check(hook_argument(sent, rows.request.parameters))
        if verdict is not None:  # False or a message must not pass for consent.
            raise OutputError(
                f"check returned a {type(verdict).__name__}, expected None. "
                "To refuse a request, raise tb.RequestError"
            )
        return Outcome(rows.request, next_rows=(rows,))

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
        batched = self._signature.batched
        inputs = {name: value if batched else value[None] for name, value in sent.items()}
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


def count_rows(inputs: Mapping[str, Any]) -> tuple[int, tuple[int, ...]] | str:
    """A verdict in the kernel's form, for inputs that no config describes."""
    counts = {name: len(value) for name, value in inputs.items()}
    if len(set(counts.values())) != 1:
        return f"the inputs have these rows: {counts!r:.200}, expected one or more that agree"
    return max(counts.values()), ()
