"""Watches what a network computes, for the faults that no small batch shows in its answers."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ..errors import UnsupportedError

# These use numbers to pick or place values, as a mixture of experts does, and not to compute.
_INDEXING = ("__getitem__", "__setitem__", "index", "gather", "scatter", "take")
_RANKING = ("topk", "sort", "argsort", "argmax")


class Watcher(TorchFunctionMode):
    """Raises `UnsupportedError` if a value is computed from a token's place among the packed ones.

    A layer that numbers its tokens by itself may do no harm until the numbers are in the thousands.
    Nor may an expert that counts its tokens, until it reaches its capacity. Such a count must not
    run over the `padded_tokens` of a whole batch either.

    Attributes:
        has_routed: Whether the network has ranked values, as a mixture of experts does.
    """

    def __init__(self, packed_tokens: int, padded_tokens: int = 0) -> None:
        super().__init__()
        self.has_routed = False
        self._packed_tokens = packed_tokens
        self._all_tokens = {packed_tokens, padded_tokens} - {0, 1}
        self._places: dict[int, torch.Tensor] = {}  # By id. Holding each keeps its id its own.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        self.has_routed |= name in _RANKING and args[0].is_floating_point()
        if not isinstance(result, torch.Tensor):
            return result
        if func is torch.arange:
            holds_places = len(result) == self._packed_tokens
        elif name == "cumsum" and self.has_routed and self._counts_all_tokens(args, kwargs):
            raise UnsupportedError("its experts count the tokens of all rows together")
        elif self._places:
            sources = args[:1] if name.startswith(_INDEXING) else tree_leaves((args, kwargs))
            holds_places = any(id(each) in self._places for each in sources)
        else:
            return result
        if holds_places and (result.is_floating_point() or result.dtype == torch.bool):
            raise UnsupportedError("its layers number the tokens by themselves")
        if holds_places:
            self._places[id(result)] = result
        return result

    def _counts_all_tokens(self, args: Any, kwargs: Any) -> bool:
        axis = args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis"))
        return bool(args[0].ndim > 1 and args[0].shape[axis] in self._all_tokens)
