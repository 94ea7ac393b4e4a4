"""Copies of modules that share the original's weights, so that the original is never changed."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn

from .._current import current
from .interruptible import is_compiled, pausing, without_pause

Module = TypeVar("Module", bound=nn.Module)
Forward = Callable[..., Any]

_SAVED_BUFFER_BYTES = 1 << 20  # Larger buffers are tables, which no call writes to.


def shallow_copy(module: Module) -> Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    if "forward" in vars(module) and not has_own_forward(module):
        vars(copy)["forward"] = pausing(types.MethodType(type(module).forward, copy))
    return copy


def has_own_forward(module: nn.Module) -> bool:
    """Whether something other than `tb.interruptible` has replaced the class's `forward`."""
    if "forward" not in vars(module):
        return False
    return getattr(without_pause(module.forward), "__func__", None) is not type(module).forward


def holds_only_buffers(module: nn.Module) -> bool:
    """Whether it is a table, such as a rotary embedding, which may rebuild itself in a call."""
    return bool(module._buffers) and not (module._parameters or module._modules)


def with_forward(module: nn.Module, replacement: Forward, *settings: object) -> nn.Module:
    """A copy of the module that calls `replacement` with the module's own `forward`."""
    copy = shallow_copy(module)
    vars(copy)["forward"] = functools.partial(replacement, module.forward, *settings)
    return copy


def copy_tree(net: Module) -> Module:
    """A copy of every module, with hooks of its own. Weights stay shared, also after `.to()`."""
    copies: dict[nn.Module, nn.Module] = {}

    def copy_of(module: Any) -> Any:
        if module is None or is_opaque(module) or holds_only_buffers(module):
            return module
        if module not in copies:
            copy = copies[module] = shallow_copy(module)
            for name, value in vars(module).items():
                if isinstance(value, dict) and "hooks" in name:
                    vars(copy)[name] = value.copy()
            vars(copy)["_modules"] = {k: copy_of(child) for k, child in module._modules.items()}
        return copies[module]

    tree: Module = copy_of(net)
    return tree


def is_opaque(module: nn.Module) -> bool:
    """Whether a copy of the module would still run the original's parts."""
    return (
        is_compiled(module) or has_own_forward(module) or isinstance(module, torch.fx.GraphModule)
    )


def open_modules(net: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The modules, parents first, that may be given another `forward` in a `copy_tree`."""
    if not (is_opaque(net) or holds_only_buffers(net)):
        yield path, net
        for name, child in net.named_children():
            yield from open_modules(child, f"{path}.{name}" if path else name)


def wrapper_of(net: Module, forward: Forward) -> Module:
    """A copy of the network that is called through `forward`, and changes its mode with it."""
    wrapper = shallow_copy(net)
    vars(wrapper).update(forward=forward, train=functools.partial(_train_both, wrapper, net))
    return wrapper


def _train_both(wrapper: nn.Module, net: nn.Module, mode: bool = True) -> nn.Module:
    net.train(mode)
    wrapper.training = mode
    return wrapper


class Snapshot:
    """The attributes, buffers and parts of each module, any of which a call may replace."""

    def __init__(self, net: nn.Module) -> None:
        tables = (t for each in net.modules() for t in (vars(each), each._buffers, each._modules))
        self._saved: list[tuple[Any, Any]] = [(table, dict(table)) for table in tables]

    def restore(self, keep_additions: bool = False) -> bool:
        """Returns whether there was anything to undo."""
        has_changed = False
        for table, saved in self._saved:
            added = () if keep_additions else table.keys() - saved.keys()
            if added or any(table.get(name) is not value for name, value in saved.items()):
                has_changed = True
                table.update(saved)
                for name in added:
                    del table[name]
        return has_changed


@contextlib.contextmanager
def trial(net: nn.Module) -> Iterator[None]:
    """For calls on made-up input. They leave the network's mode, parts and buffers and torch's
    random numbers as they were, and the scheduler does not take them for a call of its own."""
    snapshot, training = Snapshot(net), [each for each in net.modules() if each.training]
    small = [each for each in net.buffers() if each.nbytes <= _SAVED_BUFFER_BYTES]
    saved = [each.clone() for each in small]
    device = next(net.parameters(), torch.empty(0)).device
    call, current.call = current.call, None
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
                for buffer, values in zip(small, saved, strict=True):
                    if not torch.equal(buffer, values):
                        buffer.copy_(values)
    finally:
        current.call = call
        # transformers adds hooks on first use, and an attribute that says so.
        snapshot.restore(keep_additions=True)
        for module in training:  # A scripted module keeps its mode out of the snapshot's sight.
            module.training = True
