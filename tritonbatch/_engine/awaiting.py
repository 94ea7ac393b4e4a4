"""Lets the engine call an `async def` function like any other."""

import asyncio
import atexit
import functools
import inspect
import threading
from typing import Any

from .._current import current

_turn = threading.RLock()


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    """All hooks share one loop, so a connection that one has opened can serve the others."""
    loop = asyncio.new_event_loop()
    atexit.register(loop.close)
    return loop


def blocking(function: Any) -> Any:
    """The function itself, or for an `async def` one a function that waits for its result."""
    called = function if inspect.isroutine(function) else type(function).__call__
    if not (inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(called)):
        return function

    @functools.wraps(function)
    def wait(*arguments: Any) -> Any:
        # The loop runs on the caller's thread, so torch's modes apply. A call that holds the loop
        # must not pause, because the call that interrupts it would need the loop too.
        call = current.call
        pauses = call and call.pauses
        with _turn:
            try:
                if call:
                    call.pauses = None
                return _loop().run_until_complete(function(*arguments))
            finally:
                if call:
                    call.pauses = pauses

    return wait
