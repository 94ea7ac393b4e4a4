"""Private copies of the values that pass between the engine and the author's code.

A hook may change what it is given, and may reuse what it has returned. The engine needs both again:
for a retry, for filler rows, or because rows wait while the hook serves others.
"""

from collections.abc import Callable
from typing import Any

from .. import _kernel
from .arrays import is_tensor


class Remakeable:
    """A value that is quicker to make again than to copy. Its first "copy" is the value itself."""

    def __init__(self, value: Any, make: Callable[[], Any]) -> None:
        self._unused, self._make = [value], make

    def take(self) -> Any:
        return self._unused.pop() if self._unused else self._make()


def copy_value(value: Any) -> Any:
    """Copies arrays, tensors and plain containers, to any depth. Other objects stay shared.

    Within the value, what was one list or dict stays one, so cycles end. The elements of an object
    array are rows, and each gets copies of its own.
    """
    return _kernel.copy_value(value, _copy_other)


def _copy_other(value: Any) -> Any:
    if isinstance(value, Remakeable):
        return value.take()
    return value.clone() if is_tensor(value) else value
