"""What the built-in decoders share."""

import importlib
import math
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .._errors import ConfigError, RequestError
from .._spec import declarations
from .._spec.dtypes import is_count


def require(module: str, package: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this decoder needs {package}. Run: pip install {package}") from error


def check_limits(**limits: Any) -> None:
    for name, value in limits.items():
        if not is_count(value):
            raise ConfigError(f"{name} is {value!r}, expected a whole number from 1 up")


class Decoder(declarations.Decoder):
    """Decodes element by element. A bad one gives its error in place of a value."""

    def __init__(
        self,
        decode: Callable[[bytes], Any],
        max_bytes: int,
        sample: Callable[[str], bytes] = str.encode,
        expansion: int = 1,
    ) -> None:
        """`expansion` is the most bytes of memory that one byte of input becomes."""
        check_limits(max_bytes=max_bytes)
        self._decode = decode
        self._max_bytes = max_bytes
        self._sample = sample  # makes valid input from some words, for `tritonbatch check`
        self._expansion = expansion

    def _decoded_bytes(self, item: bytes) -> int:
        return self._expansion * len(item) if len(item) <= self._max_bytes else 0

    def __call__(self, items: list[bytes]) -> list[Any]:
        return [self._one(item) for item in items]

    def _one(self, item: bytes) -> Any:
        if len(item) > self._max_bytes:
            return RequestError(f"got {len(item)} bytes, expected at most {self._max_bytes}")
        try:
            return self._decode(item)
        except RequestError as error:
            return RequestError(str(error))  # without the frames, which hold whole requests


class ParallelDecoder(Decoder):
    """For files whose libraries let other threads run while they decode."""

    _runs_on_own_thread = True

    def __call__(self, items: list[bytes]) -> list[Any]:
        return (
            list(_pools.pool.map(self._one, items)) if len(items) > 1 else super().__call__(items)
        )


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0))
    root = Path("/sys/fs/cgroup")
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((root / name).read_text() for name in files).split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return min(cores, math.ceil(quota / period))
    return cores


class _Pools(threading.local):
    """Each priority level decodes on a thread of its own, and must not queue behind another."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(usable_cores(), "tritonbatch-decode")


_pools = _Pools()
