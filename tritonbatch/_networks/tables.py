"""Keeps ids and positions within a network's tables. On a GPU, one beyond a table would kill the
CUDA context, and with it every later request."""

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._errors import RequestError
from .transfers import download
from .twins import class_forward

_POSITION_TABLES = ("position_embeddings", "embed_positions", "wpe", "positions_embed")
_POSITION_BUFFERS = ("embed_positions", "pos_encoding")
# These operators take a tensor, an axis, and the places along it.
_BY_AXIS = ("index_select", "gather", "scatter", "scatter_add", "index_add", "index_copy")


class TableError(RequestError, IndexError):
    """The network's own code would raise an `IndexError` on a CPU."""


def require_within(name: str, ids: Any, size: int, lowest: int = 0) -> None:
    for value in (ids.min(), ids.max()) if ids.size else ():
        if not lowest <= value < size:
            raise TableError(f"{name} holds {value}, expected values from {lowest} to {size - 1}")


class Tables:
    """Those of a Hugging Face network for text.

    Attributes:
        most_tokens: The longest row that its table of positions can number.
    """

    def __init__(self, net: Any) -> None:
        self.most_tokens = sys.maxsize
        self._by_argument: dict[str, Any] = {}
        with contextlib.suppress(NotImplementedError, AttributeError):  # Canine has no table.
            self._by_argument["input_ids"] = net.get_input_embeddings().weight
        for parent in net.modules():
            state, tables = vars(parent), dict(parent.named_children())
            if isinstance(types := tables.get("token_type_embeddings"), nn.Embedding):
                self._by_argument["token_type_ids"] = types.weight
            if state.get("position_embedding_type", "absolute") != "absolute":
                continue
            for table in (tables.get(name) for name in _POSITION_TABLES):
                if isinstance(table, nn.Embedding):
                    # RoBERTa counts its positions from the pad id on, and BART from an offset.
                    pad, offset = table.padding_idx, getattr(table, "offset", 0)
                    self._add_positions(table.weight[offset:], 0 if pad is None else pad + 1)
            for name in _POSITION_BUFFERS:
                if torch.is_tensor(buffer := parent._buffers.get(name, state.get(name))):
                    self._add_positions(buffer, 0)

    def _add_positions(self, table: Any, first: int) -> None:
        self._by_argument["position_ids"] = range(len(table))
        self.most_tokens = min(self.most_tokens, len(table) - first)

    @property
    def vocabulary(self) -> int:
        words = self._by_argument.get("input_ids")
        return sys.maxsize if words is None else len(words)

    def check(self, arguments: Mapping[str, Any]) -> Any:
        """Returns the call's mask as a NumPy array, or None. It waits for a device only once."""
        names = (*self._by_argument, "attention_mask")
        given: dict[str, Any] = {n: each for n in names if _holds_numbers(each := arguments.get(n))}
        hosted = dict(zip(given, download(list(given.values())), strict=True))
        mask = hosted.pop("attention_mask", None)
        for name, ids in hosted.items():
            require_within(f"input '{name}'", ids, len(self._by_argument[name]))
        tokens = arguments.get("input_ids")
        tokens = arguments.get("inputs_embeds") if tokens is None else tokens
        if "position_ids" not in hosted and torch.is_tensor(tokens) and tokens.ndim > 1:
            longest = tokens.shape[1 if tokens.is_floating_point() else -1]
            if longest > self.most_tokens and mask is not None:
                longest = (mask != 0).sum(-1).max(initial=0)
            if longest > self.most_tokens:
                found = f"input 'input_ids' has a row of {longest} tokens"
                raise TableError(f"{found}, expected at most {self.most_tokens}")
        return mask


def _holds_numbers(value: Any) -> bool:
    is_plain = type(value) is torch.Tensor and not (value.is_meta or value.is_nested)
    return is_plain and not value.is_floating_point()


def checked_lookup(table: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The operator of an embedding table whose ids nothing else has checked."""
    ids: Any = next(iter((*args, *kwargs.values())), None)
    if _holds_numbers(ids) and not (torch.jit.is_tracing() or torch.compiler.is_compiling()):
        require_within("the input of an embedding", download([ids])[0], len(table.weight))
    return class_forward(table, *args, **kwargs)


class _CheckedLookups(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__.strip("_")
        if any(map(_holds_numbers, tree_leaves((args, kwargs)))):
            for ids, size, lowest in _lookups(name, args):
                require_within("a made-up input", download([ids])[0], size, lowest)
            with self:  # In inference mode, an operator that is made of others arrives whole.
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        return func(*args, **kwargs)


def _lookups(name: str, args: Any) -> Iterator[tuple[torch.Tensor, int, int]]:
    """The places that an operator reads or writes, with the range that each must lie in."""
    if name.startswith("embedding"):
        yield args[1], len(args[0]), 0
    elif name in _BY_AXIS and args[0].ndim:
        yield args[2], args[0].shape[args[1]], 0
    elif name == "take":
        yield args[1], args[0].numel(), -args[0].numel()
    elif name == "one_hot" and args[1:] and args[1] > 0:
        yield args[0], args[1], 0
    elif name in ("index", "index_put"):
        axis = 0
        for each in args[1]:
            is_mask = each is not None and each.dtype in (torch.bool, torch.uint8)
            if each is not None and not is_mask:
                yield each, args[0].shape[axis], -args[0].shape[axis]
            axis += each.ndim if is_mask else 1


def guessing(net: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """For calls on made-up input. On a GPU, every look-up in them is first checked on the host."""
    is_on_host = all(each.is_cpu for each in net.parameters())
    return contextlib.nullcontext() if is_on_host else _CheckedLookups()  # type: ignore[no-untyped-call]
