"""The Python side of csrc/layers/program.hpp, and the programs that need no recording."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.dlpack import to_dlpack

from ... import _layers
from .panels import Format, Panels, pack, unpack

instruction_set = _layers.INSTRUCTION_SETS[0]
BLOCK = 16  # The tokens in one block of the kernels' key-value cache.
_SECONDS_BETWEEN_PAUSES, _FOR_EVER = 0.003, 1e6


class Operator(enum.IntEnum):
    COPY = 0
    ADD = enum.auto()
    SUBTRACT = enum.auto()
    MULTIPLY = enum.auto()
    DIVIDE = enum.auto()
    MAXIMUM = enum.auto()
    MINIMUM = enum.auto()
    RSQRT = enum.auto()
    SIGMOID = enum.auto()
    GELU = enum.auto()
    SUM = enum.auto()
    TO_BF16 = enum.auto()
    TO_INT16 = enum.auto()


# The spaces in which a program's values lie. Each tensor of a call is a further one.
CONSTANTS, SCRATCH, LOCAL, SHARED, FIRST_TENSOR = range(5)


class Reach(NamedTuple):
    """A token sees so many tokens before and after itself, within its own chunk. -1 is no limit."""

    before: int = -1
    after: int = -1
    chunk: int = -1


class Attention(NamedTuple):
    """
    Attributes:
        layer: Its layer in the key-value cache, if the call has one.
        bias: The number of one of the call's biases, or -1.
    """

    scale: float
    reach: Reach = Reach()
    softcap: float = 0.0
    layer: int = 0
    bias: int = -1


class Span(NamedTuple):
    """One row's tokens in a call. The rows lie end to end."""

    tokens: int
    first_position: int
    key_count: int
    block_table: Sequence[int] = ()


class Layout(NamedTuple):
    """What the attentions of one call see.

    Attributes:
        source_spans: For attention to an encoder's output, which is in the cache already.
        cache: `[layers, 2, blocks, values]`. With None, each row attends to its own tokens only.
        biases: Each is `[heads, queries, keys]`, or `[heads, keys]` for the last of all queries.
    """

    spans: Sequence[Span] = ()
    source_spans: Sequence[Span] = ()
    cache: torch.Tensor | None = None
    biases: Sequence[torch.Tensor] = ()


_NO_ATTENTION = Layout()


def lend(tensor: torch.Tensor) -> object:
    """The tensor's values, or a dense copy of them, for a kernel to read."""
    return to_dlpack(tensor.resolve_neg().contiguous())


def narrowing(panels: Panels) -> tuple[Operator, int] | None:
    """What must be done to a product's inputs, and how many floats they then take."""
    if panels.format == Format.INT8:
        return Operator.TO_INT16, panels.inputs // 2 + 2
    return (Operator.TO_BF16, panels.inputs // 2) if panels.format == Format.BF16_ONLY else None


def product(
    panels: Panels, values: Any, result: Any, shortcut: Any = None, relu: bool = False
) -> Any:
    """A product in the form that `add_products` takes."""
    return to_dlpack(panels.strips), *panels[1:], values, result, shortcut, relu


class Program:
    """`widths` has the floats for a token in each space from `SCRATCH` on. The last is the
    result."""

    def __init__(self, widths: Sequence[int], constants: Any = ()) -> None:
        self.stages = _layers.Program(instruction_set, constants, widths)
        self._result_width = widths[-1]

    def takes(self, spans: Sequence[Span]) -> bool:
        """Unlike a CUDA graph, it takes any number of tokens."""
        return True

    def run(
        self,
        inputs: Sequence[torch.Tensor],
        layout: Layout = _NO_ATTENTION,
        pause: Callable[[], object] | None = None,
    ) -> torch.Tensor:
        """The inputs and the result have a token's values on their last axis. It calls `pause`
        every few milliseconds."""
        shape = inputs[0].shape[:-1]
        result = inputs[0].new_empty((*shape, self._result_width))
        self.stages.run(
            shape.numel(),
            [*map(lend, inputs), to_dlpack(result)],
            layout.spans,
            layout.source_spans,
            None if layout.cache is None else to_dlpack(layout.cache),
            [lend(each) for each in layout.biases],
            torch.get_num_threads(),
            _SECONDS_BETWEEN_PAUSES if pause else _FOR_EVER,
            pause or bool,
        )
        return result


def product_program(
    groups: Sequence[Panels], has_shortcut: bool = False, relu: bool = False
) -> Program:
    """Multiplies each group of a token's values by its own matrix. All have one shape."""
    inputs, outputs = groups[0].inputs, groups[0].outputs
    result = FIRST_TENSOR + 1 + has_shortcut
    places = [(FIRST_TENSOR, number * inputs) for number in range(len(groups))]
    operator, narrow = narrowing(groups[0]) or (None, 0)
    tensors = [inputs, *[outputs] * (1 + has_shortcut)]
    program = Program([len(groups) * each for each in (0, narrow, 0, *tensors)])
    if operator:
        given, places = places, [(LOCAL, number * narrow) for number in range(len(groups))]
        rows = zip(places, given, strict=True)
        program.stages.add_instructions([(operator, inputs, *a, 1, *b, 1, *b, 1) for a, b in rows])
    products = []
    for number, (panels, values) in enumerate(zip(groups, places, strict=True)):
        shortcut = (result - 1, number * outputs) if has_shortcut else None
        products.append(product(panels, values, (result, number * outputs), shortcut, relu))
    program.stages.add_products(products)
    return program


def attend(
    attention: Attention, layout: Layout, query: torch.Tensor, *keys_and_values: torch.Tensor
) -> torch.Tensor:
    """Takes and returns `[tokens, heads, size]`. The keys and values are stored in the cache first.
    Without them, it attends to the layout's source."""
    _, heads, size = query.shape
    inputs = [each.flatten(1) for each in (query, *keys_and_values)]
    cached = layout.cache.shape[3] // BLOCK if layout.cache is not None else inputs[1].shape[1]
    program = Program([0, 0, 0, *(each.shape[1] for each in inputs), heads * size])
    asking, *given, result = [(FIRST_TENSOR + number, 0) for number in range(len(inputs) + 1)]
    add_attention(program, attention, (heads, cached // size, size), asking, result, *given)
    return program.run(inputs, layout).view(query.shape)


def add_attention(
    program: Program,
    attention: Attention,
    shape: tuple[int, int, int],
    query: Any,
    result: Any,
    key: Any = None,
    value: Any = None,
) -> None:
    """`shape` is the number of heads, that of the keys' heads, and their size."""
    scale, reach, softcap, layer, bias = attention
    program.stages.add_attention(
        shape, scale, softcap, reach, query, result, key, value, layer, bias
    )


@functools.cache
def check_products(format: Format) -> None:
    """Some kernels use instructions that few processors have, so each is tried before it serves."""
    values, weight = torch.arange(2 * 7 * 6.0).sin().view(2, 7, 6)
    panels = pack(weight, None, format)
    if not product_program([panels]).run([values]).allclose(values @ unpack(panels).T, atol=0.02):
        raise RuntimeError(f"the {format.name} kernel for {instruction_set} gives wrong results")
