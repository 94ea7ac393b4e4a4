"""State: a row that is not finished comes back with what `predict` returned for it."""

import functools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from .._errors import Failure, RowError
from .._spec.fields import InputField
from .._spec.signature import Signature
from .._tensors.arrays import as_array, on_host, size_of
from .._tensors.batch import Batch
from .._tensors.carried import Carried, RowInputs
from .._tensors.copies import copy_value
from .._tensors.device import Device
from .._tensors.layout import Layout, default_for
from .records import Call, Group, Outcome, Request, Rows
from .sequences import Sequences


class _StepLayout(Layout):
    """A row's inputs, and then its state.

    Attributes:
        constants: The inputs that are the same at every step.
        later: The layout from the second step on. It differs if a state replaces an input.
    """

    constants: Layout
    later: "_StepLayout"


class Steps:
    """
    Attributes:
        live_rows: The rows that have taken a step and are not finished.
        state_bytes: The memory that their state takes.
        initial_bytes: The memory that the state of a new row takes.
    """

    def __init__(self, signature: Signature, device: Device) -> None:
        self._signature = signature
        self._fields = signature.state
        self._device = device
        self.sequences = Sequences(signature) if signature.config.sequences else None
        self._layout = functools.lru_cache(maxsize=256)(self._new_layout)
        self._live: dict[Request, tuple[int, int]] = {}
        self.live_rows = self.state_bytes = 0
        initial = (default_for(field, 1, [0] * len(field.axes)) for field in self._fields)
        self.initial_bytes = size_of(initial)

    def _new_layout(self, inputs: Layout) -> _StepLayout:
        names = {field.name for field in self._fields}
        constants = [field for field in inputs.fields if field.name not in names]
        first = later = _StepLayout([*constants, *self._fields])
        if len(constants) < len(inputs.fields):
            first = _StepLayout([*inputs.fields, *self._fresh_fields(inputs)])
        first.constants = later.constants = Layout(constants)
        first.later = later.later = later
        return first

    def _fresh_fields(self, inputs: Layout) -> list[InputField]:
        return [field for field in self._fields if field.name not in inputs.index]

    def start(self, rows: Rows) -> list[Rows]:
        """Rows that are ready for their first step get their state, and go on one by one."""
        if rows.stages_left or isinstance(rows.group.layout, _StepLayout):
            return [rows]
        fields = self._fresh_fields(rows.group.layout)
        state = self.sequences and self.sequences.state_of(rows.request)
        state = state or {f.name: default_for(f, 1, [0] * len(f.axes)) for f in fields}
        size = (*rows.size, *(state[f.name].shape[axis] for f in fields for axis in f.axes))
        group = Group(self._layout(rows.group.layout), *rows.group[1:])
        singles = [rows.cut(number, number + 1) for number in range(rows.count)]
        for each in singles:
            each.inputs, each.size, each.group = {**each.inputs, **state}, size, group
        return singles

    def unchanged_batch(self, call: Call) -> Batch | None:
        """The batch for the same rows as in their last call, whose state is collated already."""
        first, layout = call.rows[0].inputs, call.rows[0].group.layout
        if not (isinstance(first, RowInputs) and isinstance(layout, _StepLayout) and call.load):
            return None
        carried = first.carried
        rows = [each.inputs for each in call.rows if isinstance(each.inputs, RowInputs)]
        same = [(each.carried, each.index) for each in rows] == [
            (carried, n) for n in range(carried.rows)
        ]
        columns = carried.columns.values()
        if not (same and call.load.rows == carried.rows and all(c.is_collated() for c in columns)):
            return None
        tensors, shapes = {}, []
        if layout.constants.fields:
            batch = self._device.collate(layout.constants, [each.constants for each in rows])
            tensors, shapes = dict(batch), batch._shapes
        for column in columns:
            tensors |= {name: self._device.place(each) for name, each in column.as_input().items()}
            shapes.append(column.shapes())
        return layout.batch(tensors, shapes)

    def advance(
        self, call: Call, results: Mapping[str, Any], outcomes: list[Outcome]
    ) -> list[Outcome]:
        """Adds the rows that go on to the call's outcomes, of which there is one for each row."""
        assert call.load
        options = self._signature.options
        carried = Carried(self._fields, results, int(call.load.rows))
        finished = self._finished(results, carried.rows)
        sizes, failed, used = carried.bytes_by_row(), [], set()
        for index, (rows, outcome) in enumerate(zip(call.rows, outcomes, strict=True)):
            if isinstance(rows.inputs, RowInputs):
                self._count(rows.request, -1, -rows.inputs.state_bytes)
                rows.inputs.carried.waiting.pop(rows.inputs.index, None)
                used.add(rows.inputs.carried)
            at_limit = rows.step + 1 >= options.max_steps
            if finished[index] or (at_limit and self._signature.shows_until):
                if self.sequences:
                    state = {
                        name: copy_value(each.row(index)) for name, each in carried.columns.items()
                    }
                    self.sequences.propose(rows.request, state)
                continue
            outcome.next_rows = [self._next_step(rows, carried, index, sizes[index])]
            self._count(rows.request, 1, sizes[index])
            if at_limit:
                problem = f"the row was not finished after max_steps={options.max_steps} steps"
                failed.append(Outcome(rows.request, error=Failure("INTERNAL", problem)))
        for earlier in used:
            earlier.free_if_mostly_used()
        return outcomes + failed

    def _finished(self, results: Mapping[str, Any], rows: int) -> list[bool]:
        key = self._signature.options.until
        if not key:
            return [True] * rows
        try:
            flags = on_host(as_array(results[key]))
        except TypeError as error:
            raise RowError(f"'{key}' {error}") from None
        if flags.shape not in ((rows,), (rows, 1)) or flags.dtype.kind not in "biu":
            found = f"{flags.dtype} of shape {list(flags.shape)}"
            raise RowError(f"'{key}' is {found}, expected a bool for each of {rows} rows")
        return list(flags.ravel().astype(bool).tolist())

    def _next_step(self, rows: Rows, carried: Carried, index: int, state_bytes: int) -> Rows:
        layout = rows.group.layout
        assert isinstance(layout, _StepLayout)
        fields = layout.constants.fields
        constants = {field.name: rows.inputs[field.name] for field in fields}
        size = (
            *(constants[f.name].shape[axis] for f in fields for axis in f.axes),
            *carried.sizes(index),
        )
        group = rows.group
        if layout is not layout.later:
            group = group._replace(layout=layout.later, exact_sizes=layout.later.exact_sizes(size))
        inputs = RowInputs(constants, carried, index, state_bytes)
        return replace(rows, inputs=inputs, size=size, group=group, step=rows.step + 1)

    def _count(self, request: Request, rows: int, size: int) -> None:
        held_rows, held_bytes = self._live.get(request, (0, 0))
        self._live[request] = (held_rows + rows, held_bytes + size)
        self.live_rows += rows
        self.state_bytes += size

    def close(self, response: Outcome) -> None:
        """Forgets a request that has got its final response."""
        if held := self._live.pop(response.request, None):
            self.live_rows -= held[0]
            self.state_bytes -= held[1]
        if self.sequences:
            self.sequences.settle(response)
