"""Compares some rows of a call with those rows alone, and looks for what explains a difference."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._schedule.records import Rows
from .._tensors.arrays import are_equal, on_host
from .._tensors.difference import ROUNDING, Answer, Difference, Tolerance, shows_errors
from .._tensors.layout import Layout

if TYPE_CHECKING:
    from .._tensors.choices import ChoiceWatcher

_REPEATS = 3  # A model that draws from few outcomes seldom repeats itself this often.
_NUDGES, _NUDGE_SHARE = 8, 1e-6


class Run(NamedTuple):
    """What one call of `predict` made of each of its entries, with their new state."""

    answers: list[Answer]
    watcher: "ChoiceWatcher | None"


Rerun = Callable[[list[Rows]], Run | None]  # It gives None if the model fails on the rows.


class Comparison:
    """The entry `index` of a call, in that call and alone.

    Attributes:
        is_convincing: Whether a small error would have shown.
        has_tie: Whether rounding has changed one of the model's choices.
        may_be_rounding: Whether the difference depends on nothing but the shape of the call.
    """

    def __init__(
        self, rows: list[Rows], index: int, runs: tuple[Run, Run], rerun: Rerun, limit: Tolerance
    ) -> None:
        self._rows, self._index, self._probe = rows, index, rows[index]
        self._together, self._alone = runs
        self._rerun, self._tolerance = rerun, limit
        if self._alone.watcher:
            limit.allow_rounding(self._alone.watcher.rounding)
        self._found, self._expected, self.has_tie = self._paired(self._together, index)
        self.is_convincing = shows_errors(self._expected) and not self.has_tie
        self.may_be_rounding = False

    def unexplained_difference(self) -> Difference | None:
        """Runs the model again only while a difference remains, and the cheapest way first."""
        for explain in (self._repeat_alone, self._find_rounding, self._repeat_both):
            if not (difference := self._difference()):
                return None
            explain(difference)
        if self._difference() and self._is_on_an_edge():
            self.has_tie, self.is_convincing = True, False
            return None
        return self._difference()

    def is_cured_by_equal_shapes(self) -> bool:
        if all(each.size == self._probe.size for each in self._rows):
            return False
        alike = [each for each in self._rows if each.size == self._probe.size]
        alike = alike if alike[1:] else [_with_other_values(self._probe), self._probe]
        if not (run := self._rerun(alike)):
            return True  # The checks go on, and will tell if rows of equal shape mix too.
        found, expected, _ = self._paired(run, alike.index(self._probe))
        return not self._tolerance.difference(found, expected)

    def _difference(self) -> Difference | None:
        return self._tolerance.difference(self._found, self._expected)

    def _paired(self, run: Run, index: int) -> tuple[Answer, Answer, bool]:
        """What to compare of that run and of the lone one, and whether their choices part. If they
        do, only the scores up to that choice can be expected to agree."""
        found, expected = run.answers[index], self._alone.answers[0]
        if not (run.watcher and self._alone.watcher):
            return found, expected, False
        scores = run.watcher.beside(self._alone.watcher, self._probe.count)
        if scores.have_parted:
            return scores.found, scores.expected, True
        return {**found, **scores.found}, {**expected, **scores.expected}, False

    def _repeat_alone(self, _: Difference) -> None:
        if again := self._rerun([self._probe]):
            self._tolerance.learn_noise(again.answers[0], self._alone.answers[0])
            self._tolerance.learn_noise(*self._paired(again, 0)[:2])

    def _repeat_both(self, difference: Difference) -> None:
        for _ in range(_REPEATS):
            if again := self._rerun(self._rows):
                for answers in zip(again.answers, self._together.answers, strict=True):
                    self._tolerance.learn_noise(*answers)
                self._tolerance.learn_noise(self._paired(again, self._index)[0], self._found)
            if self._difference():
                self._repeat_alone(difference)
            if not self._difference():
                return

    def _find_rounding(self, difference: Difference) -> None:
        """Another runtime may compute in half precision unseen. Calls of one shape round alike, so
        a small difference may be rounding if other neighbours and other padding change no bit."""
        rows, probe = self._rows, self._probe
        widest = map(max, zip(*(each.size for each in rows), strict=True))
        padding = 1 - math.prod(probe.size) / max(math.prod(widest), 1)
        # A model that divides by the padded length errs by about the share of the padding.
        if difference.share > min(ROUNDING["bfloat16"], padding / 4 or math.inf):
            return
        others = [each if each is probe else _with_other_values(each) for each in rows]
        is_unchanged = all(map(are_equal, (r.inputs for r in rows), (r.inputs for r in others)))
        if is_unchanged or probe.slot or probe.group.layout.has_objects:
            return  # What the model reads of its neighbours could not be changed.
        group = probe.group._replace(layout=_with_other_padding(probe))
        if run := self._rerun([replace(each, group=group) for each in others]):
            answers = (each.answers[self._index] for each in (run, self._together))
            if not Tolerance(0).difference(*answers):
                self._tolerance.allow_if_unbiased(difference)
                self.may_be_rounding = True

    def _is_on_an_edge(self) -> bool:
        """Whether the lone answer moves as far when its floats move by their own rounding."""
        found, expected = self._together.answers[self._index], self._alone.answers[0]
        if not self._tolerance.difference(found, expected):
            return False  # Only the scores differ, and by more than a tie would.
        random = np.random.default_rng(0)
        for _ in range(_NUDGES):
            inputs = {name: _nudged(each, random) for name, each in self._probe.inputs.items()}
            if are_equal(inputs, self._probe.inputs):
                return False
            if run := self._rerun([replace(self._probe, inputs=inputs)]):
                moved, widened = Tolerance(), copy.deepcopy(self._tolerance)
                moved.learn_noise(run.answers[0], expected)
                widened.noise |= {k: each for k, each in moved.noise.items() if each < math.inf}
                if not widened.difference(found, run.answers[0]):
                    return True
        return False


def _nudged(value: Any, random: np.random.Generator) -> Any:
    """Whole numbers stay as they are, since they may be ids."""
    array = on_host(value)
    if array.dtype.kind != "f":
        return array
    moved = (array * (1 - _NUDGE_SHARE * random.random(array.shape))).astype(array.dtype)
    return np.where(array == np.floor(array), array, moved)


def _with_other_values(rows: Rows) -> Rows:
    """Rows of the same shape. Their integers are their own, so no index leaves its range."""

    def other(array: Any) -> Any:
        if not array.size or array.dtype == object:
            return array
        if array.dtype.kind in "biu":
            return np.full_like(array, array.flat[-1])
        return (array / 2).astype(array.dtype)

    return replace(rows, inputs={name: other(on_host(each)) for name, each in rows.inputs.items()})


def _with_other_padding(rows: Rows) -> Layout:
    """Pads each input with one of its own values, but for a mask that the client has sent."""
    fields = []
    for field in rows.group.layout.fields:
        values = on_host(rows.inputs[field.name])
        if field.axes and not np.isin(values, (0, 1)).all():
            pad = values[values != field.pad[0]][:1].tolist() or [field.declared.pad]
            field = replace(field, declared=replace(field.declared, pad=pad[0]))
        fields.append(field)
    return Layout(fields)
