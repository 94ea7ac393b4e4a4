"""Finds out from a network's own rule for its mask how far back each token sees."""

import contextlib
from collections.abc import Callable

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._networks.errors import UnsupportedError
from .._networks.native.programs import Reach

Rule = Callable[..., torch.Tensor]  # Says from their positions whether a query may see a key.
CAUSAL = Reach(after=0)


def reach_of(rule: Rule | None, context: int, device: torch.device) -> Reach:
    """It is all that came before, a sliding window, or the token's own chunk."""
    if rule is None:
        return CAUSAL
    # A recording on the CPU must not take these steps for the network's own.
    with _disable_current_modes() if device.type == "cpu" else contextlib.nullcontext():
        keys = torch.arange(context, device=device)

        def first_seen(position: int) -> int:
            allowed = rule(keys[0], keys[0], keys[position], keys)
            first = position + 1 - int(allowed.sum())
            if first < 0 or not allowed[first : position + 1].all():
                raise UnsupportedError("its attention mask is not causal")
            return first

        last, reach = context - 1, CAUSAL
        if first := first_seen(last):
            if first_seen(last - 1) == first - 1:
                reach = Reach(last - first, 0)
            else:
                reach = Reach(-1, 0, first - first_seen(first - 1))
        for position in (0, context // 3, context // 2, last):
            if first_seen(position) != first_position(reach, position):
                raise UnsupportedError("its attention mask is neither a window nor in chunks")
    return reach


def first_position(reach: Reach, position: int) -> int:
    """The first that the token at this position sees."""
    if reach.chunk > 0:
        return position - position % reach.chunk
    return 0 if reach.before < 0 else max(position - reach.before, 0)
