"""Joins a convolution or a linear layer with the steps that follow it, in a small block.

torch.fx shows which value goes where. It traces small blocks only, so the rest of the network stays
the Python that its author wrote, with its hooks and its chances to pause.
"""

import functools
import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from .convolution import is_convolution, is_foldable
from .copies import Snapshot, is_opaque
from .derived import may_replace
from .projection import has_hooks, is_linear

_MOST_LAYERS = 4  # A bottleneck block with its shortcut has this many.
_READERS = (nn.Conv2d, nn.BatchNorm2d, nn.AvgPool2d, nn.MaxPool2d, nn.Identity, nn.Linear)
_ACTIVATIONS: dict[Any, str] = {
    functional.relu: "relu",
    torch.relu: "relu",
    functional.gelu: "gelu",
}


class Chain(NamedTuple):
    """Steps of which each feeds only the next."""

    nodes: list[fx.Node]
    layers: tuple[Any, ...]  # The convolution or linear layer, and its batch norm.
    shortcut: Any = None
    activation: str = ""


class FusedForward:
    """The `forward` of a block. It leaves to the block's own whatever the trace has not seen."""

    def __init__(self, block: nn.Module, fused: fx.GraphModule) -> None:
        self.block, self.fused = block, fused
        self._inner = [each for each in block.modules() if each is not block]
        self._arguments = sum(node.op == "placeholder" for node in fused.graph.nodes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        as_traced = len(args) == self._arguments and not kwargs and all(map(may_replace, args))
        if as_traced and not any(each.training or has_hooks(each) for each in self._inner):
            return self.fused.forward(*args)
        return type(self.block).forward(self.block, *args, **kwargs)


def is_small_block(module: nn.Module) -> bool:
    layers = sum(is_linear(each) or is_convolution(each) for each in module.modules())
    is_callable = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_callable and bool(module._modules) and 0 < layers <= _MOST_LAYERS


def fuse(module: nn.Module, replace: Callable[[Chain], nn.Module | None]) -> None:
    """Gives each block that gains by it a fused `forward`. `replace` makes the one operator for a
    chain, or declines."""
    if is_opaque(module):
        return
    graph = _trace(module) if is_small_block(module) else None
    if graph is None:
        for child in module.children():
            fuse(child, replace)
        return
    fused, is_changed = fx.GraphModule(module, graph), False
    for node in list(fused.graph.nodes):
        chain = _chain_from(node, fused)
        if chain and (replacement := replace(chain)):
            fused.add_module(f"fused_{node.name}", replacement)
            arguments = (node.args[0], *([] if chain.shortcut is None else [chain.shortcut]))
            with fused.graph.inserting_after(chain.nodes[-1]):
                joined = fused.graph.call_module(f"fused_{node.name}", arguments)
            chain.nodes[-1].replace_all_uses_with(joined)
            for each in reversed(chain.nodes):
                fused.graph.erase_node(each)
            is_changed = True
    if is_changed:
        fused.recompile()
        vars(module)["forward"] = FusedForward(module, fused)


class _Value(fx.Proxy):
    """torch.fx's own would record `x += y` as `x = x + y`, which leaves the caller's `x` alone."""

    def _in_place(self, function: Any, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = functools.partialmethod(_in_place, operator.iadd)
    __isub__ = functools.partialmethod(_in_place, operator.isub)
    __imul__ = functools.partialmethod(_in_place, operator.imul)
    __itruediv__ = functools.partialmethod(_in_place, operator.itruediv)
    __ifloordiv__ = functools.partialmethod(_in_place, operator.ifloordiv)
    __imod__ = functools.partialmethod(_in_place, operator.imod)
    __ipow__ = functools.partialmethod(_in_place, operator.ipow)
    __iand__ = functools.partialmethod(_in_place, operator.iand)
    __ior__ = functools.partialmethod(_in_place, operator.ior)
    __ixor__ = functools.partialmethod(_in_place, operator.ixor)


class _Tracer(fx.Tracer):
    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return is_linear(module) or is_opaque(module) or super().is_leaf_module(module, name)


def _trace(block: nn.Module) -> fx.Graph | None:
    """None if a trace would fix an optional argument, a hook, a weight or a setting for good."""
    parameters = inspect.signature(block.forward).parameters.values()
    if any(p.default is not p.empty or p.kind is not p.POSITIONAL_OR_KEYWORD for p in parameters):
        return None
    if any(map(has_hooks, block.modules())):
        return None
    before = Snapshot(block)
    try:
        graph = _Tracer().trace(block)
    except Exception:  # Its steps depend on the data.
        graph = None
    keeps_values = before.restore()
    if graph is None or keeps_values or any(node.op == "get_attr" for node in graph.nodes):
        return None
    return graph


def _chain_from(first: fx.Node, block: nn.Module) -> Chain | None:
    def called(node: fx.Node | None) -> Any:
        is_module = node is not None and node.op == "call_module" and len(node.args) == 1
        return block.get_submodule(str(node.target)) if node and is_module else None

    def following() -> fx.Node | None:
        """The chain runs in the place of its last step. So it ends before any other step that
        might write to its input."""
        if len(nodes[-1].users) != 1:
            return None
        (user,), between = nodes[-1].users, nodes[-1].next
        while between is not user and type(called(between)) in _READERS:
            between = between.next
        return user if between is user else None

    layer = called(first)
    if first._erased or not (layer and (is_linear(layer) or is_convolution(layer))):
        return None
    nodes, layers, shortcut = [first], [layer], None
    while step := following():
        module = called(step)
        if isinstance(module, nn.Identity):
            nodes.append(step)
        elif is_linear(layer) or shortcut is not None:
            break
        elif module and is_foldable(module):
            nodes.append(step)
            layers.append(module)
        elif _adds_shortcut(step, nodes[-1]):
            (shortcut,) = (each for each in step.all_input_nodes if each is not nodes[-1])
            nodes.append(step)
        else:
            break
    activation = _activation(step, called(step)) if step else ""
    if step and activation:
        nodes.append(step)
    return Chain(nodes, tuple(layers), shortcut, activation) if nodes[1:] else None


def _adds_shortcut(step: fx.Node, value: fx.Node) -> bool:
    """The sum may overwrite the chain's own value, but not the shortcut."""
    is_own = step.target is operator.iadd and step.args[0] is value
    is_sum = is_own or step.target in (operator.add, torch.add)
    return is_sum and not step.kwargs and len(step.all_input_nodes) == 2


def _activation(node: fx.Node, module: nn.Module | None) -> str:
    if type(module) is nn.ReLU:
        return "relu"
    if type(module) is nn.GELU:
        return "gelu" if module.approximate == "none" else ""
    is_plain = len(node.args) == 1 and node.kwargs.keys() <= {"inplace"}
    return _ACTIVATIONS.get(node.target, "") if node.op == "call_function" and is_plain else ""
