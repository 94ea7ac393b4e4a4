"""Triton's data types."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class DType:
    name: str  # as on the wire: FP32, BYTES
    storage: np.dtype[Any]
    kind: str  # NumPy's letter, or "E" for BF16

    def __reduce__(self) -> tuple[Any, ...]:
        return dtype_of, (self.name,)  # types are compared by identity

    @property
    def is_float(self) -> bool:
        return self.kind in "fE"

    @property
    def range(self) -> tuple[Any, Any]:
        """The least and the greatest finite value."""
        if self.is_float:
            most = float(ml_dtypes.finfo(self.storage).max)
            return -most, most
        if self.kind == "b":
            return 0, 1
        return int(np.iinfo(self.storage).min), int(np.iinfo(self.storage).max)

    def holds(self, value: object) -> bool:
        """Whether a scalar fits, allowing floats their rounding."""
        if self is BYTES:
            return isinstance(value, bytes | str)
        number = value.item() if isinstance(value, np.generic) else value
        if not isinstance(number, int | float):
            return False
        if isinstance(number, float) and not math.isfinite(number):
            return self.is_float
        low, high = self.range
        return bool(low <= number <= high) and (self.is_float or number == int(number))

    def store(self, values: Any) -> NDArray[Any]:
        """Values that fit, as an array of the storage type."""
        if self is BYTES:
            return to_bytes(np.asarray(values, dtype=object))
        return np.asarray(values, dtype=self.storage)


def to_bytes(items: NDArray[Any]) -> NDArray[Any]:
    """An object array of exact `bytes`; text becomes UTF-8. Anything else raises TypeError."""
    from .. import _kernel  # This module is imported before the package has found its kernel.

    return _kernel.to_bytes(items)


BYTES = DType("BYTES", np.dtype(object), "O")
BF16 = DType("BF16", np.dtype(ml_dtypes.bfloat16), "E")
_PLAIN = {
    "BOOL": "bool",
    **{f"INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
DTYPES = {
    name: DType(name, np.dtype(spelt), np.dtype(spelt).kind) for name, spelt in _PLAIN.items()
}
DTYPES.update(BYTES=BYTES, BF16=BF16)
BOOL, INT32, INT64, FP32 = (DTYPES[name] for name in ("BOOL", "INT32", "INT64", "FP32"))

_SPELLINGS = {
    **DTYPES,
    **{f"TYPE_{name}": dtype for name, dtype in DTYPES.items()},
    **{spelt: DTYPES[name] for name, spelt in _PLAIN.items()},
    "TYPE_STRING": BYTES,
    "object": BYTES,
    "bytes": BYTES,
    "bfloat16": BF16,
}
_KNOWN: dict[object, DType] = {}


def dtype_of(spelling: Any) -> DType:
    """The type that a Triton name, a NumPy type or a torch dtype stands for."""
    if spelling not in _KNOWN:
        name = np.dtype(spelling).name if isinstance(spelling, type) else str(spelling)
        found = _SPELLINGS.get(name.removeprefix("torch."))
        if found is None:
            raise TypeError(f"has type {name}, expected one of {', '.join(DTYPES)}")
        _KNOWN[spelling] = found
    return _KNOWN[spelling]


def is_count(value: object, least: int = 1) -> bool:
    return (
        isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least
    )
