"""A set of inputs, compiled once for the kernel, and collated with it on the host."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import _kernel
from .._spec.dtypes import BF16, BOOL, BYTES, DType
from .._spec.fields import InputField, find_ties
from .arrays import Array, converted
from .batch import Batch

Inputs = Mapping[str, Any]  # One request's tensors, or those of some of its rows.
Verdict = tuple[int, tuple[int, ...]] | str  # A request's rows and variable sizes, or its fault.


class Layout:
    """
    Attributes:
        tensors: Name and type of everything in a batch, in the order that the kernel returns it.
        geometry: What the planner needs to know of each input.
        exact_axes: The places in a row's variable sizes that may not be padded.
        checking: The kernel's form of the fields.
        trusting: The same without bounds, for requests that have passed `inspect`.
    """

    def __init__(self, fields: Sequence[InputField], inputs: int | None = None) -> None:
        """The first `inputs` of the fields are inputs, and any others are state."""
        self.fields = tuple(fields)
        self.index = {field.name: index for index, field in enumerate(fields)}
        self.tensors: list[tuple[str, DType]] = []
        self.checking, self.trusting = _kernel.Fields(), _kernel.Fields()
        for field, tie in zip(fields, find_ties(fields), strict=True):
            self.tensors += [(field.name, field.dtype), *(each[1:] for each in field.companions)]
            declared = field.declared
            for native, bounds in ((self.checking, field.bounds), (self.trusting, None)):
                native.add(
                    field.name,
                    field.dtype.kind,
                    field.dims,
                    field.pad,
                    left=declared.side == "left",
                    mask=bool(declared.mask),
                    lengths=bool(declared.lengths),
                    packed=bool(declared.packed),
                    allowed=field.allowed,
                    bounds=bounds,
                    tie=tie,
                )
        self.geometry = tuple(
            (*_extent(field), inputs is None or index < inputs)
            for index, field in enumerate(fields)
        )
        ragged = (field.ragged for field in fields for _ in field.axes)
        self.exact_axes = [index for index, padded in enumerate(ragged) if not padded]
        self._names = [name for name, _ in self.tensors]
        self._mask_types = {
            str(each.declared.mask): each.mask_dtype
            for each in fields
            if each.mask_dtype is not BOOL
        }
        self.limited = [f for f in fields if f.declared.min_length or f.declared.max_length]
        self.padded_floats = [each for each in fields if each.axes and each.dtype.kind == "f"]
        self.has_objects = any(field.dtype is BYTES for field in fields)
        self._plain = not any(field.dtype in (BF16, BYTES) for field in fields)

    def __reduce__(self) -> tuple[Any, ...]:
        """Lets a batch be pickled, as a DataLoader's workers do."""
        return Layout, (self.fields,)

    def __deepcopy__(self, _: object) -> "Layout":
        return self  # it never changes

    def inspect(self, requests: list[Inputs]) -> list[Verdict]:
        verdicts = self.checking.inspect(requests)
        for field in self.limited:
            least, most = field.declared.min_length, field.declared.max_length or math.inf
            for index, request in enumerate(requests):
                shape = () if isinstance(verdicts[index], str) else request[field.name].shape
                for size in (shape[axis] for axis in field.axes if shape):
                    if not least <= size <= most:
                        limit = f"at least {least}" if size < least else f"at most {most}"
                        verdicts[index] = (
                            f"input '{field.name}' has length {size}, expected {limit}"
                        )
        return verdicts

    def exact_sizes(self, size: tuple[int, ...]) -> tuple[int, ...]:
        return tuple([size[index] for index in self.exact_axes])

    def collate(
        self, requests: list[Inputs], max_bytes: int, pytorch: Any = None, check: bool = False
    ) -> Batch:
        """A batch of NumPy arrays or, given the module `pytorch`, of torch tensors."""
        native = self.checking if check else self.trusting
        arrays, shapes = native.collate(requests, max_bytes)
        tensors: Any = arrays
        if pytorch:
            tensors = map(pytorch.from_numpy if self._plain else pytorch.to_tensor, arrays)
        return self.batch(zip(self._names, tensors), shapes)  # noqa: B905 (strict= is slow)

    def batch(self, tensors: Any, shapes: list[NDArray[Any]]) -> Batch:
        batch = Batch(tensors)
        for name, dtype in self._mask_types.items():
            batch[name] = converted(batch[name], dtype)
        batch._layout = self
        batch._shapes = shapes
        return batch


def _extent(field: InputField) -> tuple[int, int, int, bool]:
    fixed = math.prod(size for size in field.dims if size >= 0)
    mask_size = field.mask_dtype.storage.itemsize if field.declared.mask else 0
    size = fixed * field.dtype.storage.itemsize + mask_size
    return fixed, len(field.axes), size, bool(field.declared.packed)


def repeat_row(row: Array, shape: tuple[int, ...]) -> Array:
    """A view of `row` at a larger shape. Nothing is copied until the kernel reads it."""
    return np.broadcast_to(row, shape) if isinstance(row, np.ndarray) else row.expand(shape)


def with_filler(entries: list[Any], rows: Sequence[Any], filler: int) -> list[Any]:
    """The entries, and `filler` copies of the smallest of their `rows`. A real row is valid input
    for any model."""
    if not filler:
        return entries
    smallest = entries[min(range(len(rows)), key=lambda index: rows[index].size)]
    return [*entries, {k: repeat_row(v[:1], (filler, *v.shape[1:])) for k, v in smallest.items()}]


def default_for(field: InputField, rows: int, sizes: Sequence[int] = ()) -> Array:
    """An omitted input's default. A scalar takes `sizes` on the variable axes."""
    value = np.asarray(field.default)
    variable = iter(sizes)
    dims = value.shape or [size if size >= 0 else next(variable) for size in field.dims]
    return repeat_row(value, (rows, *dims))
