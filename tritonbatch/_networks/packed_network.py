"""Runs a Hugging Face network on a right-padded batch, with its layers on the real tokens only.

Each call gets its own shallow copy of the few modules that behave differently, and of the modules
that hold them. Weights, hooks and all other modules are the network's own. The network is never
changed and calls share no state, so they may overlap in any way.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from .attention import PackedMask, RowAttention
from .packing import Packing, UnsupportedError

Module = TypeVar("Module", bound=nn.Module)
Forward = Callable[..., Any]

# One more call of the embeddings costs about as much as this many of their tokens.
_EMBEDDING_CALL_TOKENS = 256
# A projection's results are held twice while they are unpacked, so they are made in pieces.
_SMALLEST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 16 << 20, 256 << 20


def shallow_copy(module: Module) -> Module:
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    return copy


def find_layers(net: nn.Module) -> nn.ModuleList:
    """The network's stack of layers, which is its one outermost list of modules."""

    def outermost(module: nn.Module) -> list[nn.ModuleList]:
        if isinstance(module, nn.ModuleList):
            return [module] if len(module) else []
        return [found for child in module.children() for found in outermost(child)]

    stacks = outermost(net)
    if len(stacks) != 1:
        raise UnsupportedError(f"it has {len(stacks)} stacks of layers, and one is supported")
    return stacks[0]


class PackedCall:
    """One call of a network. Its first layer packs the tokens, and its last unpacks them.

    Args:
        packing: Where the real tokens are.
        hidden_states: Whether every layer must unpack its result, because the caller gets it.
    """

    def __init__(self, packing: Packing, hidden_states: bool) -> None:
        self._packing = packing
        self._hidden_states = hidden_states
        # Layers share masks and rotary tables, so each is converted once. The original is kept
        # beside the result, so that no other tensor can take its id.
        self._converted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._attentions: list[RowAttention] = []

    def run(self, net: nn.Module, arguments: dict[str, Any]) -> Any:
        output = self._adapt(net, "").forward(**arguments)
        if not self._attentions:
            raise UnsupportedError("its layers cannot be reached, as when it is compiled")
        return output

    def _adapt(self, module: Any, name: str) -> Any:
        """The module as this call needs it."""
        if isinstance(module, nn.Linear):
            return _with_forward(module, self._project)
        if module is None or not module._modules:
            return module
        if name == "embeddings":
            return _with_forward(module, self._embed) if self._packing.places.is_cpu else module
        if isinstance(module, nn.ModuleList):
            last = len(module) - 1
            children = {
                key: _with_forward(layer, self._layer, self._hidden_states or index == last)
                for index, (key, layer) in enumerate(module._modules.items())
            }
        else:
            children = {key: self._adapt(child, key) for key, child in module._modules.items()}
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
            self._attentions.append(RowAttention(tensor, packing))
            return PackedMask.of(self._attentions[-1])
        if packing.is_padded(tensor):
            return packing.pack(tensor)
        if tensor.shape == (packing.width,):
            return tensor[packing.columns]
        raise UnsupportedError("its layers take a tensor that is neither a mask nor per token")

    def _project(self, forward: Forward, /, hidden: torch.Tensor) -> Any:
        """A linear module outside the layers, such as the projection onto the vocabulary."""
        packing = self._packing
        if hidden.ndim != 3 or hidden.shape[:2] != (packing.rows, packing.width):
            return forward(hidden)
        packed = packing.pack(hidden)
        nothing = forward(packed[:, :0])  # This tells the type and the size of the results.
        token_bytes = nothing.shape[2] * nothing.element_size()
        saved_bytes = (packing.rows * packing.width - packing.tokens) * token_bytes
        piece_bytes = min(max(saved_bytes, _SMALLEST_PIECE_BYTES), _LARGEST_PIECE_BYTES)
        pieces = -(-packing.tokens * token_bytes // piece_bytes)
        padded = packing.padded_zeros(nothing)
        for places, piece in zip(
            packing.places.chunk(pieces), packed.chunk(pieces, 1), strict=True
        ):
            padded.flatten(0, 1).index_copy_(0, places, forward(piece)[0])
        return padded

    def _embed(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Embeds rows of similar lengths together.

        The rows keep their own axis here, because each architecture numbers positions its own way.
        """
        packing = self._packing
        lengths = packing.lengths.tolist()
        starts = [0]
        for index, length in enumerate(lengths):
            if (lengths[starts[-1]] - length) * (len(lengths) - index) > _EMBEDDING_CALL_TOKENS:
                starts.append(index)
        if len(starts) == 1:
            return forward(*args, **kwargs)

        def cut(value: Any, rows: torch.Tensor, width: int) -> Any:
            if not isinstance(value, torch.Tensor) or not packing.is_padded(value):
                return value
            return value[:, :width] if len(value) == 1 else value[rows, :width]

        padded = None
        for start, end in zip(starts, [*starts[1:], len(lengths)], strict=True):
            rows, width = torch.from_numpy(packing.order[start:end]), lengths[start]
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


def _with_forward(module: nn.Module, replacement: Forward, *settings: object) -> nn.Module:
    """A copy of the module that calls `replacement` with the module's own `forward`."""
    copy = shallow_copy(module)
    vars(copy)["forward"] = functools.partial(replacement, module.forward, *settings)
    return copy
