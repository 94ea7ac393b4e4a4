"""Runs one call: collate, predict, split."""

import functools
import sys
import time
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._errors import Failure, OutputError
from .._schedule.records import Call, Failed, Rows
from .._spec.dtypes import BYTES
from .._spec.fields import OutputField
from .._spec.signature import Signature
from .._tensors.arrays import with_row_axis
from .._tensors.batch import Batch, hook_argument
from .._tensors.copies import copy_value
from .._tensors.device import Device
from .._tensors.faults import is_out_of_memory
from .._tensors.layout import with_filler
from .._tensors.split import check_mapping, open_outputs, split_output
from .comparison import Run
from .definition import Hooks
from .isolation import Isolator
from .lone_check import LoneCheck
from .records import Computed, Outcome, Outputs, Unfinished
from .shaping import senders_of
from .stats import Stats
from .stepping import Stepping

if TYPE_CHECKING:
    from .._tensors.choices import ChoiceWatcher

# For each output to split, which entries of the batch want it. None means all of them.
_Selection = Mapping[OutputField, list[bool] | None]


class _Made(NamedTuple):
    """What one run of the model has made."""

    faults: list[Outcome]
    answers: list[Outputs]
    state: Outputs  # It stays on the device.
    context: Sequence[dict[str, Any]]
    seconds: float


def _new_watcher(call: Call) -> "ChoiceWatcher | None":
    if "torch" not in sys.modules:
        return None
    from .._tensors.choices import ChoiceWatcher

    return ChoiceWatcher(int(call.size.rows))


class Predictor:
    def __init__(
        self,
        signature: Signature,
        hooks: Hooks,
        isolator: Isolator,
        device: Device,
        stats: Stats,
        steps: Stepping | None,
        lone_check: LoneCheck,
    ) -> None:
        self._signature, self._hooks, self._isolator = signature, hooks, isolator
        self._device, self._stats, self._steps = device, stats, steps
        self._lone_check = lone_check
        types = [field.dtype for field in (signature.results or {}).values()]
        self._gives_only_floats = bool(types) and all(each and each.is_float for each in types)
        self._every_output: _Selection = dict.fromkeys((signature.results or {}).values())
        self._every_key = [key for field in self._every_output for key in field.keys]

    def run(self, call: Call, rows: list[Rows]) -> list[Outcome]:
        """The outcomes of those rows of the call whose requests are still open."""
        attempt = functools.partial(self._attempt, call)
        return self._isolator.together("predict", rows, attempt, call.planner)

    def _attempt(self, planned: Call, rows: list[Rows]) -> list[Outcome]:
        call = planned
        if rows is not planned.rows:
            size = planned.planner.size(rows, rows[0].group.layout.geometry)
            call = Call(rows, planned.level, size, planned.planner, None, planned.pauses)
        try:
            outcomes = self._compute(call)
        except Exception as error:
            if not (planned.paused and is_out_of_memory(error)):
                raise
            # The paused call may be what took the memory, so these rows wait for its end.
            planned.paused.pauses.enabled = False
            return [Unfinished(rows)]
        if call is planned:
            call.planner.memory.count_success(call.size.elements)
        return outcomes

    def _compute(self, call: Call) -> list[Outcome]:
        began, lone_check = time.monotonic(), self._lone_check
        kind = lone_check.due_kind(call)
        made = self._run(call, None) if kind is None else self._run_checked(call, kind)
        # The model may also have failed the check of another call, while this one was paused.
        if not made or len(lone_check.companions(call.rows[0], call.rows)) < len(call.rows):
            return [Unfinished(call.rows)]
        if call.pauses and call.pauses.is_spoiled and self._lone_check.can_repeat:
            return [Unfinished(call.rows)]
        outcomes = made.faults
        if self._steps:
            outcomes += self._steps.advance(
                call.rows, made.state, made.answers, made.context, made.seconds
            )
        else:
            outcomes.append(Computed(call.rows, made.answers))
        if self._signature.options.keep_on_device:
            self._device.settle()

        call.planner.costs.observe(call.size, made.seconds)
        self._stats.count_call(call, began)
        if call.pauses:
            if call.pauses.met_a_layer:
                call.planner.controller.observe_gap(call.pauses.longest_gap_share())
            call.pauses.between_stages()
        return outcomes

    def _run(self, call: Call, watcher: "ChoiceWatcher | None") -> _Made:
        """Runs the model and commits nothing, so the same rows may run again."""
        signature, device, pauses = self._signature, self._device, call.pauses
        # The clock stands still while the call is paused.
        clock = pauses.own_time if pauses else time.perf_counter
        started = clock()
        batch = self._collate(call)
        collated = clock()
        if pauses:
            pauses.between_stages()
        with device.inference():
            if watcher:
                with watcher.watching():
                    results = self._predict(batch)
            else:
                results = self._predict(batch)
            selection, outputs = self._select(results, call.rows, batch)
            fetched = device.fetch(outputs, signature.options.keep_on_device)
        predicted = clock()
        # No pause may come before the split, because the model may write to its results again.
        faults, answers = self._split(selection, fetched, call, batch)
        state = self._with_rows(results, signature.step_keys) if self._steps else {}
        ended = clock()
        seconds = self._stats.stage_seconds
        seconds["collate"] += collated - started
        seconds["predict"] += predicted - collated
        seconds["split"] += ended - predicted
        return _Made(faults, answers, state, batch.context, ended - started)

    def _run_checked(self, call: Call, kind: Hashable) -> _Made | None:
        """Returns None if the answers depend on the batch."""
        call.is_last = False  # The model runs again, so no output may borrow its memory.
        watcher = None if self._gives_only_floats else _new_watcher(call)
        made = self._run(call, watcher)
        made = made._replace(state=copy_value(made.state))
        rerun = functools.partial(self._rerun, call)
        is_right = self._lone_check.passes(call, kind, self._compared(call, made, watcher), rerun)
        return made if is_right else None

    def _rerun(self, checked: Call, rows: list[Rows]) -> Run | None:
        self._stats.reruns += 1
        size = checked.planner.size(rows, rows[0].group.layout.geometry)
        call = Call(rows, checked.level, size, checked.planner, None, checked.pauses)
        try:
            made = self._run(call, watcher := _new_watcher(call))
            return None if made.faults else self._compared(call, made, watcher)
        except Exception as error:
            if self._device.is_lost(error):
                raise
            return None

    def _compared(self, call: Call, made: _Made, watcher: "ChoiceWatcher | None") -> Run:
        if not self._steps:
            return Run(list(made.answers), watcher)
        states = self._steps.new_states(made.state, len(made.context))
        pairs = zip(states, made.answers, strict=False)  # Filler rows have only a state.
        return Run([state | answer for state, answer in pairs], watcher)

    def _collate(self, call: Call) -> Batch:
        signature, rows, group = self._signature, call.rows, call.rows[0].group
        filler = 0
        if signature.options.allowed_rows:
            filler = int(call.size.rows) - sum(each.count for each in rows)
        if self._steps:
            batch = self._steps.gather(rows, filler)
        else:
            entries = [each.inputs for each in rows]
            batch = self._device.collate(
                group.layout, with_filler(entries, rows, filler) if filler else entries
            )
        if filler:
            rows = [*rows, *[min(rows, key=lambda each: each.size).cut(0, 1)] * filler]
        if signature.prepared:
            # The kernel has copied only the references to decoded objects.
            for field in group.layout.fields:
                if field.dtype is BYTES:
                    batch[field.name] = copy_value(batch[field.name])
        batch.parameters = group.parameters() if group.settings else {}
        batch.context = []
        if rows[0].context:
            batch.context = [
                copy_value(row) if row else {} for each in rows for row in each.context
            ]
        if signature.config.response_cache or any([each.request.parameters for each in rows]):
            batch._senders = senders_of(signature, rows)
        return batch

    def _predict(self, batch: Batch) -> Any:
        if not self._signature.batched:
            only_row = {name: value[0, ...] for name, value in batch.items()}
            senders = batch._senders or [({}, 1)]
            batch = hook_argument(only_row, batch.parameters, batch.context)
            batch._senders = senders
        results = self._hooks.predict(batch)
        return self._hooks.postprocess(results, batch) if self._hooks.postprocess else results

    def _select(self, results: Any, rows: list[Rows], batch: Batch) -> tuple[_Selection, Outputs]:
        """The outputs that some request wants, and only the results that are needed for them."""
        fields, filler = self._signature.results, [False] * (len(batch._shapes[0]) - len(rows))
        if fields and not filler and not any([each.request.wanted for each in rows]):
            return self._every_output, self._with_rows(results, self._every_key)
        selection: dict[OutputField, list[bool] | None] = {}
        if fields is None:
            declared, internal = self._signature.outputs, self._signature.step_keys
            returned = check_mapping(results, []).items()
            shown = {k: v for k, v in returned if k in declared or k not in internal}
            opened = open_outputs(shown, declared, batch, self._signature.pads)
            selection = dict.fromkeys(opened, [True] * len(rows) + filler)
        for name, field in (fields or {}).items():
            wanted = [not each.request.wanted or name in each.request.wanted for each in rows]
            if any(wanted):
                selection[field] = wanted + filler
        return selection, self._with_rows(results, [key for each in selection for key in each.keys])

    def _with_rows(self, results: Any, names: list[str]) -> Outputs:
        if names:
            check_mapping(results, names)
        if self._signature.batched:
            return {name: results[name] for name in names}
        return {name: with_row_axis(results[name]) for name in names}

    def _split(
        self, selection: _Selection, results: Mapping[str, Any], call: Call, batch: Batch
    ) -> tuple[list[Outcome], list[Outputs]]:
        """The errors of requests whose own values are at fault, and the outputs of each entry."""
        # Outputs may share the model's memory only if nothing can write to it before they are sent.
        borrow = call.is_last and not (self._hooks.write or self._hooks.fan_in)
        answers: list[Outputs] = [{} for _ in call.rows]
        faults: list[Outcome] = []
        for field, wanted in selection.items():
            name, parts = field.name, split_output(field, results, batch, wanted, borrow)
            for rows, answer, part in zip(call.rows, answers, parts):  # noqa: B905 (filler is last)
                if type(part) is np.ndarray:
                    answer[name] = part
                elif isinstance(part, OutputError):
                    faults.append(Failed(rows.request, Failure("INTERNAL", str(part), True)))
                elif part is not None:
                    answer[name] = part
        return faults, answers
