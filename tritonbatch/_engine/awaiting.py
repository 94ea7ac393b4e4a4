"""Lets the engine call an `async def` function like any other.

All hooks share one event loop, so a connection that one has opened can serve the others. The loop
runs on the thread of whoever waits, so torch's modes apply.
"""

import asyncio
import atexit
import concurrent.futures
import functools
import inspect
import threading
from collections.abc import Awaitable
from typing import Any

from .._schedule.pauses import using

_SHORT_TURN_SECONDS = 0.002
_running = threading.RLock()  # Whoever runs the loop holds it.
_claims: list[object] = []  # One for each caller that wants the loop until its own result is there.


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


def blocking(function: Any, overlaps: bool = False) -> Any:
    """A function that waits for the result if that is awaitable, which a decorator can hide.

    One that `overlaps` needs no thread of its own, and so can run while another hook awaits.
    """
    if function is None:
        return None
    wait = _wait_beside_others if overlaps else _wait

    @functools.wraps(function, updated=())
    def call(*arguments: Any) -> Any:
        result = function(*arguments)
        return wait(result) if type(result) is not dict and inspect.isawaitable(result) else result

    return call


def _wait(result: Awaitable[Any]) -> Any:
    # A call that holds the loop must not pause, because the call that interrupts it needs it too.
    _claims.append(result)
    try:
        with using(None), _running:
            return _loop().run_until_complete(result)
    finally:
        _claims.remove(result)


def _wait_beside_others(result: Awaitable[Any]) -> Any:
    """Runs the loop in short turns, and only while nobody else wants it."""

    ended = _loop().create_future()

    async def awaited() -> Any:
        try:
            return await result
        finally:
            ended.set_result(None)

    future = asyncio.run_coroutine_threadsafe(awaited(), _loop())
    while not future.done():
        if _claims or not _running.acquire(blocking=False):
            concurrent.futures.wait([future], _SHORT_TURN_SECONDS)
            continue
        try:
            _loop().run_until_complete(asyncio.wait([ended], timeout=_SHORT_TURN_SECONDS))
        finally:
            _running.release()
    return future.result()
