"""Checks each request by itself, before it may share anything with another."""

import functools
from collections.abc import Callable, Mapping, Sized
from typing import Any

from .._errors import Failure, OutputError, RequestError
from .._schedule.records import Group, Request, Rows, setting
from .._spec.config import LEVEL_PARAMETER
from .._spec.fields import InputField
from .._spec.signature import Signature
from .._tensors.batch import hook_argument
from .._tensors.device import Device
from .._tensors.layout import Layout, Verdict, default_for
from .definition import Hooks
from .isolation import FATAL, Isolator
from .records import Reply
from .trimming import Trimmer

_Refusals = dict[Request, Reply]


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

    def check(self, requests: list[Request]) -> tuple[list[Rows], _Refusals]:
        """The rows of the good requests, and the others' errors.

        Each step goes through the whole list, and a model that does not need it skips it.
        """
        if self._isolator.dead:
            return [], dict.fromkeys(requests, FATAL)
        group, stages = self._group, self._stages
        whole = [
            Rows(each, each.inputs, 0, (), group, 0, stages) for each in requests if not each.error
        ]
        refusals: _Refusals = {}
        if len(whole) < len(requests):
            refusals = {each: each.error for each in requests if each.error}
        if self._signature.config.levels or self._completes:
            whole = _each(self._complete, whole, refusals)
        rows = _each(self._trimmer.divide, whole, refusals) if self._trimmer else whole
        sent = [each.inputs for each in rows]
        if self._signature.received:
            verdicts = self._device.inspect(self._layout, sent)
        else:
            verdicts = list(map(count_rows, sent))
        for each, verdict in zip(rows, verdicts):  # noqa: B905 (strict= is slow)
            if type(verdict) is tuple and verdict[0]:
                each.count, each.size = verdict
            else:
                refusals.setdefault(each.request, _refusal(each, verdict))
        if self._group_by or self._layout.exact_axes:
            _each(self._set_group, rows, refusals)
        if self._one_row_only:
            _each(_require_one_row, whole, refusals)
        for each in whole if self._hooks.check else ():
            ask = functools.partial(self._ask_hook, each)
            if each.request not in refusals and (failure := self._isolator.alone("check", ask)):
                refusals[each.request] = failure
        return [
            each for each in rows if each.request not in refusals
        ] if refusals else rows, refusals

    def _complete(self, rows: Rows) -> list[Rows]:
        if rows.request.parameters and self._signature.config.levels:
            rows.level = self._level(rows.request)
        if self._completes:
            rows.inputs = self._completed(rows.inputs)
        return [rows]

    def _set_group(self, rows: Rows) -> list[Rows]:
        sent = rows.request.parameters
        settings = [setting(key, sent[key]) for key in self._group_by if key in sent]
        exact_sizes = self._layout.exact_sizes(rows.size)
        rows.group = Group(self._layout, (*rows.group.settings, *settings), exact_sizes)
        return [rows]

    def _ask_hook(self, rows: Rows) -> None:
        assert self._hooks.check
        sent = rows.inputs
        if self._signature.adds_row_axis:
            sent = {name: value[0, ...] for name, value in sent.items()}
        parameters = self._signature.visible(rows.request.parameters)
        verdict = self._hooks.check(hook_argument(sent, parameters))
        if verdict is not None:  # False or a message must not pass for consent.
            raise OutputError(
                f"check returned a {type(verdict).__name__}, expected None. "
                "To refuse a request, raise tb.RequestError"
            )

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


def _each(step: Callable[[Rows], list[Rows]], rows: list[Rows], refusals: _Refusals) -> list[Rows]:
    """What the step makes of the rows whose requests neither it nor an earlier one refuses."""
    made = []
    for each in rows:
        try:
            made += [] if each.request in refusals else step(each)
        except RequestError as error:
            refusals[each.request] = Failure("INVALID_ARG", str(error))
    return made


def _refusal(rows: Rows, verdict: Verdict) -> Failure:
    if not isinstance(verdict, str):
        verdict = f"input '{next(iter(rows.inputs))}' has no rows, expected 1 or more"
    return Failure("INVALID_ARG", verdict)


def _require_one_row(rows: Rows) -> list[Rows]:
    name, value = next(iter(rows.inputs.items()))
    if len(value) > 1:
        problem = f"input '{name}' has {len(value)} rows, expected 1 in a stream or a sequence"
        raise RequestError(problem)
    return [rows]


def count_rows(inputs: Mapping[str, Any]) -> Verdict:
    """A verdict in the kernel's form, for inputs that no config describes."""
    counts = {name: len(value) for name, value in inputs.items()}
    if len(set(counts.values())) != 1:
        return f"the inputs have these rows: {counts!r:.200}, expected one or more that agree"
    return max(counts.values()), ()
