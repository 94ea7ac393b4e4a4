"""Runs a Hugging Face network on a right-padded batch, and computes on the real tokens only.

Each call gets its own twins of the few modules that behave differently, and of the modules that
hold them. The network is never patched and calls share no state, so they may overlap in any way.
"""

import functools
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import UnsupportedError
from ..native.programs import Reach
from ..twins import Forward, overlay
from .attention import PackedMask, RowAttention
from .packing import Packing, similar_lengths
from .rotary import private_tables

# A module's results are held twice while they are unpacked, so they are made in pieces.
_SMALLEST_PIECE_BYTES, _LARGEST_PIECE_BYTES = 16 << 20, 256 << 20


@dataclass
class Method:
    """How one network leaves out its padding. The self-check finds it.

    Attributes:
        layers: The paths of the layers that run whole, with their attention, on packed rows.
        embeddings: The paths of the modules that embed the tokens for them.
        token_wise: The modules that treat each token by itself, and so can always run that way.
            It maps the path of each to the bytes that it returns for a token.
        reason_for_padding: Why no module may get packed tokens, if none may.
        reason_to_run_apart: Why rows of different lengths may not share a call, if they may not.
        mixes_rows: Whether even rows of one length may not share a call.
        rescaling_tables: The paths of the rotary tables that a long row makes rebuild themselves.
        token_outputs: The names of the outputs that have a value for each token.
        makes_cache: Whether the network makes a key-value cache unless it is told not to.
        shared_length: A row that reaches beyond this position changes its neighbours, as under
            scaled rotary embeddings. It shares a call only with rows of its own length.
        checked_tokens: The most tokens in a call that was found right.
        most_tokens: The most tokens in a call. It falls if a larger call is found wrong.
        host_attention: Whether attention on the CPU uses the library's kernel, and not torch's.
        reaches: For each of its masks, the longest row on which it was read, and what it allowed.
            Reading one makes the host wait for a GPU, so there that is done only for a longer row.
    """

    layers: tuple[str, ...] = ()
    embeddings: tuple[str, ...] = ()
    token_wise: Mapping[str, int] = field(default_factory=dict)
    reason_for_padding: str = ""
    reason_to_run_apart: str = ""
    mixes_rows: bool = False
    rescaling_tables: tuple[str, ...] = ()
    token_outputs: frozenset[str] = frozenset()
    makes_cache: bool = False
    shared_length: int = sys.maxsize
    checked_tokens: int = 512
    most_tokens: int = sys.maxsize
    host_attention: bool = False
    reaches: dict[int, tuple[int, Reach]] = field(default_factory=dict)

    @property
    def packs_layers(self) -> bool:
        return bool(self.layers)

    @property
    def packs(self) -> bool:
        return bool(self.layers or self.token_wise)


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
        self._has_packed = self._masks_follow_lengths = False

    def run(self, net: Any, arguments: dict[str, Any]) -> Any:
        method, replacements = self._method, private_tables(net, self._method.rescaling_tables)
        # Positions, or the parts of a network for other media, may shape a mask too.
        has_other_causes = "position_ids" in arguments or getattr(net.config, "sub_configs", None)
        self._masks_follow_lengths = not (has_other_causes or self._packing.places.is_cpu)
        packed = tuple(f"{path}." for path in method.layers)
        for path, token_bytes in method.token_wise.items():
            if not path.startswith(packed):
                replacements[path] = functools.partial(self._token_wise, token_bytes)
        for path in method.embeddings if self._packing.places.is_cpu else ():
            replacements[path] = self._embed
        for path in method.layers:
            unpack = self._hidden_states or path == method.layers[-1]
            replacements[path] = functools.partial(self._layer, unpack)
        output = overlay(net, replacements).forward(**arguments)
        if not (self._attentions if method.packs_layers else self._has_packed):
            raise UnsupportedError("its layers cannot be reached, as when it is compiled")
        return output

    def _layer(self, unpack: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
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
            self._attentions.append(self._attention_under(tensor))
            return PackedMask.of(self._attentions[-1])
        if packing.is_padded(tensor):
            return packing.pack(tensor)
        if tensor.shape == (packing.width,):
            return tensor[packing.columns]
        raise UnsupportedError("its layers take a tensor that is neither a mask nor per token")

    def _attention_under(self, mask: torch.Tensor) -> RowAttention:
        method, packing, number = self._method, self._packing, len(self._attentions)
        longest, reach = method.reaches.get(number, (0, Reach()))
        is_known = self._masks_follow_lengths and packing.longest <= longest
        attention = RowAttention(reach if is_known else mask, packing, method.host_attention)
        if self._masks_follow_lengths and attention.reach and not is_known:
            method.reaches[number] = packing.longest, attention.reach
        return attention

    def _token_wise(self, token_bytes: int, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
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
