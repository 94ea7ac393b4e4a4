"""A block's arguments, sorted into what a recording takes and what it holds only for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..errors import UnsupportedError
from ..own_attention import AttentionCall
from ..unpad.attention import PackedMask
from .programs import Layout, Reach, Span

_SETTINGS = (type(None), bool, int, float, str)
_MASK = object()  # It stands in for the mask of packed rows.


class Role(NamedTuple):
    """What a tensor among a block's arguments is, and its size where that matters."""

    name: str
    size: Any = None


class BlockCall:
    """
    Attributes:
        kind: The arguments, with a `Role` in place of each tensor.
        inputs: The tensors with a value for each token. On the host, positions are left out.
        packed: The `RowAttention` of the rows, if they are packed.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._hidden, self._shape = args[0], args[0].shape[:2]
        self.inputs: list[torch.Tensor] = []
        self.biases: list[torch.Tensor] = []
        self.packed: Any = None
        self.kind = self._describe(args), tuple(kwargs), self._describe(tuple(kwargs.values()))

    def spans(self) -> list[Span]:
        rows, length = self._shape
        lengths = self.packed.packing.lengths.tolist() if self.packed else [length] * rows
        return [Span(each, 0, each) for each in lengths]

    def arguments(self, stand_in: Callable[[Role], Any]) -> tuple[Any, dict[str, Any]]:
        """The call's arguments again, with a stand-in for each tensor."""

        def rebuilt(described: Any) -> Any:
            if isinstance(described, Role):
                return _MASK if described.name == "mask" else stand_in(described)
            return tuple(map(rebuilt, described[1])) if described[0] is tuple else described[1]

        args, names, values = self.kind
        return rebuilt(args), dict(zip(names, rebuilt(values), strict=True))

    def reach_in(self, attention: AttentionCall) -> Reach:
        """For an attention within a call that has those stand-ins."""
        if attention.mask is not (_MASK if self.packed else None) or len(attention.query) != 1:
            raise UnsupportedError("its attention has a mask of its own")
        reach: Reach = (
            self.packed.reach if self.packed else Reach(after=0 if attention.is_causal else -1)
        )
        return reach

    def _describe(self, value: Any) -> Any:
        if type(value) in _SETTINGS:
            return type(value), value
        if type(value) is tuple:
            return tuple, tuple(map(self._describe, value))
        if type(value) is PackedMask and value.attention.reach and not self.packed:
            self.packed = value.attention
            return Role("mask", self.packed.reach)
        if type(value) is torch.Tensor and value.device == self._hidden.device:
            (rows, length), shape = self._shape, value.shape
            is_alike = value.dtype == self._hidden.dtype
            if shape[:2] == self._shape or shape[:2] == (1, length):
                are_positions = value.dtype == torch.long and len(shape) == 2
                if are_positions and value.is_cpu:
                    return Role("positions")
                if are_positions or (is_alike and len(shape) == 3):
                    self.inputs.append(
                        value if shape[0] == rows else value.expand(rows, *shape[1:])
                    )
                    return Role("tokens", (shape[2:], value.dtype))
            if is_alike and (shape[:1], shape[2:]) == ((1,), (length, length)):
                self.biases.append(value)
                return Role("bias", shape[1])
        raise UnsupportedError("it takes a cache, or a mask with padding")


@dataclass
class Recording:
    """
    Attributes:
        program: A native `Program`, or what has its methods `takes` and `run`.
        rest: What the block returns after its tokens: each is None or the number of a bias.
        checked_length: The longest row on which it was compared with the block's own code.
    """

    program: Any
    rest: list[int | None] | None
    checked_length: int = 0

    def run(self, call: BlockCall, spans: list[Span], may_pause: Callable[[], object]) -> Any:
        layout = Layout(spans, biases=[each[0] for each in call.biases])
        hidden = self.program.run(call.inputs, layout, may_pause)
        if self.rest is None:
            return hidden
        return hidden, *(None if each is None else call.biases[each] for each in self.rest)
