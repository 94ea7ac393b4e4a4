"""Says whether a module may be recorded, and whether it is still as it was then."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..comparing import are_same
from ..copies import LIBRARIES
from ..derived import stamp
from ..twins import HOOK_TABLES, global_hooks, is_opaque
from ..unpad.rotary import is_rotary

# A module that changes more often than this would spend more time on recordings than they save.
MOST_CHANGES = 8


class Snapshot:
    """
    Args:
        copies_weights: Whether the recording holds copies of the weights. If it reads the weights
            themselves, only their places matter.

    Attributes:
        obstacle: Why a recording could not stand in for the module, or "" if it could. Code of the
            user's may have effects, or read what no snapshot sees, so it has to run each time.
    """

    def __init__(self, module: nn.Module, copies_weights: bool = True) -> None:
        self._stamp: Any = stamp if copies_weights else torch.Tensor.data_ptr
        self._modules = list(module.modules())
        self.obstacle = next(_obstacles(self._modules), "")
        # A rotary table may rebuild itself for each call, always from the same settings.
        states = [vars(each) for each in self._modules if not is_rotary(each)]
        weights = [state[name] for state in states for name in ("_parameters", "_buffers")]
        configs = {id(s["config"]): vars(s["config"]) for s in states if "config" in s}
        hooks = [state[name] for state in map(vars, self._modules) for name in HOOK_TABLES]
        children = [state["_modules"] for state in states]
        tables = (*states, *configs.values(), *children, *hooks, *weights)
        self._views = [each.values() for each in tables]
        self._weights = [each for table in weights for each in table.values() if each is not None]
        self._kinds: list[Any] = list(set(map(type, self._modules)))
        self._values, self._stamps = self._read(), list(map(self._stamp, self._weights))

    def holds(self) -> bool:
        if not are_same(self._read(), self._values):
            return False
        return list(map(self._stamp, self._weights)) == self._stamps

    def _read(self) -> list[Any]:
        code = (kind.forward for kind in self._kinds)
        return list(itertools.chain(*self._views, map(type, self._modules), code, global_hooks()))


def _obstacles(modules: list[nn.Module]) -> Iterator[str]:
    if global_hooks():
        yield "every module has a hook"
    for module in modules:
        name = type(module).__name__
        if module.training:
            yield f"its {name} is in training mode"
        owners = (type(module).__module__, getattr(type(module).forward, "__module__", ""))
        if is_opaque(module) or any(each.partition(".")[0] not in LIBRARIES for each in owners):
            yield f"its {name} is not the code of transformers or torch"
        hooks = [hook for table in HOOK_TABLES for hook in vars(module)[table].values()]
        if module is not modules[0] and not all(_is_idle(hook, module) for hook in hooks):
            yield f"its {name} has a hook"


def _is_idle(hook: Any, module: nn.Module) -> bool:
    """transformers adds a hook that collects the weights of attention, which "sdpa" never makes."""
    is_theirs = str(getattr(hook, "__module__", "")).startswith("transformers.")
    way = getattr(vars(module).get("config"), "_attn_implementation", None)
    return is_theirs and way == "sdpa" and "Attention" in type(module).__name__
