"""Frees the weights that the panels hold too, and brings each back if anything asks for it."""

import collections
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from ..derived import ReleasedWeight, is_sole_owner, stamp
from .panels import unpack
from .projection import Projection, as_matrix, projections_in, suits_panels

_PROPERTIES = {"shape", "ndim", "dtype", "layout", "device", "is_cpu", "is_cuda", "_version"}
_METHODS = {"size", "dim", "numel", "is_floating_point", "is_inference", "__hash__", "__len__"}
_restoring = threading.Lock()


def release_weights(net: nn.Module) -> None:
    """A weight that another layer shares, as a table of embeddings does, stays."""
    owners = collections.Counter(id(w) for _, w in net.named_parameters(remove_duplicate=False))
    for layer, projection in projections_in(net).items():
        weight: Any = layer._parameters["weight"]
        is_packed = (
            type(weight) is nn.Parameter and suits_panels(weight) and not projection.uses_torch
        )
        if is_packed and owners[id(weight)] == 1 and is_sole_owner(weight):
            _release(weight, layer, projection)


def _release(weight: Any, layer: nn.Module, projection: Projection) -> None:
    panels = projection.panels()
    weight.last_stamp = stamp(weight)
    weight.restored = lambda: as_matrix(layer, unpack(panels)).contiguous()
    _set_data(weight, lambda: torch.tensor(torch.nan).expand(weight.shape))
    weight.__class__ = _Restorable


def _set_data(weight: Any, make: Callable[[], torch.Tensor]) -> None:
    with torch.inference_mode(weight.is_inference()), torch.no_grad():
        weight.data = make().to(weight.dtype)


class _Restorable(ReleasedWeight):
    """It can say what it is like. Any other use makes it a plain parameter again."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        describes = func.__self__.__name__ in _PROPERTIES if name == "__get__" else name in _METHODS
        with torch._C.DisableTorchFunctionSubclass():
            for each in () if describes else tree_leaves((args, kwargs)):
                with _restoring:
                    if type(each) is cls:
                        _set_data(each, vars(each).pop("restored"))
                        each.__class__ = nn.Parameter  # type: ignore[assignment]
                        del each.last_stamp
            return func(*args, **kwargs or {})
