"""Rotary embeddings that rescale every row of a call once one row is long."""

import bisect
import functools
import inspect
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ..copies import scratch_copy
from ..twins import Forward

_SHORT_ROW = 8


def is_rotary(module: nn.Module) -> bool:
    return not module._modules and any(name.endswith("inv_freq") for name in module._buffers)


def rescaling_tables(net: nn.Module) -> tuple[str, ...]:
    """The paths of the tables whose `rope_type` makes a long row rebuild them."""
    kinds = {
        path: str(getattr(m, "rope_type", "")) for path, m in net.named_modules() if is_rotary(m)
    }
    return tuple(path for path, kind in kinds.items() if "dynamic" in kind or "longrope" in kind)


def private_tables(net: nn.Module, paths: Iterable[str]) -> dict[str, Forward | None]:
    """Replacements that run on copies of those tables, so that no call leaves its to the next."""
    return {path: functools.partial(_run_copy, net.get_submodule(path)) for path in paths}


def _run_copy(table: nn.Module, _: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return scratch_copy(table).forward(*args, **kwargs)


def shared_length(net: Any) -> int:
    """The furthest position that a row can reach without changing its neighbours.

    Each table is tried by itself. That shows the least change, and sends no position to a learned
    table beside it, which a GPU could not bear.
    """
    config = net.config.get_text_config()
    limit = getattr(config, "max_position_embeddings", None)
    limit = limit if isinstance(limit, int) and limit > 0 else sys.maxsize
    for table in filter(is_rotary, net.modules()):
        try:
            limit = _unchanged_reach(table, limit)
        except Exception:  # The table takes other arguments, so its config has to speak for it.
            limit = min([limit, *_stated_lengths(config.to_dict())])
    return limit


def _unchanged_reach(table: Any, limit: int) -> int:
    device = next(table.buffers()).device
    takes_kind = "layer_type" in inspect.signature(table.forward).parameters
    kinds = table.rope_type if takes_kind and isinstance(table.rope_type, dict) else [None]

    def short_row_beside(reach: int) -> torch.Tensor:
        positions = torch.arange(_SHORT_ROW) + torch.tensor([[0], [reach - _SHORT_ROW]])
        arguments = (torch.zeros(2, _SHORT_ROW, 1, device=device), positions.to(device))
        results = [scratch_copy(table)(*arguments, *[kind] * bool(kind)) for kind in kinds]
        parts = [each for r in results for each in (r if isinstance(r, tuple) else [r])]
        if any(each.shape[:2] != positions.shape for each in parts):
            raise ValueError("the table has no value for each position")
        return torch.cat([each[0].flatten() for each in parts])

    def disturbs(reach: int) -> bool:
        return not torch.equal(short_row_beside(reach), alone)

    alone, reaches = short_row_beside(_SHORT_ROW), range(_SHORT_ROW, min(limit, 1 << 24) + 1)
    if not reaches or not disturbs(reaches[-1]):
        return limit
    return reaches[bisect.bisect_left(reaches, True, key=disturbs)] - 1


def _stated_lengths(settings: dict[str, Any]) -> list[int]:
    """The lengths beyond which a config says that positions are rescaled."""
    found = [
        n for each in settings.values() if isinstance(each, dict) for n in _stated_lengths(each)
    ]
    length = settings.get("original_max_position_embeddings")
    is_fixed = settings.get("rope_type") in ("default", "linear", "llama3", "yarn")
    return [*found, length] if isinstance(length, int) and not is_fixed else found
