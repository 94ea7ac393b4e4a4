"""Tells whether an answer in a batch is the answer alone, up to rounding."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._spec.dtypes import BYTES, dtype_of
from ..client import InferenceError

_TOLERANCES = {"FP16": 1e-2, "BF16": 5e-2}
_DEFAULT_TOLERANCE = 1e-4
_MARKER = 5000  # models mask logits with -1e4 and beyond
_MARKER_GAP = 30


def difference(found: Any, expected: Mapping[str, Any], tolerance: float | None) -> str | None:
    """The first difference, in words, or None."""
    if isinstance(found, InferenceError):
        return f"it gets an answer alone, but in a batch {found}"
    for name, value in expected.items():
        if name not in found:
            return f"output '{name}' is missing in a batch"
        counts = [len(parts_of(each)) for each in (found[name], value)]
        if counts[0] != counts[1]:
            return f"output '{name}' comes in {counts[0]} parts in a batch, and {counts[1]} alone"
        for a, b in zip(parts_of(found[name]), parts_of(value), strict=True):
            if a.shape != b.shape:
                shapes = f"{list(a.shape)} in a batch, and {list(b.shape)} alone"
                return f"output '{name}' has shape {shapes}"
            if problem := _values(a, b, tolerance):
                return f"output '{name}' {problem}"
    return None


def parts_of(output: Any) -> list[NDArray[Any]]:
    """An output is a list where its rows differ in shape."""
    return output if isinstance(output, list) else [output]


def _values(found: NDArray[Any], expected: NDArray[Any], tolerance: float | None) -> str | None:
    dtype = dtype_of(expected.dtype)
    share = _TOLERANCES.get(dtype.name, _DEFAULT_TOLERANCE) if tolerance is None else tolerance
    if dtype.is_float:
        return _floats(found, expected, share)
    if dtype is BYTES:
        for a, b in zip(found.flat, expected.flat, strict=True):
            if a != b and not _same_json(a, b, share):
                return f"holds {a!r:.100} in a batch, and {b!r:.100} alone"
    elif wrong := int((found != expected).sum()):
        return f"differs in {wrong} of {found.size} values from its answer alone"
    return None


def _floats(found: Any, expected: Any, share: float) -> str | None:
    found, expected = np.array(found, np.float64).ravel(), np.array(expected, np.float64).ravel()
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0)
    allowed = share * np.maximum(sizes, _scale(sizes))
    wrong = ~np.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
    if not np.any(wrong):
        return None
    errors = np.abs(found[wrong] - expected[wrong])
    worst = errors.argmax()
    return (
        f"differs by up to {errors[worst]:.3g} from its answer alone, "
        f"where {allowed[wrong][worst]:.3g} is allowed"
    )


def _scale(sizes: NDArray[Any]) -> float:
    """The largest size, but for markers far above the rest, which would excuse any error."""
    ordinary = sizes[sizes < _MARKER].max(initial=0)
    apart = sizes[sizes >= _MARKER].min(initial=np.inf) > _MARKER_GAP * ordinary > 0
    return float(ordinary if apart else sizes.max(initial=0))


def _same_json(found: bytes, expected: bytes, share: float) -> bool:
    """Whether both are JSON, and differ only in the rounding of their floats."""
    floats: tuple[list[str], list[str]] = [], []
    try:
        a = json.loads(found, parse_float=floats[0].append)
        b = json.loads(expected, parse_float=floats[1].append)
    except (ValueError, RecursionError):
        return False
    return a == b and len(floats[0]) == len(floats[1]) and not _floats(*floats, share)
