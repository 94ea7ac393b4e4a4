"""What a wrapped network, deep inside `load` or `predict`, and the engine tell each other."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Current(threading.local):
    call: Any = None  # The engine's Call that this thread is working on, if there is one.
    expects_pauses = False  # Whether `tb.interruptible` was used while the model loaded.
    plain = False  # Whether an optimized network must compute as its original does, for a check.
    checking = False  # Whether its faster operators must run even on input too small to gain.
    in_region = False  # Whether what torch compiles now is one of the library's own regions.
    replacing_hooks: set[int] | None = None  # Gathers the ids of the hooks that return a value.
    warming_up = False  # Whether a network may compile for the inputs that it now gets.


current = _Current()


@contextlib.contextmanager
def switched_on(flag: str) -> Iterator[None]:
    """Sets one of the flags above for this thread, until the block ends."""
    before = getattr(current, flag)
    setattr(current, flag, True)
    try:
        yield
    finally:
        setattr(current, flag, before)
