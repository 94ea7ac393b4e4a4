"""What a model's author declares about each tensor."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from .._errors import ConfigError
from .dtypes import BYTES, dtype_of, is_count


class Decoded(NamedTuple):
    """A decoder's value, with a note that goes into the row's context under the input's name."""

    value: Any
    note: dict[str, Any]


class Window(NamedTuple):
    """One of the rows that a decoder made of an element. Their list stands in for its value."""

    value: Any
    aligned: dict[str, Any]  # Further inputs that line up with the value, such as token types.
    note: dict[str, Any] | None


class Windows(list[Window]):
    pass


class Decoder:
    """What the engine knows of the built-in decoders, beyond that they can be called."""

    _dims: tuple[int, ...] = ()  # Of the array that an element becomes, or () for a Python object.
    _dtype: Any = None
    _pad = 0  # It pads the input, unless the author states another value.
    _after: str | None = None  # The input whose text it reads too. Its items are then pairs.
    _aligned: tuple[str, ...] = ()  # The further inputs that it makes.
    _gives_windows = False  # Whether its values are `Windows`.
    _fans_out = False  # Whether those may hold more than one.
    _may_use_torch = True
    _runs_on_own_thread = False  # Whether it releases the GIL, and runs none of the author's code.

    def _decoded_bytes(self, item: bytes) -> int:
        """At most about how much memory the element takes once decoded. It must be quick."""
        raise NotImplementedError


def _check_common(declared: "Input | Output | State", names: Sequence[str]) -> None:
    kind = type(declared).__name__
    if declared.side not in ("left", "right"):
        raise ConfigError(f'{kind}: side is {declared.side!r}, expected "left" or "right"')
    for name in names:
        value = getattr(declared, name)
        if value is not None and not (isinstance(value, str) and value):
            raise ConfigError(f'{kind}: {name} is {value!r}, expected a name, as in {name}="x"')
    if declared.dims is not None:
        if not isinstance(declared.dims, Sequence) or not all(
            is_count(size) or size == -1 for size in declared.dims
        ):
            raise ConfigError(f"{kind}: dims is {declared.dims!r}, expected sizes such as (-1, 80)")
        object.__setattr__(declared, "dims", tuple(declared.dims))


@dataclass(frozen=True, kw_only=True, eq=False)
class Input:
    """How one input is checked and padded.

    Attributes:
        pad: The fill value. The default is 0, the empty string for BYTES, or the tokenizer's pad id
            with `tb.decode.tokens`.
        side: Where the padding goes.
        mask: Name of an added bool tensor, rows by variable axes, true on real data.
        mask_dtype: Another type for that mask, such as "int64".
        lengths: Name of an added int64 tensor: `[rows]`, or `[rows, k]` for k variable axes.
        bounds: The least and the greatest value that a request may send.
        default: The value of an optional input that was left out.
        packed: Lay rows end to end, and add int32 `[rows + 1]` offsets under this name.
        decode: Turns a list of BYTES elements into a list of values; see `tb.decode`.
        dims: Sizes after the rows, -1 where variable, for a tensor that no config describes.
        dtype: The type of such a tensor, spelt as by Triton, NumPy or torch.
        trim: The client has padded this input on `side`, and the input of this name is its mask or
            its lengths. That padding is removed before planning.
        min_length: The least size of each variable axis, after decoding and trimming.
        max_length: The greatest such size.
        ragged: False means never to pad it, so only rows of equal shape share a call. The default
            follows the config.
    """

    pad: Any = None
    side: Literal["left", "right"] = "right"
    mask: str | None = None
    lengths: str | None = None
    bounds: tuple[float, float] | None = None
    default: Any = None
    packed: str | None = None
    decode: Callable[[list[bytes]], Sequence[Any]] | None = None
    dims: Sequence[int] | None = None
    dtype: Any = None
    trim: str | None = None
    min_length: int = 0
    max_length: int | None = None
    ragged: bool | None = None
    mask_dtype: Any = None
    _key: str = field(init=False, repr=False)  # equal for declarations that collate alike

    def __post_init__(self) -> None:
        _check_common(self, ("mask", "lengths", "packed", "trim"))
        if self.pad is None:
            pad = self.decode._pad if isinstance(self.decode, Decoder) else 0
            object.__setattr__(self, "pad", pad)
        least, most = self.min_length, self.max_length
        if not is_count(least, 0) or not (most is None or is_count(most, max(least, 1))):
            raise ConfigError(
                f"Input: min_length is {least!r} and max_length is {most!r}, expected whole "
                "numbers, the first no greater than the second"
            )
        if self.ragged is not None and not isinstance(self.ragged, bool):
            raise ConfigError(f"Input: ragged is {self.ragged!r}, expected True or False")
        if self.bounds is not None and not (
            isinstance(self.bounds, Sequence)
            and len(self.bounds) == 2
            and all(isinstance(bound, numbers.Real) for bound in self.bounds)
            and self.bounds[0] <= self.bounds[1]
        ):
            raise ConfigError(f"Input: bounds is {self.bounds!r}, expected (least, greatest)")
        if self.packed and (self.mask or self.side == "left"):
            raise ConfigError("Input: a packed input has no padding; remove mask= and side=")
        if self.decode is not None and not callable(self.decode):
            raise ConfigError(f"Input: decode is {self.decode!r}, expected tb.decode.text(), say")
        try:
            types = [each is None or dtype_of(each) for each in (self.dtype, self.mask_dtype)]
        except TypeError as error:
            raise ConfigError(f"Input {error}") from None
        if self.mask_dtype is not None and (not self.mask or types[1] is BYTES):
            raise ConfigError('Input: mask_dtype= goes with mask=, and is a type such as "int64"')
        key = (self.pad, self.side, self.mask, self.lengths, self.bounds, self.packed, self.dims)
        object.__setattr__(self, "_key", repr((key, types, least, most, self.ragged, self.trim)))


@dataclass(frozen=True, kw_only=True, eq=False)
class Output:
    """How one output is divided among the requests. With no argument: by rows, nothing trimmed.

    Attributes:
        like: Cut the variable axes back to those of this input, on its side.
        lengths: Cut each row to the lengths that `predict` returns under this key.
        counts: Divide a flat list by the per-row counts that `predict` returns under this key.
        pad: Fills the shorter rows of a request whose rows differ in length.
        side: Where the padding lies in an output cut by `lengths`.
        dims: Sizes after the rows, -1 where variable. They win over those of the config.
        flat: Give a request the items of its rows end to end, with no row axis and no filler.
    """

    like: str | None = None
    lengths: str | None = None
    counts: str | None = None
    pad: Any = 0
    side: Literal["left", "right"] = "right"
    dims: Sequence[int] | None = None
    flat: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.flat, bool) or (
            self.flat and self.dims is not None and not self.dims
        ):
            raise ConfigError("Output: flat= is expected to be True or False, and needs an axis")
        ways = ("like", "lengths", "counts")
        _check_common(self, ways)
        given = [way for way in ways if getattr(self, way)]
        if len(given) > 1:
            raise ConfigError(f"Output: got {' and '.join(given)}, expected one of them")
        if self.side == "left" and not self.lengths:
            raise ConfigError("Output: side= goes with lengths=; like= takes its input's side")


@dataclass(frozen=True, kw_only=True, eq=False)
class State:
    """A tensor that `predict` receives and returns under one name, and that comes back to the same
    row at its next step. A state with the name of an input starts as that input.

    Attributes:
        dims: Sizes after the rows. One of them may be -1, and is then 0 at first.
        dtype: Spelt as by Triton, NumPy or torch.
        initial: A scalar, or one whole row.
        pad: The fill value on the variable axis.
        side: Where the padding goes.
        mask: Name of a bool tensor that is true on real data. `predict` returns the new one too.
        lengths: Name of an int64 tensor of lengths. Without a mask, `predict` returns it too.
    """

    dims: Sequence[int]
    dtype: Any
    initial: Any = 0
    pad: Any = 0
    side: Literal["left", "right"] = "right"
    mask: str | None = None
    lengths: str | None = None

    def __post_init__(self) -> None:
        _check_common(self, ("mask", "lengths"))
        try:
            dtype_of(self.dtype)
        except TypeError as error:
            raise ConfigError(f"State {error}") from None
        variable = list(self.dims).count(-1)
        if variable > 1:
            raise ConfigError(f"State: dims is {self.dims}, expected at most one variable axis")
        if variable and not (self.mask or self.lengths):
            raise ConfigError(
                "State: a variable axis needs to say how long each row has become. Add "
                'mask="name" or lengths="name", and return that from predict too'
            )
