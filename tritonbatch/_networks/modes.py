"""The modes in which a self-check or a warm-up runs a network. Like torch's own modes, they belong
to a thread, since the network's own code stands between the caller and the operators."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Modes(threading.local):
    plain = False  # Whether an optimized network must compute as its original does, for a check.
    unrecorded = False  # Whether its blocks must run their own code, for a check.
    checking = False  # Whether the network that runs is a copy made for a check.
    exact = False  # Whether `tb.optimized` is to ignore its dtype, for a comparison.
    dtypes: list[str] | None = None  # Gathers those that `tb.optimized` is given.
    capturing = (
        False  # Whether a CUDA graph is being recorded, which compiled code must stay out of.
    )
    lowered: Any = None  # Gives a weight in half precision, while a network runs in that.
    stepping = False  # Whether a generator is loading, which checks its network by itself.
    in_region = False  # Whether what torch compiles now is one of the library's own regions.
    warming_up = False  # Whether a network may compile for the inputs that it now gets.
    replacing_hooks: set[int] | None = None  # Gathers the ids of the hooks that return a value.


modes = _Modes()


@contextlib.contextmanager
def switched_on(mode: str) -> Iterator[None]:
    before = getattr(modes, mode)
    setattr(modes, mode, True)
    try:
        yield
    finally:
        setattr(modes, mode, before)
