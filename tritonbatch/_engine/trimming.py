"""Removes a client's own padding, and parts a request's rows where they may not share a call."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from .._errors import RequestError
from .._schedule.records import Rows
from .._spec.adapting import Trim
from .._spec.signature import Signature
from .._tensors.arrays import on_host


class Trimmer:
    def __init__(self, signature: Signature) -> None:
        self._trims = signature.trims
        self._grouping = signature.grouping_inputs

    def divide(self, rows: Rows) -> list[Rows]:
        """Runs of rows with equal real sizes and `group_by` values, each without its padding."""
        counts = {name: len(value) if value.ndim else 0 for name, value in rows.inputs.items()}
        if len(set(counts.values())) != 1 or 0 in counts.values():
            raise RequestError(f"the inputs have these rows: {counts}, expected equal ones")
        rows = replace(rows, count=max(counts.values()))
        sizes = [_real_sizes(trim, rows.inputs) for trim in self._trims]
        values = [on_host(rows.inputs[name]).reshape(-1).tolist() for name in self._grouping]
        runs, first = [], 0
        for key, run in itertools.groupby(zip(*sizes, *values, strict=True)):
            part = rows.cut(first, first := first + len(list(run)))
            inputs = dict(part.inputs)
            for trim, size in zip(self._trims, key, strict=False):
                for name, axes in trim.axes.items():
                    inputs[name] = _cut(inputs[name], dict(zip(axes, size, strict=True)), trim.left)
            named = zip(self._grouping, key[len(sizes) :], strict=True)
            group = part.group._replace(settings=tuple((n, type(v), v) for n, v in named))
            runs.append(replace(part, inputs=inputs, group=group))
        return runs


def _real_sizes(trim: Trim, inputs: Mapping[str, Any]) -> list[list[int]]:
    """For each row, its size on each axis once the padding is gone."""
    source = on_host(inputs[trim.source])
    padded = {name: [inputs[name].shape[axis] for axis in axes] for name, axes in trim.axes.items()}
    name, whole = next(iter(padded.items()))
    for other, sizes in padded.items():
        if sizes != whole:
            raise RequestError(
                f"input '{other}' has shape {list(inputs[other].shape)}, expected the length of "
                f"'{name}', which has {list(inputs[name].shape)}"
            )
    if trim.is_mask:
        real = np.stack([_extents(source != 0, axis, trim.left) for axis in trim.axes[name]], 1)
        return list(real.tolist())
    lengths = source.reshape(len(source), -1)
    if (outside := (lengths < 0) | (lengths > whole)).any():
        raise RequestError(
            f"input '{trim.source}' holds {lengths[outside][0]}, expected lengths from 0 to that "
            f"of '{name}', which has shape {list(inputs[name].shape)}"
        )
    return list(np.broadcast_to(lengths, (len(source), len(whole))).tolist())


def _extents(mask: Any, axis: int, left: bool) -> Any:
    """How far each row reaches on this axis. Holes stay, and so does one place of an empty row."""
    used = mask.any(axis=tuple(each for each in range(1, mask.ndim) if each != axis))
    places = np.arange(1, used.shape[1] + 1)
    return (used * (places[::-1] if left else places)).max(axis=1, initial=min(len(places), 1))


def _cut(array: Any, sizes: dict[int, int], left: bool) -> Any:
    window = [slice(None)] * array.ndim
    for axis, size in sizes.items():
        window[axis] = slice(array.shape[axis] - size, None) if left else slice(size)
    return array[tuple(window)]
