"""Private copies of the values that pass between the runner and the user's code.

A hook may change what it is given, and may reuse what it has returned. The runner needs both again:
for a retry, for filler rows, or because rows wait while the hook serves others.
"""

from typing import Any

import numpy as np
import torch

_IMMUTABLE = frozenset({bool, int, float, str, bytes, type(None)})


def own(value: Any, _copies: dict[int, Any] | None = None) -> Any:
    """Copies arrays, tensors and plain containers, to any depth. Other objects stay shared.

    Within the value, what was one list or dict stays one, so cycles end. The elements of an object
    array are rows, and each gets copies of its own.
    """
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    if isinstance(value, np.ndarray):
        if value.dtype.kind != "O":
            return value.copy()
        return np.fromiter(map(own, value.flat), object, value.size).reshape(value.shape)
    if kind not in (dict, list, tuple, set):
        return value.clone() if isinstance(value, torch.Tensor) else value
    copies = {} if _copies is None else _copies
    if id(value) in copies:
        return copies[id(value)]
    if kind in (tuple, set):
        return kind([own(each, copies) for each in value])
    copy = copies[id(value)] = value.copy()
    if not _IMMUTABLE.issuperset(map(type, value.values() if kind is dict else value)):
        for key in value if kind is dict else range(len(value)):
            copy[key] = own(value[key], copies)
    return copy
