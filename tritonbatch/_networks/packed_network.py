"""Runs a Hugging Face network on a right-padded batch, and computes on the real tokens only.

Each call gets its own shallow copy of the few modules that behave differently, and of the modules
that hold them. Weights, hooks and all other modules are the network's own. The network is never
changed and calls share no state, so they may overlap in any way.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .attention import PackedMask, RowAttention
from .copies import Forward, holds_only_buffers, shallow_copy, with_forward
from .packing import Packing, UnsupportedError, similar_lengths

# A module's results are held twice while they are unpacked, so they are made in pieces.
_SMALLEST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 16 << 20, 256 << 20


@dataclass
class Method:
    """How one network leaves out its padding. The self-check finds it.

    Attributes:
        packs_layers: Whether whole layers, with their attention, run on rows laid end to end.
        token_wise: The modules that treat each token by itself, and so can always run that way.
            It maps the path of each to the bytes that it returns for a token.
        token_outputs: The names of the outputs that have a value for each token.
        makes_cache: Whether the network makes a key-value cache unless it is told not to.
        shared_length: A row that reaches beyond this position changes its neighbours, as under
            scaled rotary embeddings. It shares a call only with rows of its own length.
        checked_tokens: The most tokens in a call that was found right.
        most_tokens: The most tokens in a call. It falls if a larger call is found wrong.
        host_attention: Whether attention on the CPU uses the library's kernel, and not torch's.
    """

    packs_layers: bool = False
    token_wise: Mapping[str, int] = field(default_factory=dict)
    token_outputs: frozenset[str] = frozenset()
    makes_cache: bool = False
    shared_length: int = sys.maxsize
    checked_tokens: int = 512
    most_tokens: int = sys.maxsize
    host_attention: bool = False


def layer_stacks(module: nn.Module) -> list[nn.ModuleList]:
    """The outermost lists of modules."""
    if isinstance(module, nn.ModuleList):
        return [module] if len(module) else []
    return [found for child in module.children() for found in layer_stacks(child)]


def with_private_tables(module: Any) -> Any:
    """The module, with copies of the tables that a long row makes rebuild themselves. Otherwise
    one call would leave its table to the next."""
    if module is None or not (module._modules or module._buffers):
        return module
    copy = shallow_copy(module)
    vars(copy)["_modules"] = {k: with_private_tables(each) for k, each in module._modules.items()}
    vars(copy)["_buffers"] = dict(module._buffers)
    return copy


class PackedCall:
    """One call of a network.

    If the method packs layers, the first layer packs the tokens and the last unpacks them. Each
    token-wise module elsewhere packs and unpacks them for itself.

    Args:
        packing: Where the real tokens are.
        hidden_states: Whether every layer must unpack its result, because the caller gets it.
    """

    def __init__(self, method: Method, packing: Packing, hidden_states: bool) -> None:
        self._method = method
        self._packing = packing
        self._hidden_states = hidden_states
        # Layers share masks and rotary tables, so each is converted once. The original is kept
        # beside the result, so that no other tensor can take its id.
        self._converted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._attentions: list[RowAttention] = []
        self._has_packed = False

    def run(self, net: nn.Module, arguments: dict[str, Any]) -> Any:
        output = self._adapt(net, "").forward(**arguments)
        if not (self._attentions if self._method.packs_layers else self._has_packed):
            raise UnsupportedError("its layers cannot be reached, as when it is compiled")
        return output

    def _adapt(self, module: Any, path: str) -> Any:
        """The module as this call needs it."""
        if token_bytes := self._method.token_wise.get(path):
            return with_forward(module, self._token_wise, token_bytes)
        if module is None or not module._modules:
            return with_private_tables(module) if module and holds_only_buffers(module) else module
        packs_layers, prefix = self._method.packs_layers, f"{path}." if path else ""
        if packs_layers and path.rpartition(".")[2] == "embeddings":
            return with_forward(module, self._embed) if self._packing.places.is_cpu else module
        if packs_layers and isinstance(module, nn.ModuleList):
            last = len(module) - 1
            children = {
                key: with_forward(layer, self._layer, self._hidden_states or index == last)
                for index, (key, layer) in enumerate(module._modules.items())
            }
        else:
            children = {k: self._adapt(child, prefix + k) for k, child in module._modules.items()}
        copy = shallow_copy(module)
        vars(copy)["_modules"] = children
        return copy

    def _layer(self, forward: Forward, unpack: bool, /, *args: Any, **kwargs: Any) -> Any:
        packing = self._packing
        if not args or not isinstance(args[0], torch.Tensor) or args[0].ndim != 3:
            raise UnsupportedError("its layers do not take a vector for each token")
        hidden = args[0] if packing.is_packed(args[0]) else packing.pack(args[0])
        calls = sum(each.calls for each in self._attentions)
        output = forward(
            hidden,
            *map(self._convert, args[1:]),
            **{name: self._convert(value) for name, value in kwargs.items()},
        )
        if calls == sum(each.calls for each in self._attentions):
            raise UnsupportedError("one of its layers mixes tokens without masked attention")
        if not unpack:
            return output
        if isinstance(output, torch.Tensor):
            return packing.unpack(output)
        return (packing.unpack(output[0]), *output[1:])

    def _convert(self, value: Any) -> Any:
        """A layer's argument, in the form that suits packed tokens."""
        if type(value) is tuple:
            return tuple(map(self._convert, value))
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._converted:
            self._converted[id(value)] = value, self._convert_tensor(value)
        return self._converted[id(value)][1]

    def _convert_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        packing = self._packing
        if tensor.ndim == 4 and tensor.shape[1] == 1 and tensor.shape[3] >= packing.width:
            self._attentions.append(RowAttention(tensor, packing, self._method.host_attention))
            return PackedMask.of(self._attentions[-1])
        if packing.is_padded(tensor):
            return packing.pack(tensor)
        if tensor.shape == (packing.width,):
            return tensor[packing.columns]
        raise UnsupportedError("its layers take a tensor that is neither a mask nor per token")

    def _token_wise(self, forward: Forward, token_bytes: int, /, *args: Any, **kwargs: Any) -> Any:
        packing = self._packing
        if kwargs or not packing.are_vectors(args):
            return forward(*args, **kwargs)
        self._has_packed = True
        saved_bytes = (packing.rows * packing.width - packing.tokens) * token_bytes
        piece_bytes = min(max(saved_bytes, _SMALLEST_PIECE_BYTES), _LARGEST_PIECE_BYTES)
        padded = None
        for places in packing.places.chunk(-(-packing.tokens * token_bytes // piece_bytes)):
            piece = forward(*(each.flatten(0, 1).index_select(0, places)[None] for each in args))
            padded = packing.padded_zeros(piece) if padded is None else padded
            padded.flatten(0, 1).index_copy_(0, places, piece[0])
            del piece
        return padded

    def _embed(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Embeds rows of similar lengths together.

        The rows keep their own axis here, because each architecture numbers positions its own way.
        """
        packing = self._packing
        spans = similar_lengths(packing.lengths.tolist())
        if len(spans) == 1:
            return forward(*args, **kwargs)

        def cut(value: Any, rows: torch.Tensor, width: int) -> Any:
            if not isinstance(value, torch.Tensor) or not packing.is_padded(value):
                return value
            return value[:, :width] if len(value) == 1 else value[rows, :width]

        padded = None
        for span in spans:
            rows, width = torch.from_numpy(packing.order[span]), int(packing.lengths[span.start])
            embedded = forward(
                *(cut(value, rows, width) for value in args),
                **{name: cut(value, rows, width) for name, value in kwargs.items()},
            )
            if not isinstance(embedded, torch.Tensor) or embedded.shape[:2] != (len(rows), width):
                return forward(*args, **kwargs)
            if padded is None:
                padded = packing.padded_zeros(embedded)
            padded[:, :width].index_copy_(0, rows, embedded)
        return padded
