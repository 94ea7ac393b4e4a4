"""Runs a whole network in half precision on a GPU, so that flash attention applies and nothing is
cast between its layers. During such a call, each twin shows a lowered copy of its weights."""

import itertools
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ..comparing import are_same
from ..derived import may_replace, stamp
from ..modes import modes
from ..twins import Operator


def has_weights_to_lower(module: nn.Module) -> bool:
    """A batch norm takes half precision as it is, and needs its weights like its statistics."""
    has_floats = any(each.is_floating_point() for each in module.parameters(recurse=False))
    return has_floats and not isinstance(module, nn.modules.batchnorm._NormBase)


class Lowered:
    """The operator of the network itself. Its arguments and its outputs keep their types."""

    runs_outside_graphs = True

    def __init__(self, net: nn.Module, inner: Operator, precision: torch.dtype) -> None:
        self._net, self._inner, self._precision = net, inner, precision
        self._views = [each._modules.values() for each in net.modules()]
        self._parts = list(itertools.chain(*self._views))
        self._copies = WeakIdKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lowered, (self._net, self._inner, self._precision)

    def copied_bytes(self) -> int:
        return sum(each.numel() for each in self._net.parameters()) * self._precision.itemsize

    def __call__(self, net: Any, /, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if not (tensors and all(map(may_replace, tensors)) and self._has_the_same_parts()):
            return self._inner(net, *args, **kwargs)
        own_type, before = next(self._net.parameters()).dtype, modes.lowered
        args, kwargs = _cast((args, kwargs), own_type, self._precision)
        modes.lowered = self._lowered
        try:
            return _cast(self._inner(net, *args, **kwargs), self._precision, own_type)
        finally:
            modes.lowered = before

    def _has_the_same_parts(self) -> bool:
        """A part that was added later has no twin, and would meet the other type."""
        parts = list(itertools.chain(*self._views))
        return are_same(parts, self._parts)

    def _lowered(self, weight: torch.Tensor) -> torch.Tensor:
        known, found = self._copies.get(weight), stamp(weight)
        if not known or known[0] != found:
            kind = self._precision if weight.is_floating_point() else weight.dtype
            with torch.inference_mode(False):
                known = self._copies[weight] = found, weight.detach().to(kind, copy=True)
        copy: torch.Tensor = known[1]
        return copy


def _cast(values: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return tree_map_only(torch.Tensor, lambda x: x.to(target) if x.dtype == source else x, values)
