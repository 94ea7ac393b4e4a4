"""Private copies of the values that pass between the engine and the author's code.

A hook may change what it is given, and may reuse what it has returned. The engine needs both again:
for a retry, for filler rows, or because rows wait while the hook serves others.
"""

from typing import Any

from .. import _kernel
from .arrays import is_tensor


def copy_value(value: Any) -> Any:
    """Copies arrays, tensors and plain containers, to any depth. Other objects stay shared.

    Within the value, what was one list or dict stays one, so cycles end. The elements of an object
    array are rows, and each gets copies of its own.
    """
    return _kernel.copy_value(value, _copy_tensor)


def _copy_tensor(value: Any) -> Any:
    return value.clone() if is_tensor(value) else value
