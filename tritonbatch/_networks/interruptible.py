"""`tb.interruptible`: gives the scheduler a chance to pause a call before each layer."""

from typing import Any, TypeVar

from torch import nn

from .._log import log
from .pausing import is_pausing, pausing
from .twins import Twin, is_compiled, is_open, twin_of

Module = TypeVar("Module", bound=nn.Module)


def interruptible(net: Module) -> Module:
    """Lets the preemptive scheduler pause `net` between its layers to run a more urgent call.

        self.net = tb.interruptible(net)

    An optimized network needs no such wrapper, as long as its calls leave no trace that the library
    can see. This is your word that `predict` may be entered again meanwhile, on another thread,
    whatever they leave.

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
        mark_layers(net)
    return net


def mark_layers(module: Any, is_listed: bool = False) -> None:
    """Marks the innermost modules. It also marks the members of lists and the modules with an
    operator or a `forward` of their own, whose code may call none of those."""
    if is_compiled(module) or isinstance(module, nn.Dropout | nn.Identity):
        return
    is_twin = isinstance(module, Twin)
    operator = module._tb_operator if is_twin else None
    if is_listed or operator or not module._modules or "forward" in vars(module):
        if is_twin:
            module._tb_pauses = True
        elif not is_marked(module):
            # A hook would do the same, but it costs more and turns off torch's fused layers.
            vars(module)["forward"] = pausing(module.forward)
    for name, child in list(module._modules.items()):
        if child is not None:
            if is_twin and is_open(child):  # The mark goes on a twin, and spares the original.
                module._tb_parts[name] = twin_of(child, None, {})
            mark_layers(module._modules[name], isinstance(module, nn.ModuleList | nn.Sequential))


def is_marked(module: nn.Module) -> bool:
    return is_pausing(module.forward)
