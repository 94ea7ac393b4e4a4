"""`tb.interruptible`: gives the scheduler a chance to pause a call before each layer."""

import functools
import logging
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .._current import current

Module = TypeVar("Module", bound=nn.Module)

_is_compiling = torch.compiler.is_compiling


def interruptible(net: Module) -> Module:
    """Lets the preemptive scheduler pause `net` between its layers to run a more urgent call.

        self.net = tb.interruptible(net)

    This is your word that `predict` may be entered again meanwhile, on another thread. So it must
    keep the values of one call in local variables, not on `self` or on the network.

    It marks the network's layers and returns the same network. Outside the scheduler that network
    behaves as before. A compiled or scripted network, or such a part of one, cannot be paused.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"tb.interruptible got a {type(net).__name__}, expected a torch.nn.Module")
    if _is_compiled(net):
        logging.getLogger("tritonbatch").warning(
            "tb.interruptible: a compiled or scripted network cannot be paused, so urgent work "
            "will wait for the end of a time slice"
        )
    else:
        current.expects_pauses = True
        _mark(net, is_listed=False)
    return net


def _is_compiled(module: nn.Module) -> bool:
    compiled = hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)
    return bool(compiled) or isinstance(module, torch.jit.ScriptModule)


def _mark(module: nn.Module, is_listed: bool) -> None:
    """Marks the innermost modules, and the members of lists, whose fused code may call none."""
    if _is_compiled(module) or isinstance(module, nn.Dropout | nn.Identity):
        return
    children = list(module.children())
    marked = getattr(module.forward, "func", None) is _forward_after_pause
    if (is_listed or not children) and not marked:
        # A forward hook would do the same, but it costs more and turns off torch's fused layers.
        forward = functools.partial(_forward_after_pause, module.forward)
        vars(module)["forward"] = functools.update_wrapper(forward, module.forward, updated=())
    for child in children:
        _mark(child, isinstance(module, nn.ModuleList | nn.Sequential))


def _forward_after_pause(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_compiling() and (call := current.call) and call.pauses:
        call.pauses.between_layers()
    return forward(*args, **kwargs)
