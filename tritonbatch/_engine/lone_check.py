"""Keeps the first promise: a request gets the answer that it would get alone.

Now and then, the most exposed rows of a call run again by themselves, before any answer leaves.
If they differ, the call is thrown away, and the model gets narrower batches from then on.
"""

import enum
import math
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from .._schedule.records import Call, Rows
from .._schedule.spot_checks import SpotChecks
from .._spec.signature import Signature
from .._tensors.arrays import size_of
from .._tensors.difference import Difference, Tolerance
from .comparison import Comparison, Rerun, Run
from .records import Log
from .stats import Stats

_MOST_LONE_RUNS = 2  # For one call of a sound model.
# A label whose scores cannot be seen may differ by a near tie. After one such difference, every
# entry is checked until this many have agreed. Several differences are no chance.
_DOUBTED_ENTRIES, _MOST_DIFFERENCES = 64, 4
_KINDS_OF_SETTINGS = 8  # Clients choose the settings, and must not make every call a new kind.
_SIZE = operator.attrgetter("size")


class Sharing(enum.Enum):
    """Which rows may share a call."""

    ANY = "any"
    EQUAL_SHAPES = "equal_shapes"
    ONE_REQUEST = "one_request"


class LoneCheck:
    """
    Attributes:
        finding: Why the sharing was narrowed, in words.
        doubted_entries: While it is above 0, every entry of every call is checked.
        has_met_a_tie: Whether rounding has changed one of the model's choices.
    """

    def __init__(self, signature: Signature, is_possible: bool, stats: Stats, log: Log) -> None:
        self.sharing, self.finding = Sharing.ANY, ""
        self.tolerance, self.has_met_a_tie = Tolerance(), False
        self.doubted_entries: float = 0
        self.can_repeat = is_possible and signature.options.max_retries > 0
        self._stats, self._log = stats, log
        self._spot_checks, self._checks, self._differences = SpotChecks(), 0, 0.0

    def sharing_key(self, rows: Rows) -> Hashable:
        """Within a group, only rows with the same key may share a call."""
        if self.sharing is Sharing.ANY:
            return None
        return rows.size if self.sharing is Sharing.EQUAL_SHAPES else rows.request

    def companions(self, leader: Rows, rows: list[Rows]) -> list[Rows]:
        """Those of the rows that may share a call with the leader."""
        key = self.sharing_key(leader)
        return rows if key is None else [each for each in rows if self.sharing_key(each) == key]

    def due_kind(self, call: Call) -> Hashable | None:
        """The kind of the call if it is to be checked, and otherwise None."""
        rows, size = call.rows, call.size
        if len(rows) < 2 or not self.can_repeat or self.sharing is Sharing.ONE_REQUEST:
            return None
        first, group = rows[0], rows[0].group
        if all(each.request is first.request and each.size == first.size for each in rows[::-1]):
            return None
        # Each doubling of the padding makes a new kind, and so do four times the rows.
        padding = math.ceil(16 * (size.elements - size.real_elements) / max(size.real_elements, 1))
        kind = (
            group.layout,
            hash(group.settings) % _KINDS_OF_SETTINGS,
            int(size.rows).bit_length() // 2,
            padding.bit_length(),
            padding and _sides_of_padding(rows),
        )
        return kind if self._spot_checks.is_due(kind) or self.doubted_entries > 0 else None

    def passes(self, call: Call, kind: Hashable, together: Run, rerun: Rerun) -> bool:
        """Whether the call's answers may leave. If not, its rows must be planned anew."""
        rows, runs_before = call.rows, self._stats.reruns
        self._checks += 1
        scores = together.watcher.scores_by_row() if together.watcher else []
        self.tolerance.learn_scales([*together.answers, *scores])
        is_doubted, is_convincing, unpadded_axes = self.doubted_entries > 0, False, None
        for index in self._by_exposure(rows):
            if not is_doubted and self._stats.reruns - runs_before >= _MOST_LONE_RUNS:
                break
            # A second entry is worth a run only if it can show what the first could not.
            padded = _padded_axes(rows[index], rows)
            if is_convincing and not is_doubted and not padded & (unpadded_axes or set()):
                continue
            if not (alone := rerun([rows[index]])):
                return _set_apart(rows[index])  # It is to get the error that it gets alone.
            comparison = Comparison(rows, index, (together, alone), rerun, self.tolerance)
            if difference := comparison.unexplained_difference():
                return self._act_on(difference, call, index, comparison)
            self.doubted_entries -= is_doubted
            self.has_met_a_tie |= comparison.has_tie
            is_convincing |= comparison.is_convincing
            unpadded_axes = set(range(len(rows[index].size))) - padded
        # Without a mask, the model reads its padding, which may be harmless only for these values.
        is_masked = call.size.elements == call.size.real_elements or _masks_of(rows[0])
        self._spot_checks.count_pass(kind, is_convincing and bool(is_masked))
        return True

    def _by_exposure(self, rows: list[Rows]) -> list[int]:
        """The entries with the most padding first. Equal ones take turns, from the last on, since
        a model that confuses its rows most often gets the first one right."""
        widest = [max(sizes) for sizes in zip(*map(_SIZE, rows), strict=True)]

        def exposure(index: int) -> tuple[Any, ...]:
            each = rows[index]
            padded_axes = sum(map(operator.lt, each.size, widest))
            row_bytes = size_of(each.inputs.values()) / each.count
            return (
                0 not in each.size,
                padded_axes,
                -row_bytes,
                (index + self._checks - 1) % len(rows),
            )

        return sorted(range(len(rows)), key=exposure, reverse=True)

    def _act_on(
        self, difference: Difference, call: Call, index: int, comparison: Comparison
    ) -> bool:
        self._differences += 1 / 3 if comparison.may_be_rounding else 1
        is_uncertain = difference.share == math.inf or comparison.may_be_rounding
        if is_uncertain and self._differences < _MOST_DIFFERENCES:
            self.doubted_entries = max(self.doubted_entries, _DOUBTED_ENTRIES)
            return _set_apart(call.rows[index])
        # The difference's own text may quote a client's data, which does not belong in a log.
        what = difference.output
        what = what if what.startswith("the scores") else f"the values of '{what}'"
        if self.sharing is Sharing.ANY and comparison.is_cured_by_equal_shapes():
            self.sharing, cause = Sharing.EQUAL_SHAPES, _misread_padding(call.rows[index])
            outcome = "only rows of equal shape share a call"
        else:
            self.sharing, cause = Sharing.ONE_REQUEST, "rows affect each other with no padding"
            cause += ", as in a reduction or a softmax over axis 0"
            outcome = "each request has calls of its own"
            call.planner.cuts_by_cost = False  # A request's own rows must stay together.
        self.finding = f"{what} in a batch differ from those alone. Likely cause: {cause}"
        self._log.warning(
            f"{self.finding}. From now on {outcome}, which is right but slower. "
            "`tritonbatch check` can tell more"
        )
        self._spot_checks, self._differences = SpotChecks(), 0
        return False


def _set_apart(rows: Rows) -> bool:
    rows.group = rows.group._replace(apart=object())
    return False


def _padded_axes(entry: Rows, rows: list[Rows]) -> set[int]:
    sizes = enumerate(zip(*map(_SIZE, rows), strict=True))
    return {axis for axis, each in sizes if entry.size[axis] < max(each)}


def _sides_of_padding(rows: list[Rows]) -> tuple[bool, ...]:
    """Whether the shortest row has floats below and above their pad value. A maximum over zero
    padding, for one, goes wrong only for a row that is all negative."""
    sides: list[bool] = []
    for field in rows[0].group.layout.padded_floats:
        values = min(rows, key=_SIZE).inputs.get(field.name)
        if isinstance(values, np.ndarray) and values.size:
            sides += [values.min() < field.pad[0], values.max() > field.pad[0]]
    return tuple(sides)


def _masks_of(rows: Rows) -> list[str]:
    declared = (field.declared for field in rows.group.layout.fields)
    return [name for each in declared if (name := each.mask or each.lengths or each.trim)]


def _misread_padding(rows: Rows) -> str:
    if masks := _masks_of(rows):
        return f"the model reads its padding, as some step ignores the mask '{masks[0]}'"
    return 'the model reads its padding, and has no mask. Add tb.Input(mask="mask") and use it'
