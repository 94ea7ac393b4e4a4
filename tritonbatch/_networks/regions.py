"""Applies `torch.compile` to the blocks of a network one by one.

Between two blocks a call can be paused, and attention can work on packed rows. Blocks of one kind
share their compiled code. It has dynamic shapes, and is made while the network is warmed up.
"""

import functools
import importlib
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from .._current import current, switched_on
from .copies import Forward, is_opaque
from .derived import Derived, may_replace
from .fusion import is_small_block

_SHAPE_CONFIG: Any = importlib.import_module("torch.fx.experimental._config")
_MOST_GRAPHS = 256  # torch's own limit of 8 for each class is too few for a ResNet's blocks.
_BUCKETS_PER_DOUBLING = 8


def uses_cuda_graphs(device: torch.device) -> bool:
    """Before torch 2.13 they work on the main thread only, and the scheduler has others."""
    return device.type == "cuda" and torch.__version__ >= "2.13"


def bucket(tokens: int) -> int:
    """The next of a few sizes, since a CUDA graph is recorded for each."""
    step = max(1 << (tokens - 1).bit_length() >> 1, 128) // _BUCKETS_PER_DOUBLING
    return math.ceil(tokens / step) * step


def find_regions(
    module: nn.Module, token_wise: Collection[nn.Module], packed: Collection[nn.Module]
) -> Iterator[nn.Module]:
    """The blocks to compile. In the `packed` networks, those are the token-wise ones only."""
    if module in packed:
        yield from (each for each in module.modules() if each in token_wise and each._modules)
    elif is_small_block(module) and not is_opaque(module):
        yield module
    elif not is_opaque(module):
        for child in module.children():
            yield from find_regions(child, token_wise, packed)


def _call(forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    return forward(*args, **kwargs)


class Region:
    """The `forward` of a compiled block. A block that treats each token by itself gets the tokens
    of any batch in one row, so that one graph serves them all."""

    is_compiled_block = True  # `tb.interruptible` leaves its parts alone.

    def __init__(self, block: nn.Module, weights: list[Derived], is_token_wise: bool) -> None:
        self.is_warm = False  # From then on, a call that no graph fits runs uncompiled.
        self._block, self._forward = block, block.forward
        self._weights, self._is_token_wise = weights, is_token_wise
        self._has_graphs = uses_cuda_graphs(next(block.parameters(), torch.empty(0)).device)
        mode = "reduce-overhead" if self._has_graphs else None
        self._compiling = torch.compile(_call, dynamic=True, mode=mode)
        self._compiled = torch._dynamo.run(_call)

    def __reduce__(self) -> tuple[Any, ...]:
        """Compiled code cannot be copied, so a copy of the network runs without it."""
        return functools.partial, (self._forward,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._block.training or not (args and may_replace(args[0])):
            return self._forward(*args, **kwargs)
        for weights in self._weights:
            weights.get()
        if not self._is_token_wise or kwargs:
            return self._run(args, kwargs)
        shape, count = args[0].shape[:-1], args[0].shape[:-1].numel()
        if not all(isinstance(each, torch.Tensor) and each.shape[:-1] == shape for each in args):
            return self._forward(*args)
        # A view would be told apart from a plain tensor, and would need a graph of its own.
        tokens = [each.reshape(1, count, each.shape[-1]).detach() for each in args]
        if self._has_graphs:
            tokens = [functional.pad(each, (0, 0, 0, bucket(count) - count)) for each in tokens]
        return self._run(tokens, {})[0, :count].unflatten(0, shape)

    @switched_on("in_region")
    def _run(self, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_warm and not current.warming_up:
            result = self._compiled(self._forward, args, kwargs)
        else:
            limits = {
                "cache_size_limit": _MOST_GRAPHS,
                "accumulated_cache_size_limit": _MOST_GRAPHS,
            }
            # Sizes that are equal in the sample, such as an image's sides, may differ later.
            with torch._dynamo.config.patch(limits), _SHAPE_CONFIG.patch(use_duck_shape=False):
                result = self._compiling(self._forward, args, kwargs)
            self.is_warm |= current.warming_up
        # The next replay of any CUDA graph may overwrite the result.
        return tree_map_only(torch.Tensor, torch.clone, result) if self._has_graphs else result
