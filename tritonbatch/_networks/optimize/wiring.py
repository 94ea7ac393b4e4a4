"""Finds the steps of a block whose `forward` does nothing but pass tensors from layer to layer.

The code of each `forward` runs once with no builtins, no closure and no globals but a few of
torch's functions, on stand-ins for the module and the tensors. So it can learn nothing except what
it reads from the module, and can change nothing. All that it reads is noted, and the steps hold for
exactly as long as those things stay as they were. Code that asks for anything else has no wiring.
"""

import dis
import functools
import operator
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..native.projection import is_linear
from ..twins import global_hooks, has_own_forward, is_open, original_of

# Each of these layers returns one tensor, and takes images in any layout.
_LAYERS = (
    *(nn.Conv2d, nn.BatchNorm2d, nn.LayerNorm, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d),
    *(nn.ReLU, nn.ReLU6, nn.GELU, nn.SiLU, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh),
)
_FUNCTIONS = (functional.relu, functional.gelu, functional.silu, torch.relu, torch.sigmoid)
_NAMESPACES = (torch, nn, functional)
_CONSTANTS = (type(None), bool, int, float, str)
# With these instructions, code could write a global, or go on after a stand-in has refused it.
_FORBIDDEN = ("STORE_GLOBAL", "DELETE_GLOBAL", "SETUP_FINALLY", "PUSH_EXC_INFO")
_MISSING = object()


class _NotWiringError(Exception):
    pass


@dataclass(eq=False)
class Step:
    """A call of a layer or a function. A step with no action stands for an input of the block."""

    action: Any = None
    inputs: tuple["Step", ...] = ()


@dataclass
class _Seen:
    """What the steps have assumed of one module."""

    kind: Any
    forward: Any
    parameters: dict[str, Any]  # A copy of the module has the same table, and so the same weights.
    names: tuple[str, ...]
    settings: dict[str, Any]
    parts: dict[str, "_Seen"] = field(default_factory=dict)

    @classmethod
    def of(cls, module: nn.Module) -> "_Seen":
        kind, names = type(module), tuple(module._modules)
        return cls(kind, kind.forward, module._parameters, names, {"training": False})

    def holds_for(self, module: Any) -> bool:
        state = module.__dict__
        children = state["_modules"]
        if type(original_of(module)) is not self.kind or self.kind.forward is not self.forward:
            return False
        if state["_parameters"] is not self.parameters or tuple(children) != self.names:
            return False
        for name, value in self.settings.items():
            found = state.get(name, _MISSING)
            if found is not value and (type(found) is not type(value) or found != value):
                return False
        for name, part in self.parts.items():
            child = children[name]
            if child is None or not part.holds_for(child) or _is_intercepted(child):
                return False
        return True


def _is_intercepted(module: nn.Module) -> bool:
    state = module.__dict__
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or state.get("_compiled_call_impl"):
        return True
    return "forward" in state and has_own_forward(module)


@dataclass
class Wiring:
    inputs: list[Step]
    steps: list[Step]
    output: Step
    seen: _Seen

    def holds_for(self, block: nn.Module) -> bool:
        return self.seen.holds_for(block) and not global_hooks()


def wiring_of(block: nn.Module) -> Wiring | None:
    steps: list[Step] = []
    seen = _Seen.of(block)
    try:
        inputs = [Step() for _ in range(seen.forward.__code__.co_argcount - 1)]
        output = _run(block, seen, steps, [_tensor(each, steps) for each in inputs])
        return Wiring(inputs, steps, _step_of(output), seen)
    except Exception:  # The code has asked a stand-in for something that it does not offer.
        return None


def _run(module: Any, seen: _Seen, steps: list[Step], arguments: Any) -> Any:
    if type(module) in (nn.Identity, nn.Dropout):
        (tensor,) = arguments
        return tensor
    if is_linear(module) or (type(module) in _LAYERS and not vars(module).get("return_indices")):
        seen.settings |= {k: v for k, v in vars(module).items() if k[0] != "_" and _is_constant(v)}
        (tensor,) = arguments
        return _add_step(steps, module, tensor)
    code, known = seen.forward.__code__, seen.forward.__globals__
    if code.co_freevars or not _is_contained(code):
        raise _NotWiringError
    names = {n: _known(known[n], steps) for n in code.co_names if _is_known(known.get(n))}
    forward = types.FunctionType(code, {**names, "__builtins__": {}})
    return forward(_module(module, seen, steps), *arguments)


@functools.cache
def _is_contained(code: types.CodeType) -> bool:
    has_functions = any(isinstance(each, types.CodeType) for each in code.co_consts)
    has_private_names = any(name.startswith("__") for name in code.co_names)
    is_forbidden = any(each.opname in _FORBIDDEN for each in dis.get_instructions(code))
    return not (has_functions or has_private_names or is_forbidden)


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in _CONSTANTS


def _is_known(value: object) -> bool:
    return any(value is each for each in (*_FUNCTIONS, *_NAMESPACES))


class _StandIn:
    """Offers only the operations that it is given, and refuses to be compared or written to."""

    __slots__ = ("__operations",)
    __operations: dict[str, Any]

    def __init__(self, **operations: Any) -> None:
        object.__setattr__(self, "_StandIn__operations", operations)

    def __do(self, name: str, *arguments: Any) -> Any:
        return self.__operations[name](*arguments)

    def __getattr__(self, name: str) -> Any:
        return self.__do("read", name)

    def __refuse(self, *_: Any) -> Any:
        raise _NotWiringError

    __call__ = functools.partialmethod(__do, "call")
    __iter__ = functools.partialmethod(__do, "iterate")
    __getitem__ = functools.partialmethod(__do, "index")
    __add__ = functools.partialmethod(__do, "combine", operator.add)
    __iadd__ = functools.partialmethod(__do, "combine", operator.iadd)
    __mul__ = functools.partialmethod(__do, "combine", operator.mul)
    __step__ = functools.partialmethod(__do, "step")
    __setattr__ = __delattr__ = __bool__ = __eq__ = __hash__ = __repr__ = __refuse


def _step_of(tensor: Any) -> Step:
    step: Step = tensor.__step__()
    return step


def _add_step(steps: list[Step], action: Any, *tensors: Any) -> _StandIn:
    steps.append(Step(action, tuple(map(_step_of, tensors))))
    return _tensor(steps[-1], steps)


def _tensor(step: Step, steps: list[Step]) -> _StandIn:
    def combine(function: Any, other: Any) -> _StandIn:
        return _add_step(steps, function, tensor, other)

    tensor = _StandIn(step=lambda: step, combine=combine)
    return tensor


def _known(value: Any, steps: list[Step]) -> _StandIn:
    """The stand-in for one of torch's namespaces or functions."""
    if not _is_known(value):
        raise _NotWiringError
    if isinstance(value, types.ModuleType):
        return _StandIn(read=lambda name: _known(getattr(value, name), steps))
    return _StandIn(call=lambda tensor: _add_step(steps, value, tensor))


def _module(module: Any, seen: _Seen, steps: list[Step]) -> _StandIn:
    kind = type(module)

    def part(name: str) -> _StandIn:
        child = module._modules[name]
        if not is_open(child) or type(child).__call__ is not nn.Module.__call__:
            raise _NotWiringError
        return _module(child, seen.parts.setdefault(name, _Seen.of(child)), steps)

    def read(name: str) -> Any:
        if hasattr(kind, name):
            raise _NotWiringError
        if name in module._modules:
            return part(name)
        value = seen.settings.setdefault(name, vars(module)[name])
        return value if _is_constant(value) else _known(value, steps)

    def parts() -> list[_StandIn]:
        if kind not in (nn.Sequential, nn.ModuleList):
            raise _NotWiringError
        return list(map(part, seen.names))

    return _StandIn(
        read=read,
        call=lambda *arguments: _run(module, seen, steps, arguments),
        iterate=lambda: iter(parts()),
        index=lambda index: parts()[operator.index(index)],
    )
