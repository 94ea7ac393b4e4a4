"""Finds the modules that treat each token by itself, by trying them on packed tokens."""

import functools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..comparing import is_close
from ..twins import Forward, is_compiled, overlay
from .packing import Packing
from .watching import Watcher

_Call = tuple[tuple[Any, ...], dict[str, Any], Any]  # Arguments, keyword arguments and result.


def find_token_wise(net: nn.Module, arguments: dict[str, Any], packing: Packing) -> dict[str, int]:
    """The outermost such modules that hold a matrix, with the bytes that each returns for a token.

    The arguments are those of a right-padded batch, which `packing` describes.
    """
    calls: dict[str, list[_Call]] = defaultdict(list)

    def record(path: str, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        given = tuple(map(_saved, args))
        result = forward(*args, **kwargs)
        calls[path].append((given, kwargs, _saved(result)))
        return result

    def paths(module: Any, prefix: str) -> Iterator[str]:
        for name, child in module._modules.items():
            if child is None or is_compiled(child):
                continue
            if any(each.ndim > 1 for each in child.parameters()):
                yield prefix + name
                yield from paths(child, f"{prefix}{name}.")

    recorders = {path: functools.partial(record, path) for path in paths(net, "")}
    overlay(net, recorders).forward(**arguments)
    found: dict[str, int] = {}
    for path, module in net.named_modules(remove_duplicate=False):
        if any(path.startswith(f"{outer}.") for outer in found):
            continue
        # A module may also serve something other than tokens, such as a table of positions.
        on_tokens = [call for call in calls[path] if packing.are_vectors(call[0])]
        if on_tokens and all(_is_token_wise(module, call, packing) for call in on_tokens):
            found[path] = on_tokens[0][2][0, 0].nbytes
    return found


def _saved(value: Any) -> Any:
    """The network may go on to change a tensor in place."""
    return value.clone() if isinstance(value, torch.Tensor) else value


def _is_token_wise(module: nn.Module, call: _Call, packing: Packing) -> bool:
    """The tokens are packed in reverse, so each has other neighbours and another position."""
    args, kwargs, padded = call
    if kwargs or not packing.are_vectors([padded]):
        return False
    try:
        with Watcher(packing.tokens):
            found = module(*(packing.pack(each).flip(1) for each in args))
        return is_close(found, packing.pack(padded).flip(1), padded.dtype)
    except Exception:
        return False
