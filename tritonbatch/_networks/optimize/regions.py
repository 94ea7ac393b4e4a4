"""Applies `torch.compile` to the blocks of a network one by one.

Between two blocks a call can be paused, and attention can work on packed rows. Blocks of one kind
share their compiled code. It has dynamic shapes, and is made while the network is warmed up.
"""

import functools
import importlib
import types
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from ..derived import has_plain_weights, may_replace
from ..modes import modes, switched_on
from ..native.projection import is_linear
from ..twins import (
    Forward,
    Operator,
    class_forward,
    global_hooks,
    has_hooks,
    has_own_forward,
    is_open,
    original_of,
)
from .convolution import is_convolution
from .fusion import FusedBlock

_SHAPE_CONFIG: Any = importlib.import_module("torch.fx.experimental._config")
_MOST_GRAPHS = 256  # torch's own limit of 8 for each class is too few for a ResNet's blocks.
_MOST_LAYERS = 4  # A bottleneck block with its shortcut has this many.


def find_regions(
    module: nn.Module,
    operators: Mapping[nn.Module, Operator],
    token_wise: Collection[nn.Module],
    packed: Collection[nn.Module],
    is_packed: bool = False,
) -> Iterator[nn.Module]:
    """The blocks to compile. In the `packed` networks, those are the token-wise ones only.

    A block that is compiled as its author wrote it would lose the faster operators within it.
    """
    is_packed = (is_packed or module in packed) and module not in token_wise
    is_block = bool(module._modules) if module in token_wise else _is_small_block(module)
    is_fused = isinstance(operators.get(module), FusedBlock)
    if is_block and not is_packed and (is_fused or operators.keys().isdisjoint(module.modules())):
        yield module
    else:
        for child in filter(is_open, module.children()):
            yield from find_regions(child, operators, token_wise, packed, is_packed)


def _is_small_block(module: nn.Module) -> bool:
    layers = sum(is_linear(each) or is_convolution(each) for each in module.modules())
    is_callable = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return is_callable and bool(module._modules) and 0 < layers <= _MOST_LAYERS


def _call(forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class Region:
    """The operator of a compiled block. A block that treats each token by itself gets the tokens
    of any batch in one row, so that one graph serves them all.

    Args:
        operator: What runs the block uncompiled. The steps of a fused block are compiled with their
            faster operators, and any other block is compiled as its author wrote it.
    """

    def __init__(self, operator: Operator | None, is_token_wise: bool) -> None:
        self.is_warm = False  # From then on, a call that no graph fits runs uncompiled.
        self._operator, self._is_token_wise = operator or class_forward, is_token_wise
        self._compiling = torch.compile(_call, dynamic=True)
        self._compiled = torch._dynamo.run(_call)

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code cannot be copied, so a copy of the network runs without it."""
        return functools.partial, (self._operator,)

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward_to_compile(block, args, kwargs)
        if forward is None:
            return self._operator(block, *args, **kwargs)
        # Only a fused block is known to be what it was when it was found to be token-wise.
        if not (self._is_token_wise and isinstance(self._operator, FusedBlock)):
            return self._run(forward, args, kwargs)
        shape, count = args[0].shape[:-1], args[0].shape[:-1].numel()
        if not all(isinstance(each, torch.Tensor) and each.shape[:-1] == shape for each in args):
            return self._operator(block, *args)
        # A view would be told apart from a plain tensor, and would need a graph of its own.
        tokens = [each.reshape(1, count, each.shape[-1]).detach() for each in args]
        return self._run(forward, tokens, {})[0].unflatten(0, shape)

    def _forward_to_compile(self, block: Any, args: Any, kwargs: dict[str, Any]) -> Forward | None:
        if block.training or modes.capturing or not (args and may_replace(args[0])):
            return None
        if isinstance(fused := self._operator, FusedBlock):
            if kwargs or not fused.applies_to(block, args):
                return None
            for each in fused.operators:
                if all(map(has_plain_weights, each.layers)):
                    each.weights.get()
            return fused.run
        # torch checks what its compiled code has read, except for hooks and patched methods.
        original = original_of(block)
        _, *parts = original.modules()
        if global_hooks() or any(has_hooks(each) or has_own_forward(each) for each in parts):
            return None
        return types.MethodType(type(original).forward, original)

    @switched_on("in_region")
    def _run(self, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_warm and not modes.warming_up:
            result = self._compiled(forward, args, kwargs)
        else:
            limits = {
                "cache_size_limit": _MOST_GRAPHS,
                "accumulated_cache_size_limit": _MOST_GRAPHS,
            }
            # Sizes that are equal in the sample, such as an image's sides, may differ later.
            with torch._dynamo.config.patch(limits), _SHAPE_CONFIG.patch(use_duck_shape=False):
                result = self._compiling(forward, args, kwargs)
            self.is_warm |= modes.warming_up
        return result
