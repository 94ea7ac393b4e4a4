"""The store for `tb.State`: tensors that are padded and stacked like inputs."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from .._engine.records import Outputs, Reply
from .._errors import Failure
from .._schedule.records import Group, Rows
from .._spec.signature import Signature
from .._tensors.arrays import size_of
from .._tensors.batch import Batch
from .._tensors.carried import Carried
from .._tensors.copies import copy_value
from .._tensors.device import Device
from .._tensors.layout import Layout, default_for, with_filler


class _Layouts(NamedTuple):
    first: Layout  # It differs from the later one if a state starts as the input of its name.
    later: Layout
    constants: Layout  # The inputs that are the same at every step.


@dataclass(slots=True, eq=False)
class _Together:
    """The state that one call returned. It stays collated while the same rows go on."""

    carried: Carried
    members: list["_State | None"]
    constants: Batch | None


@dataclass(slots=True, eq=False)
class _State:
    """One row's state, either in arrays of its own or as a member of `together`."""

    sizes: tuple[int, ...]
    arrays: Mapping[str, Any]
    together: _Together | None = None
    layouts: Any = None


class PaddedStore:
    can_evict = False  # Only the model could make the state again, and it might make another.
    can_repeat_steps = True

    def __init__(self, signature: Signature, device: Device) -> None:
        self._fields, self._device = signature.state, device
        self.used_bytes, self._budget = 0, signature.options.state_budget
        self._promised: dict[Rows, float] = {}  # What the steps that are under way may add.
        self._keeps_finished = bool(signature.config.sequences)
        self._longest = max(signature.options.allowed_lengths, default=math.inf)
        self._initial = {f.name: default_for(f, 1, [0] * len(f.axes)) for f in self._fields}
        self._variable = [field.name for field in self._fields if field.axes]
        self._layouts = functools.lru_cache(maxsize=256)(self._new_layouts)
        # The most that a first step has left, with the length of that row's inputs, and the most
        # that a later step has added. State that can grow is unknown until it has been seen.
        self._first_growth = None if self._variable else (size_of(self._initial.values()), math.inf)
        self._later_growth: int | None = None if self._variable else 0

    def _new_layouts(self, inputs: Layout) -> _Layouts:
        constants = [field for field in inputs.fields if field.name not in self._initial]
        fresh = [field for field in self._fields if field.name not in inputs.index]
        first = later = Layout([*constants, *self._fields], inputs=len(constants))
        if len(fresh) < len(self._fields):
            first = Layout([*inputs.fields, *fresh], inputs=len(inputs.fields))
        return _Layouts(first, later, Layout(constants))

    def start(self, rows: Rows) -> None:
        inputs, earlier = rows.group.layout, rows.slot.state
        if earlier:
            state = _State(earlier.sizes, earlier.arrays)
        else:
            arrays = {k: v for k, v in self._initial.items() if k not in inputs.index}
            state = _State(tuple(0 for name in self._variable if name in arrays), arrays)
        rows.slot.state, state.layouts = state, self._layouts(inputs)
        rows.size += state.sizes
        rows.group = Group(state.layouts.first, rows.group.settings, rows.group.exact_sizes)

    def free_bytes(self) -> float:
        return self._budget - self.used_bytes - sum(self._promised.values())

    def needs(self, rows: Rows) -> tuple[int, int, float, int]:
        """A first step takes in the whole of the row's input, as a prompt's does."""
        self._promised.pop(rows, None)  # A row that waits has no step under way.
        tokens = 1 if rows.slot.calls else max(sum(rows.size), 1)
        return tokens, tokens, self._growth(rows), rows.slot.state_bytes

    def allot(self, rows: Rows) -> None:
        self._promised[rows] = self._growth(rows)

    def _growth(self, rows: Rows) -> float:
        """The most bytes that the row's next step is expected to add."""
        if rows.slot.calls:
            return math.inf if self._later_growth is None else self._later_growth
        if self._first_growth is None:
            return math.inf
        size, length = self._first_growth
        return size * max(sum(rows.size) / length, 1)

    def gather(self, rows: list[Rows], filler: int) -> Batch:
        states = [each.slot.state for each in rows]
        together, layout = states[0].together, rows[0].group.layout
        if (
            together
            and not filler
            and together.members == states
            and together.carried.is_collated()
        ):
            return self._as_collated(together, rows)
        for each in {state.together for state in states} - {None}:
            self._take_apart(each)
        entries = [{**each.inputs, **each.slot.state.arrays} for each in rows]
        return self._device.collate(layout, with_filler(entries, rows, filler))

    def _as_collated(self, together: _Together, rows: list[Rows]) -> Batch:
        """The model gets copies, which it may change."""
        constants: Layout = rows[0].slot.state.layouts.constants
        if constants.fields and not together.constants:
            together.constants = self._device.collate(constants, [each.inputs for each in rows])
        tensors = {name: copy_value(each) for name, each in (together.constants or {}).items()}
        shapes = list(together.constants._shapes) if together.constants else []
        for column in together.carried.columns.values():
            tensors |= {name: self._device.place(each) for name, each in column.as_input().items()}
            shapes.append(column.shapes())
        layout: Layout = rows[0].group.layout
        return layout.batch(tensors, shapes)

    def _take_apart(self, together: _Together) -> None:
        """Each member gets a copy of its own, so that one that waits keeps no more alive."""
        wanted = [member is not None for member in together.members]
        for member, arrays in zip(together.members, together.carried.apart(wanted), strict=True):
            if member:
                member.arrays, member.together = arrays, None
        together.members = []

    def commit(
        self, rows: list[Rows], results: Mapping[str, Any], outputs: list[Outputs], done: list[bool]
    ) -> list[Reply | None]:
        carried, before = Carried(self._fields, results, len(done)), rows[0].slot.state.together
        is_unchanged = before and before.members == [each.slot.state for each in rows]
        together = _Together(
            carried, [None] * len(done), before.constants if is_unchanged else None
        )
        replies: list[Reply | None] = list(outputs)
        for index, (each, sizes, size) in enumerate(
            zip(rows, carried.sizes(), carried.bytes_by_row(), strict=False)
        ):
            self._learn(each, size)
            self.free(each)
            if done[index] and not self._keeps_finished:
                continue
            if sizes and max(sizes) > self._longest:
                problem = (
                    f"state '{self._variable[sizes.index(max(sizes))]}' has grown to {max(sizes)}"
                )
                replies[index] = Failure(
                    "INVALID_ARG",
                    f"{problem}, expected at most {self._longest}, the last of allowed_lengths",
                )
                continue
            state = together.members[index] = _State(sizes, {}, together, each.slot.state.layouts)
            each.slot.state, each.slot.state_bytes = state, size
            self.used_bytes += size
            if not done[index]:
                self._describe_next_step(each, state)
        if self._keeps_finished:
            self._take_apart(together)
        return replies

    def _learn(self, rows: Rows, size: int) -> None:
        if rows.slot.calls:
            self._later_growth = max(self._later_growth or 0, size - rows.slot.state_bytes)
        elif self._first_growth is None or size > self._first_growth[0]:
            self._first_growth = size, max(sum(rows.size), 1)

    def _describe_next_step(self, rows: Rows, state: _State) -> None:
        _, later, constants = state.layouts
        if not rows.slot.calls:
            rows.inputs = {name: rows.inputs[name] for name in constants.index}
        fixed = (rows.inputs[f.name].shape[axis] for f in constants.fields for axis in f.axes)
        rows.size = (*fixed, *state.sizes)
        if rows.group.layout is not later:
            rows.group = Group(later, rows.group.settings, later.exact_sizes(rows.size))

    def free(self, rows: Rows) -> None:
        state = rows.slot.state
        self._promised.pop(rows, None)
        self.used_bytes -= rows.slot.state_bytes
        rows.slot.state_bytes = 0
        if together := state.together:
            together.members[together.members.index(state)] = state.together = None
