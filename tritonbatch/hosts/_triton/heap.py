"""Tunes malloc and the garbage collector in the process that Triton gives to one instance."""

import ctypes
import gc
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


def exempt_loaded_objects() -> None:
    """Has the garbage collector pass over all that exists now: the model and its libraries.

    A large batch keeps enough objects alive to set off a full collection, which would otherwise
    visit a million objects that are there to stay, and take a tenth of a second.
    """
    gc.freeze()


def collect_requests() -> None:
    """Frees the requests that reference cycles still hold. One that is freed after the stub's
    shared memory crashes the stub."""
    gc.collect()
    gc.unfreeze()


def return_free_memory() -> None:
    """Hands the system what a load has freed, which the heap would otherwise keep."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(0)
