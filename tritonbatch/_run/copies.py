"""Private copies of the values that pass between the runner and the user's code.

A hook may change what it is given, and may reuse what it has returned. The runner needs both again:
for a retry, for filler rows, or because rows wait while the hook serves others.
"""

from typing import Any

import numpy as np
import torch

_IMMUTABLE = frozenset({bool, int, float, str, bytes, type(None)})


def own(value: Any) -> Any:
    """Copies arrays, tensors and plain containers, to any depth. Other objects stay shared."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if kind is dict:
        return {key: own(each) for key, each in value.items()}
    if kind in (list, tuple, set):
        flat = _IMMUTABLE.issuperset(map(type, value))
        return kind(value if flat else map(own, value))
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "O":
            return value.copy()
        return np.fromiter(map(own, value.flat), object, value.size).reshape(value.shape)
    return value.clone() if isinstance(value, torch.Tensor) else value
