"""Weights that are made from a network's own, such as packed ones, and that follow its changes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from .._current import current

_SAMPLED_VALUES = 16


def may_replace(tensor: torch.Tensor) -> bool:
    """Whether a faster operator may stand in for torch's own, which alone serves autograd,
    autocast, tracing and `vmap`, and which the self-check compares with."""
    is_bare = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if (
        not is_bare
        or tensor.is_nested
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
    ):
        return False
    if torch.compiler.is_compiling():
        return current.in_region  # Any other compiled code would miss a change to the weights.
    return not (
        current.plain or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )


class Derived:
    """Calls `make` when its result is first needed, and again after any change to a weight of the
    `sources`: by `.to()`, by `load_state_dict`, or in place."""

    def __init__(self, sources: Sequence[nn.Module], make: Callable[..., Any]) -> None:
        self._tables = [table for each in sources for table in (each._parameters, each._buffers)]
        self._make = make
        self._held: tuple[list[Any], list[Any], list[bytes], Any] = ([], [], [], None)

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights cannot be copied or pickled, so a copy makes its own."""
        return vars(self) | {"_held": ([], [], [], None)}

    def get(self, *hints: Any) -> Any:
        stamps, views, samples, value = self._held  # One record, so that threads may overlap.
        if torch.compiler.is_compiling():
            return value  # The compiled region has brought it up to date.
        weights = [each for table in self._tables for each in table.values() if each is not None]
        found = [(each.data_ptr(), each.is_inference() or each._version) for each in weights]
        if found != stamps or samples != [each.tobytes() for each in views]:
            views = [_some_values(each) for each in weights if each.is_cpu]
            with torch.inference_mode(False), torch.no_grad():
                value = self._make(*hints)
            self._held = found, views, [each.tobytes() for each in views], value
        return value


def _some_values(weight: torch.Tensor) -> Any:
    """A view of a few scattered values. They show a write through `.data`, which torch does not
    count as a change."""
    values = weight.detach().view(torch.int16) if weight.element_size() == 2 else weight.detach()
    flat = np.ravel(values.numpy(), order="K")
    return flat[:: max(len(flat) // _SAMPLED_VALUES - 1, 1)]
