"""A declaration joined with the type and dims of its tensor, and checked against them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import ConfigError
from .config import matches
from .declarations import Input, Output
from .dtypes import BOOL, BYTES, INT32, INT64, DType, dtype_of


def variable_axes(dims: Sequence[int]) -> tuple[int, ...]:
    """The variable axes, counting the rows as axis 0."""
    return tuple(axis for axis, size in enumerate(dims, 1) if size < 0)


def pad_element(tensor: str, dtype: DType, pad: Any) -> NDArray[Any]:
    """The pad value as one stored element."""
    if dtype is BYTES and isinstance(pad, int) and pad == 0:
        pad = b""
    if not dtype.holds(pad):
        raise ConfigError(f"{tensor} is {dtype.name}, which cannot hold pad={pad!r}")
    return dtype.store([pad])


@dataclass(frozen=True, eq=False)
class InputField:
    name: str
    dtype: DType
    dims: tuple[int, ...]
    declared: Input
    allowed: tuple[int, ...] = ()
    ragged: bool = True  # if not, rows share a call only where this input's sizes are equal

    def __post_init__(self) -> None:
        declared = self.declared
        for need in ("mask", "lengths", "packed", "min_length", "max_length"):
            if getattr(declared, need) and not self.axes:
                raise self._refusal(
                    f"has dims {list(self.dims)}, but {need}= needs a variable axis. "
                    f"Remove {need}=, or write -1 in its dims"
                )
        if declared.packed and self.axes != (1,):
            raise self._refusal(
                f"has dims {list(self.dims)}, but packed= needs the first axis to be the only "
                "variable one"
            )
        if declared.packed and self.allowed:
            raise self._refusal("is packed, so it cannot be padded to allowed_lengths; remove one")
        _ = self.pad, self.bounds, self.default

    def _refusal(self, problem: str) -> ConfigError:
        return ConfigError(f"input '{self.name}' {problem}")

    @cached_property
    def axes(self) -> tuple[int, ...]:
        return variable_axes(self.dims)

    @cached_property
    def pad(self) -> NDArray[Any]:
        return pad_element(f"input '{self.name}'", self.dtype, self.declared.pad)

    @cached_property
    def mask_dtype(self) -> DType:
        """The type in which the model gets the mask. The kernel always makes it as BOOL."""
        return BOOL if self.declared.mask_dtype is None else dtype_of(self.declared.mask_dtype)

    @cached_property
    def companions(self) -> list[tuple[str, str, DType]]:
        """`(role, name, type)` of the tensors that come with this one, in the kernel's order."""
        roles = (("mask", BOOL), ("lengths", INT64), ("packed", INT32))
        found = ((role, getattr(self.declared, role), dtype) for role, dtype in roles)
        return [entry for entry in found if entry[1]]

    @cached_property
    def bounds(self) -> tuple[Any, Any] | None:
        """The declared bounds, narrowed to values of the type."""
        if self.declared.bounds is None:
            return None
        if self.dtype is BYTES:
            raise self._refusal("is BYTES, which has no bounds; remove bounds=")
        low, high = self.declared.bounds
        if self.dtype.is_float:
            # A client that sends the bound itself sends it rounded to the type.
            return self._rounded(low), self._rounded(high)
        least, most = self.dtype.range
        if low > most or high < least:
            raise self._refusal(f"is {self.dtype.name}, with no value in bounds=({low}, {high})")
        return math.ceil(max(low, least)), math.floor(min(high, most))

    def _rounded(self, value: float) -> float:
        if not self.dtype.holds(value):
            return float(value)
        return float(self.dtype.store([value])[0])

    @cached_property
    def default(self) -> NDArray[Any] | None:
        """The stored default: a scalar, or one whole row."""
        if self.declared.default is None:
            return None
        given = self.declared.default
        values = np.asarray(given.tolist() if hasattr(given, "tolist") else given, dtype=object)
        if not all(map(self.dtype.holds, values.flat)):
            raise self._refusal(f"is {self.dtype.name}, which cannot hold default={given!r}")
        if values.ndim and not matches(values.shape, self.dims):
            raise self._refusal(
                f"has a default of shape {list(values.shape)}, "
                f"expected a scalar or {list(self.dims)}"
            )
        bounds = self.declared.bounds
        if bounds and not all(bounds[0] <= value <= bounds[1] for value in values.flat):
            raise self._refusal(f"has default={given!r}, expected values within {bounds}")
        return self.dtype.store(values.tolist())


def find_ties(fields: Sequence[InputField]) -> list[int]:
    """For each field, the earlier one that it shares a mask, lengths or offsets with, or -1."""
    names = {field.name for field in fields}
    owners: dict[str, tuple[int, str]] = {}
    ties = []
    for index, field in enumerate(fields):
        shared = set()
        for role, name, _ in field.companions:
            owner, owner_role = owners.setdefault(name, (index, role))
            other = fields[owner]
            alike = (len(other.axes), other.declared.side) == (len(field.axes), field.declared.side)
            alike &= role != "mask" or other.mask_dtype is field.mask_dtype
            if name in names or owner_role != role or not alike:
                raise ConfigError(
                    f"input '{field.name}' has {role}='{name}', but the batch already holds a "
                    "different tensor of that name. Choose another name. If that is the client's "
                    f'own, write instead: tb.Input(trim="{name}")'
                )
            shared.add(owner)
        shared.discard(index)
        if len(shared) > 1:
            raise ConfigError(f"input '{field.name}' shares names with two inputs, expected one")
        ties.append(shared.pop() if shared else -1)
    return ties


@dataclass(frozen=True, eq=False)
class OutputField:
    name: str
    declared: Output
    dtype: DType | None = None  # None where no config describes the output
    dims: tuple[int, ...] | None = None
    wire_dims: tuple[int, ...] | None = None
    has_rows: bool = True  # If not, the row axis is the engine's own, and messages leave it out.
    per_step: bool = False  # If so, `[rows]` is one step on a variable axis.

    def __post_init__(self) -> None:
        if self.dtype is not None:
            pad_element(f"output '{self.name}'", self.dtype, self.declared.pad)
        if self.dims is None:
            return
        axes = variable_axes(self.dims)
        if self.declared.flat and self.declared.dims is None:
            return  # The config may describe a row or an item, which only a result can tell.
        if not axes and (self.declared.like or self.declared.lengths or self.declared.counts):
            raise ConfigError(
                f"output '{self.name}' has dims {list(self.dims)}, with no variable axis to cut. "
                "Declare it as tb.Output(), or write -1 in its dims, or add flat=True"
            )
        if self.declared.counts and axes != (1,) and not self.declared.flat:
            raise ConfigError(
                f"output '{self.name}' has dims {list(self.dims)}, but counts= needs the first "
                "axis to be the only variable one"
            )

    @cached_property
    def keys(self) -> list[str]:
        """What `predict` must return for this output."""
        return list(filter(None, (self.name, self.declared.lengths, self.declared.counts)))

    @cached_property
    def plain_form(self) -> tuple[Any, tuple[int, ...]] | None:
        """The type and dims of a result that needs neither a cast nor a cut, if there are such."""
        is_cut = self.declared.flat or self.declared.like or len(self.keys) > 1
        if is_cut or self.dims is None or -1 in self.dims:
            return None
        return (
            None if self.dtype is None or self.dtype is BYTES else (self.dtype.storage, self.dims)
        )

    def with_rank(self, rank: int) -> "OutputField":
        """This field for results of that rank, rows included. The config's dims for a flat output
        may be those of one item, and each row then has an axis more."""
        if self.declared.flat and self.declared.dims is None and self.dims is not None:
            if rank == len(self.dims) + 2:
                return replace(self, dims=(-1, *self.dims), wire_dims=None)
            if self.declared.counts or self.declared.lengths or self.declared.like:
                return replace(self, dims=(-1, *self.dims[1:]), wire_dims=None)
        return self

    def shown(self, shape: Sequence[int]) -> list[int]:
        """A shape as the model's author knows it."""
        return list(shape if self.has_rows else shape[1:])

    def axes_like(self, source: InputField) -> list[tuple[int, int]]:
        """Pairs each axis to cut with the axis of `source` that gives its size."""
        mine = source.axes if self.dims is None else variable_axes(self.dims)
        theirs = source.axes * len(mine) if len(source.axes) == 1 else source.axes
        if not theirs or len(mine) != len(theirs) or (source.declared.packed and mine != (1,)):
            raise ConfigError(
                f"output '{self.name}' has dims {list(self.dims or source.dims)}, whose variable "
                f"axes do not match those of input '{source.name}', {list(source.dims)}. "
                'Use tb.Output(lengths="...") and return the lengths'
            )
        return list(zip(mine, theirs, strict=True))
