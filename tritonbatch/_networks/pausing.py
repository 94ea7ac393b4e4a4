"""The points at which the scheduler may pause a call."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._schedule.pauses import running

_is_compiling = torch.compiler.is_compiling


def pause(is_reentrant: bool = False) -> None:
    """`is_reentrant` is true where `tb.interruptible` has put the point."""
    if not _is_compiling() and (pauses := running.pauses):
        pauses.between_layers(is_reentrant)


def pausing(forward: Callable[..., Any]) -> Callable[..., Any]:
    paused = functools.partial(_forward_after_pause, forward)
    vars(paused)["__wrapped__"] = forward
    return paused


def is_pausing(forward: Any) -> bool:
    return getattr(forward, "func", None) is _forward_after_pause


def without_pause(forward: Any) -> Any:
    return forward.args[0] if is_pausing(forward) else forward


def _forward_after_pause(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    pause(True)
    return forward(*args, **kwargs)
