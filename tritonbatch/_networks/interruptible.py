"""`tb.interruptible`: gives the scheduler a chance to pause a call before each layer."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .._current import current
from .._log import log

Module = TypeVar("Module", bound=nn.Module)

_is_compiling = torch.compiler.is_compiling


def interruptible(net: Module) -> Module:
    """Lets the preemptive scheduler pause `net` between its layers to run a more urgent call.

        self.net = tb.interruptible(net)

    This is your word that `predict` may be entered again meanwhile, on another thread. So it must
    keep the values of one call in local variables, not on `self` or on the network.

    It marks the network's layers and returns the same network. Outside the scheduler that network
    behaves as before. A compiled or scripted network, or such a part of one, cannot be paused,
    unless `tb.optimized` compiled it.
    """
    if not isinstance(net, nn.Module):
        raise TypeError(f"tb.interruptible got a {type(net).__name__}, expected a torch.nn.Module")
    if is_compiled(net):
        log.warning(
            "tb.interruptible: a compiled or scripted network cannot be paused, so urgent work "
            "will wait for the end of a time slice. Use tb.optimized(net, compile=True) instead"
        )
    else:
        current.expects_pauses = True
        mark_layers(net)
    return net


def is_compiled(module: nn.Module) -> bool:
    compiled = hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None)
    return bool(compiled) or isinstance(module, torch.jit.ScriptModule)


def mark_layers(module: nn.Module, is_listed: bool = False) -> None:
    """Marks the innermost modules. It also marks the members of lists and the modules with a
    `forward` of their own, whose fused code may call none of those."""
    if is_compiled(module) or isinstance(module, nn.Dropout | nn.Identity):
        return
    children = list(module.children())
    if (is_listed or not children or "forward" in vars(module)) and not is_marked(module):
        # A forward hook would do the same, but it costs more and turns off torch's fused layers.
        vars(module)["forward"] = pausing(module.forward)
    if hasattr(without_pause(module.forward), "is_compiled_block"):
        return  # A change to its parts would make its compiled code invalid.
    for child in children:
        mark_layers(child, isinstance(module, nn.ModuleList | nn.Sequential))


def is_marked(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) is _forward_after_pause


def pausing(forward: Callable[..., Any]) -> Callable[..., Any]:
    paused = functools.partial(_forward_after_pause, forward)
    return functools.update_wrapper(paused, forward, updated=())


def without_pause(forward: Any) -> Any:
    return forward.args[0] if getattr(forward, "func", None) is _forward_after_pause else forward


def _forward_after_pause(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not _is_compiling() and (call := current.call) and call.pauses:
        call.pauses.between_layers()
    return forward(*args, **kwargs)
