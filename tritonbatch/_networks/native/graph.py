"""The steps of a recording, and how they become a program: in which stage each runs, and where its
values lie."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .panels import Panels
from .programs import (
    CONSTANTS,
    FIRST_TENSOR,
    LOCAL,
    SCRATCH,
    SHARED,
    Attention,
    Operator,
    Program,
    add_attention,
    product,
)

_ALIGNMENT = 16
_INSTRUCTIONS, _PRODUCTS, _ATTENTION = range(3)


class Operand(NamedTuple):
    node: "Node"
    offset: int
    step: int = 1


class Instruction(NamedTuple):
    operator: Operator
    length: int
    offset: int  # Within the result.
    left: Operand
    right: Operand


@dataclass(eq=False)
class Node:
    """A vector for each token. One with nothing to make it is an input of the program.

    Attributes:
        operands: What a product or an attention reads.
        heads: The number of an attention's heads, that of its keys' heads, and their size.
    """

    width: int
    constants: Any = None
    instructions: list[Instruction] = field(default_factory=list)
    panels: Panels | None = None
    attention: Attention | None = None
    heads: tuple[int, int, int] = (0, 0, 0)
    operands: tuple[Operand, ...] = ()

    def sources(self) -> list["Node"]:
        read = itertools.chain(self.operands, *(each[3:] for each in self.instructions))
        return list(dict.fromkeys(each.node for each in read))


def assemble(nodes: Sequence[Node], inputs: Sequence[Node], result: Node) -> Program:
    """The program that makes the result from the inputs. `nodes` are in the order of their
    making."""
    needed = {result}
    for node in reversed(nodes):
        needed.update(node.sources() if node in needed else ())
    nodes = [each for each in nodes if each in needed and each not in inputs]
    constants = [each for each in nodes if each.constants is not None]
    stages = _stages([each for each in nodes if each.constants is None])

    tensors = [*inputs, result]
    places = {node: (FIRST_TENSOR + number, 0) for number, node in enumerate(tensors)}
    offsets = itertools.accumulate((each.width for each in constants), initial=0)
    places |= {node: (CONSTANTS, at) for node, at in zip(constants, offsets, strict=False)}
    widths = _allocate(stages, places)
    values = np.concatenate([np.zeros(0), *(each.constants for each in constants)])
    program = Program([*widths, *(each.width for each in tensors)], values)

    def at(node: Node, offset: int = 0, *_: int) -> tuple[int, int]:
        return places[node][0], places[node][1] + offset

    for stage in stages:
        if (first := stage[0]).attention:
            query, *others = (at(*each) for each in first.operands)
            add_attention(program, first.attention, first.heads, query, at(first), *others)
        elif first.panels:
            products = [product(n.panels, at(*n.operands[0]), at(n)) for n in stage if n.panels]
            program.stages.add_products(products)
        else:
            table = [
                (operator, length, *at(node, offset), 1, *at(*a), a.step, *at(*b), b.step)
                for node in stage
                for operator, length, offset, a, b in node.instructions
            ]
            program.stages.add_instructions(table)
    return program


def _stages(nodes: list[Node]) -> list[list[Node]]:
    """Each node runs as early as it can, since the threads wait for each other between stages. So
    the products of queries, keys and values share a stage, as do those of a gate."""
    rounds: dict[Node, int] = {}
    stages: dict[tuple[int, ...], list[Node]] = {}
    for number, node in enumerate(nodes):
        # A round runs its instructions first, and then what reads their results.
        ready = (
            rounds[each] + (not each.instructions) for each in node.sources() if each in rounds
        )
        rounds[node] = max(ready, default=0)
        kind = (
            (_ATTENTION, number)
            if node.attention
            else (_PRODUCTS if node.panels else _INSTRUCTIONS,)
        )
        stages.setdefault((rounds[node], *kind), []).append(node)
    return [stages[key] for key in sorted(stages)]


def _allocate(stages: list[list[Node]], places: dict[Node, tuple[int, int]]) -> list[int]:
    """Gives each node without a place one in the shortest-lived space that suits it. Returns the
    widths of those spaces."""
    attentions = [number for number, stage in enumerate(stages) if stage[0].attention]
    last_readers = {
        source: (number, node)
        for number, stage in enumerate(stages)
        for node in stage
        for source in (node, *node.sources())
    }
    spaces = {number: _Space() for number in (SCRATCH, LOCAL, SHARED)}
    freed_after: dict[object, list[Node]] = {}

    def free(moment: object) -> None:
        for each in freed_after.pop(moment, ()):
            spaces[places[each][0]].free(places[each][1])

    for number, stage in enumerate(stages):
        for node in stage:
            if node not in places:
                last, reader = last_readers[node]
                space = SCRATCH if last == number and node.instructions else LOCAL
                if bisect.bisect_left(attentions, number) < bisect.bisect(attentions, last):
                    space = SHARED
                places[node] = space, spaces[space].take(node.width)
                freed_after.setdefault(reader if space == SCRATCH else last, []).append(node)
            free(node)
        free(number)
    return [each.width for each in spaces.values()]


class _Space:
    def __init__(self) -> None:
        self.width = 0
        self._ends: dict[int, int] = {}  # Of each part in use, by its offset.

    def take(self, width: int) -> int:
        width += -width % _ALIGNMENT
        offset = next(start for start, end in self._gaps() if end - start >= width)
        self._ends[offset] = offset + width
        self.width = max(self.width, offset + width)
        return offset

    def free(self, offset: int) -> None:
        del self._ends[offset]

    def _gaps(self) -> Iterator[tuple[int, float]]:
        starts = sorted(self._ends)
        return zip([0, *map(self._ends.__getitem__, starts)], [*starts, np.inf], strict=True)
