"""Runs one call: collate, predict, split."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from .._current import current
from .._errors import Failure, OutputError
from .._plan.cost import Load
from .._plan.pauses import Pauses
from .._plan.planner import Planner
from .._spec.dtypes import BYTES
from .._spec.fields import OutputField
from .._spec.signature import Signature
from .._tensors.arrays import with_row_axis
from .._tensors.batch import Batch, hook_argument
from .._tensors.copies import copy_value
from .._tensors.device import Device
from .._tensors.faults import is_out_of_memory
from .._tensors.layout import repeat_row
from .._tensors.split import check_mapping, open_outputs, split_output
from .definition import Hooks
from .isolation import Isolator
from .records import Call, Log, Outcome, Rows
from .stats import Stats
from .steps import Steps

# For each output to split, which entries of the batch want it. None means all of them.
_Selection = dict[OutputField, list[bool] | None]


class Predictor:
    def __init__(
        self,
        signature: Signature,
        hooks: Hooks,
        isolator: Isolator,
        device: Device,
        planner: Planner,
        stats: Stats,
        log: Log,
        steps: Steps | None,
    ) -> None:
        self._signature = signature
        self._hooks = hooks
        self._isolator = isolator
        self._device = device
        self._planner = planner
        self._stats = stats
        self._log = log
        self._steps = steps
        self._expects_pauses, current.expects_pauses = current.expects_pauses, False

    def run(self, call: Call, live: list[Rows]) -> list[Outcome]:
        """The outcomes of those rows of the call whose requests are still open."""

        def attempt(rows: list[Rows]) -> list[Outcome]:
            as_planned = rows is live and len(live) == len(call.rows)
            load = call.load if as_planned else self._load(rows)
            assert load
            try:
                part = call if as_planned else Call(rows, load, pauses=call.pauses)
                outcomes = self._compute(part, load)
            except Exception as error:
                if not (call.paused and call.paused.pauses and is_out_of_memory(error)):
                    raise
                # The paused call may be what took the memory, so these rows wait for its end.
                call.paused.pauses.enabled = False
                return [Outcome(each.request, each, next_rows=[each]) for each in rows]
            finally:
                current.call = call
            if as_planned:
                self._planner.memory.count_success(load.elements)
            return outcomes

        return self._isolator.together("predict", live, attempt, self._planner)

    def _load(self, rows: list[Rows]) -> Load:
        return self._planner.load(rows, rows[0].group.layout.geometry)

    def _compute(self, call: Call, load: Load) -> list[Outcome]:
        current.call, began = call, time.monotonic()
        started = _own_time(call)
        batch, call.batch = call.batch or self._collate(call), None
        collated = _own_time(call)
        if call.pauses:
            call.pauses.between_stages()
        with self._device.inference():
            selection, results = self._select(self._predict(batch), call.rows, batch)
            # State stays on the device, unless it is an output too.
            state = {key: results[key] for key in self._signature.step_keys}
            results = {key: results[key] for field in selection for key in field.keys}
            wait_for_results = self._device.fetch(results, self._signature.options.keep_on_device)
        if call.following and self._device.is_asynchronous:
            # If this fails, that call is collated again in its turn, where a failure is its own.
            with contextlib.suppress(MemoryError, RuntimeError):
                call.following.batch = self._collate(call.following)
        fetched = wait_for_results()
        predicted = _own_time(call)
        # No pause may come before the split, because the model may write to its results again.
        faults, outcomes = self._split(selection, fetched, call, batch)
        if self._steps:
            outcomes = self._steps.advance(call, state, outcomes)
        if self._signature.options.keep_on_device:
            self._device.settle()
        ended = _own_time(call)

        self._planner.costs.observe(load, ended - started, call.skipped_padding)
        self._stats.count_call(call, began)
        seconds = self._stats.stage_seconds
        seconds["collate"] += collated - started
        seconds["predict"] += predicted - collated
        seconds["split"] += ended - predicted
        if call.pauses:
            self._learn_from(call.pauses)
            call.pauses.between_stages()
        return faults + outcomes

    def _learn_from(self, pauses: Pauses) -> None:
        if pauses.met_a_layer:
            self._planner.observe_gap(pauses.longest_gap_share())
        elif self._expects_pauses:
            self._log.warning(
                "predict passed no layer at which it could be paused, as with a compiled network, "
                "so urgent work will wait for the end of a time slice"
            )
        self._expects_pauses = False

    def _collate(self, call: Call) -> Batch:
        assert call.load
        group = call.rows[0].group
        entries = [rows.inputs for rows in call.rows]
        context = [row for rows in call.rows for row in rows.context]
        if self._signature.options.allowed_rows:
            # Copies of a real row are valid input for any model, so they fill the call up.
            missing = int(call.load.rows) - sum(rows.count for rows in call.rows)
            model = min(call.rows, key=lambda rows: rows.size).cut(0, 1)
            if missing:
                shaped = model.inputs.items()
                entries.append({k: repeat_row(v, (missing, *v.shape[1:])) for k, v in shaped})
                context += [*model.context] * missing
        unchanged = self._steps and self._steps.unchanged_batch(call)
        batch = unchanged or self._device.collate(group.layout, entries)
        if self._signature.prepared:
            # The kernel has copied only the references to decoded objects.
            for field in group.layout.fields:
                if field.dtype is BYTES:
                    batch[field.name] = copy_value(batch[field.name])
        batch.parameters = group.parameters()
        batch.context = list(map(copy_value, context))
        return batch

    def _predict(self, batch: Batch) -> Any:
        if not self._signature.batched:
            only_row = {name: value[0, ...] for name, value in batch.items()}
            batch = hook_argument(only_row, batch.parameters, batch.context)
        results = self._hooks.predict(batch)
        return self._hooks.postprocess(results, batch) if self._hooks.postprocess else results

    def _select(
        self, results: Any, rows: list[Rows], batch: Batch
    ) -> tuple[_Selection, dict[str, Any]]:
        """The outputs that some request wants, and only the results that are needed for them."""
        filler = [False] * (len(batch._shapes[0]) - len(rows))
        fields = self._signature.results
        selection: _Selection = {}
        if fields is None:
            declared, internal = self._signature.outputs, self._signature.step_keys
            shown = {
                k: v
                for k, v in check_mapping(results, []).items()
                if k in declared or k not in internal
            }
            opened = open_outputs(shown, declared, batch, self._signature.pads)
            selection = dict.fromkeys(opened, [True] * len(rows) + filler)
        elif not filler and not any(each.request.wanted for each in rows):
            selection = dict.fromkeys(fields.values())
        else:
            for name, field in fields.items():
                wanted = [name in (each.request.wanted or fields) for each in rows]
                if any(wanted):
                    selection[field] = wanted + filler
        names = [name for field in selection for name in field.keys] + self._signature.step_keys
        if names:
            check_mapping(results, names)
        if self._signature.batched:
            return selection, {name: results[name] for name in names}
        return selection, {name: with_row_axis(results[name]) for name in names}

    def _split(
        self, selection: _Selection, results: Mapping[str, Any], call: Call, batch: Batch
    ) -> tuple[list[Outcome], list[Outcome]]:
        """The errors of requests whose own values are at fault, and every `Rows`' outputs."""
        # Outputs may share the model's memory only if nothing can write to it before they are sent.
        borrow = call.is_last and not (self._hooks.write or self._hooks.fan_in or self._steps)
        answers: list[dict[str, Any]] = [{} for _ in call.rows]
        faults = []
        for field, wanted in selection.items():
            name = field.name
            parts = split_output(field, results, batch, wanted, borrow)
            for rows, answer, part in zip(call.rows, answers, parts, strict=False):
                if isinstance(part, OutputError):
                    failure = Failure("INTERNAL", str(part), is_wrong_output=True)
                    faults.append(Outcome(rows.request, error=failure))
                elif part is not None:
                    answer[name] = part
        pairs = zip(call.rows, answers, strict=True)
        return faults, [Outcome(rows.request, rows, answer) for rows, answer in pairs]


def _own_time(call: Call) -> float:
    """A clock that stands still while the call is paused."""
    return time.perf_counter() - (call.pauses.seconds if call.pauses else 0.0)
