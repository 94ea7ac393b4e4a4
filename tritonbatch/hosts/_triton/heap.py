"""Tunes malloc in the process that Triton gives to one model instance."""

import ctypes
import os

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def keep_freed_memory() -> None:
    """Has glibc keep freed memory for the next call, unless the user has tuned it already.

    A batch's activations are large enough for glibc to hand them back to the system after each
    layer, and to take page faults for them again. That costs a CPU model up to a tenth of its time.
    """
    if any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ):
        return
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc accepts
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)
