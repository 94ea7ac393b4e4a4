"""Tensors whose elements are the addresses of values, and not the values.

Whatever only moves elements, such as a view, a transpose or a `cat`, can run on them as it is. What
then reaches an arithmetic operator says which values it has been given. An address names a token
and a slot, and the slots of all nodes are numbered in one sequence.
"""

import bisect
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ..errors import UnsupportedError
from .graph import Instruction, Node, Operand
from .programs import Operator

TOKENS = 5  # A recording has this many, which no other size in a network is likely to be.
_EVERY_TOKEN, _TOKEN_BITS = 7, 3
_FIRST_SLOT = 1 << 22  # From here on, the bits of an address are those of an ordinary float.

Numbers = NDArray[Any]


class AddressBook:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._first_slots = [_FIRST_SLOT]

    def add(self, node: Node) -> Numbers:
        """Returns the node's addresses, with a row for each token unless it is a constant."""
        first = self._first_slots[-1]
        self.nodes.append(node)
        self._first_slots.append(first + node.width)
        slots = np.arange(first, first + node.width, dtype=np.int32) << _TOKEN_BITS
        if node.constants is not None:
            return slots + _EVERY_TOKEN
        return slots + np.arange(TOKENS, dtype=np.int32)[:, None]

    def compute(self, operator: Operator, left: Numbers, right: Numbers) -> Numbers:
        """The addresses of an operator's results, in the shape to which its operands broadcast."""
        left, right = np.broadcast_arrays(left, right)
        order = _by_token(np.minimum(left & _EVERY_TOKEN, right & _EVERY_TOKEN))
        operands = [_common_slots(each.ravel()[order]) for each in (left, right)]
        node = Node(order.shape[1], instructions=list(self._instructions(operator, *operands)))
        return _placed(self.add(node), order, left.shape)

    def sum(self, values: Numbers) -> Numbers:
        """Sums over the last axis."""
        length = values.shape[-1]
        order = _by_token(values[..., 0] & _EVERY_TOKEN)
        node, offset, _ = self.dense(values.reshape(-1, length)[order].reshape(TOKENS, -1))
        parts = [Operand(node, offset + number * length) for number in range(order.shape[1])]
        sums = [Instruction(Operator.SUM, length, n, part, part) for n, part in enumerate(parts)]
        return _placed(self.add(Node(len(sums), instructions=sums)), order, values.shape[:-1])

    def dense(self, rows: Numbers, copies: bool = False) -> Operand:
        """Where a row for each token lies in one piece. It is copied there if it does not yet."""
        slots = _common_slots(rows)
        moves = list(self._instructions(Operator.COPY, slots, slots))
        if not copies and len(moves) == 1 and moves[0].left.step == 1:
            return moves[0].left
        self.add(node := Node(len(slots), instructions=moves))
        return Operand(node, 0)

    def _instructions(
        self, operator: Operator, left: Numbers, right: Numbers
    ) -> Iterator[Instruction]:
        """One for each run in which both operands move by a constant step within their nodes."""
        slots = np.stack([left, right])
        numbers = np.searchsorted(self._first_slots, slots, "right") - 1
        steps, leaves_node = np.diff(slots), np.append(np.diff(numbers).any(0), True)
        turns = np.append(False, np.diff(steps).any(0))[: len(left) - 1]
        ends = np.flatnonzero(np.append(turns, True) | leaves_node).tolist()
        first = 0
        while first < len(left):
            last = first if leaves_node[first] else ends[bisect.bisect(ends, first)]
            operands = (
                Operand(
                    self.nodes[number],
                    int(slots[side, first]) - self._first_slots[number],
                    int(steps[side, first]) if last > first else 1,
                )
                for side, number in enumerate(numbers[:, first].tolist())
            )
            yield Instruction(operator, last + 1 - first, first, *operands)
            first = last + 1


def _by_token(tokens: Numbers) -> Numbers:
    """The places of each token's elements, in their order."""
    if tokens.size % TOKENS or not tokens.size:
        raise UnsupportedError("it mixes its tokens outside attention")
    return np.argsort(tokens.ravel().astype(np.int8), kind="stable").reshape(TOKENS, -1)


def _common_slots(rows: Numbers) -> Numbers:
    """Each row must hold its own token's values or constants, in the same slots as the others."""
    tokens, slots = rows & _EVERY_TOKEN, rows >> _TOKEN_BITS
    is_own = (tokens == np.arange(TOKENS)[:, None]) | (tokens == _EVERY_TOKEN)
    if not (is_own.all() and (slots == slots[0]).all()):
        raise UnsupportedError("it mixes its tokens outside attention, or treats them differently")
    first: Numbers = slots[0]
    return first


def _placed(addresses: Numbers, order: Numbers, shape: tuple[int, ...]) -> Numbers:
    placed = np.empty(order.size, np.int32)
    placed[order] = addresses
    return placed.reshape(shape)


def as_tensor(addresses: Numbers) -> torch.Tensor:
    return torch.from_numpy(addresses.view(np.float32)).clone()


def addresses_in(tensor: torch.Tensor) -> Numbers:
    return tensor.numpy().view(np.int32)
