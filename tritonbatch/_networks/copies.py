"""Copies of modules that share the original's weights, for calls that must leave no trace on it."""

import collections
import contextlib
import copy
import functools
import types
from collections.abc import Collection, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from .._schedule.pauses import running
from .pausing import pausing
from .twins import HOOK_TABLES, Forward, Twin, has_own_forward, is_opaque

__all__ = ["is_opaque", "is_users_hook", "scratch_copy", "shallow_copy", "trial", "with_forward"]

Module = TypeVar("Module", bound=nn.Module)

SMALL_BYTES = 1 << 20
_MOST_COPIED_BYTES = 256 << 20  # Beyond this, buffers hold weights, as in a quantised network.
_NOTES_DEEP = 4
LIBRARIES = ("torch", "transformers")


def shallow_copy(module: Module) -> Module:
    """The copy of a twin keeps its operator, and has attributes of its own like any other copy."""
    made: Any = object.__new__(module.__class__)
    vars(made).update(vars(module))
    if "forward" in vars(module) and not has_own_forward(module):
        vars(made)["forward"] = pausing(types.MethodType(type(made).forward, made))
    copied: Module = module._tb_like(made) if isinstance(module, Twin) else made
    return copied


def with_forward(module: nn.Module, replacement: Forward, *settings: object) -> nn.Module:
    """A copy of the module that calls `replacement` with the module's own `forward`."""
    made = shallow_copy(module)
    vars(made)["forward"] = functools.partial(replacement, module.forward, *settings)
    return made


def is_users_hook(hook: Forward) -> bool:
    """torch and transformers have hooks of their own, which prune weights or record outputs."""
    return str(getattr(hook, "__module__", "")).partition(".")[0] not in LIBRARIES


def scratch_copy(net: Module, kept_hooks: Collection[int] = ()) -> Module:
    """A copy for made-up input. What its calls write goes to attributes, lists and buffers
    of its own. Of the user's hooks, which may write anywhere, it has only those with these ids."""
    copies: dict[int, Any] = {}
    bytes_left = _MOST_COPIED_BYTES

    def is_affordable(size: int) -> bool:
        nonlocal bytes_left
        bytes_left -= size
        return size <= SMALL_BYTES or bytes_left >= 0

    def copy_module(module: Any) -> Any:
        made = copies[id(module)] = shallow_copy(module)
        state = vars(made)
        for name, value in list(state.items()):
            if name in HOOK_TABLES:
                kept = (key for key in value if key in kept_hooks or not is_users_hook(value[key]))
                state[name] = collections.OrderedDict((key, value[key]) for key in kept)
            elif name == "_modules":
                state[name] = {key: copy_of(child) for key, child in module._modules.items()}
            elif name not in ("_parameters", "forward"):
                state[name] = copy_of(value)
        return made

    def copy_of(value: Any, depth: int = _NOTES_DEEP) -> Any:
        if value is None or isinstance(value, int | float | str) or not depth:
            return value
        if id(value) not in copies:
            copies[id(value)] = new_copy_of(value, depth - 1)
        return copies[id(value)]

    def new_copy_of(value: Any, depth: int) -> Any:
        if isinstance(value, nn.Module) and is_opaque(value):
            return value
        if isinstance(value, Twin):
            twin = value._tb_like(copy_of(value._tb_original))
            twin._tb_parts = {name: copy_of(part) for name, part in value._tb_parts.items()}
            return twin
        if isinstance(value, nn.Module):
            return copy_module(value)
        if type(value) is torch.Tensor and _is_dense(value):
            return value.detach().clone() if is_affordable(value.nbytes) else value
        if isinstance(value, np.ndarray):
            return value.copy() if is_affordable(value.nbytes) else value
        if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
            return types.MethodType(value.__func__, copy_of(value.__self__))
        if type(value) in (list, tuple):
            return type(value)(copy_of(each, depth) for each in value)
        if isinstance(value, set | collections.deque):
            return value.copy()
        if isinstance(value, dict) or _is_record(value):
            with contextlib.suppress(Exception):  # An object that cannot be copied stays shared.
                made = copy.copy(value)
                table = made if isinstance(made, dict) else vars(made)
                if made is not value:
                    for key, each in list(table.items()):
                        table[key] = copy_of(each, depth)
                return made
        return value

    scratch: Module = copy_of(net)
    return scratch


def _is_dense(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and not tensor.is_meta
    return is_plain and tensor.layout is torch.strided and not tensor.is_nested


def _is_record(value: object) -> bool:
    """Whether it is a plain object of the user's, whose copy would free no resource twice."""
    kind = type(value)
    is_plain = hasattr(value, "__dict__") and not (callable(value) or hasattr(kind, "__del__"))
    return is_plain and kind.__module__.partition(".")[0] not in (*LIBRARIES, "tritonbatch")


@contextlib.contextmanager
def trial(net: nn.Module) -> Iterator[None]:
    """For calls on made-up input. They leave the network's mode, parts and small tensors and
    torch's random numbers as they were, and the scheduler does not take them for its own calls."""
    modules = list(net.modules())
    tables: list[Any] = [t for each in modules for t in (vars(each), each._buffers, each._modules)]
    contents = [dict(table) for table in tables]
    training = [each for each in modules if each.training]
    tensors = (each for each in (*net.buffers(), *net.parameters()) if _is_dense(each))
    small = [each for each in tensors if each.nbytes <= SMALL_BYTES]
    saved = [each.detach().clone() for each in small]
    device = next(net.parameters(), torch.empty(0)).device
    pauses, running.pauses = running.pauses, None
    try:
        for module in training:
            module.training = False
        with (
            torch.inference_mode(),
            torch.autocast(device.type, enabled=False),
            torch.random.fork_rng([device] if device.type == "cuda" else []),
        ):
            try:
                yield
            finally:
                for tensor, values in zip(small, saved, strict=True):
                    if not torch.equal(tensor, values):
                        tensor.copy_(values)
    finally:
        running.pauses = pauses
        # Additions stay, since transformers adds hooks on first use, and an attribute that says so.
        for table, content in zip(tables, contents, strict=True):
            table.update({k: each for k, each in content.items() if table.get(k) is not each})
        for module in training:  # A scripted module keeps its mode outside its `__dict__`.
            module.training = True
