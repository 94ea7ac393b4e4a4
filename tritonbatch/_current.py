"""Lets a wrapped network, deep inside `predict`, reach the call that it is running for."""

import threading
from typing import Any


class _Current(threading.local):
    call: Any = None  # The engine's Call that this thread is working on, if there is one.
    expects_pauses = False  # Whether `tb.interruptible` was used while the model loaded.


current = _Current()
