"""Records a block as CUDA graphs, for the calls whose launches take longer than their work.

Only a block that the self-check has run on packed rows comes here. So its rows may lie end to end,
and the tokens that fill a graph up change no real one.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..comparing import is_close
from ..cuda_graphs import GraphPool, Replay
from ..errors import UnsupportedError
from ..modes import modes, switched_on
from ..own_attention import AttentionCall, attending, copy_with
from ..twins import class_forward
from ..unpad.varlen import find_kernel
from .block_calls import BlockCall, Recording
from .programs import Layout, Span

_TOKEN_COUNTS = (64, 256, 1024, 4096)
_MOST_ROWS, _LONGEST_ROW = 64, 512
# A recent GPU computes so many products in about the time that the host takes to launch a block.
_MOST_PRODUCTS = 1.5e10


class _Graph(NamedTuple):
    inputs: list[torch.Tensor]
    offsets: torch.Tensor
    replay: Replay


class _Graphs:
    def __init__(self, graphs: dict[int, _Graph]) -> None:
        self._graphs = graphs

    def takes(self, spans: Sequence[Span]) -> bool:
        is_small = len(spans) <= _MOST_ROWS and spans[0].tokens <= _LONGEST_ROW
        return is_small and sum(each.tokens for each in spans) <= max(self._graphs)

    def run(self, inputs: Sequence[torch.Tensor], layout: Layout, *_: object) -> Any:
        shape, offsets = inputs[0].shape[:2], _offsets([each.tokens for each in layout.spans])
        tokens = shape.numel()
        graph = next(each for count, each in self._graphs.items() if count >= tokens)

        def write_inputs() -> None:
            graph.offsets.copy_(offsets, non_blocking=True)
            for place, given in zip(graph.inputs, inputs, strict=True):
                place[0, :tokens].view(given.shape).copy_(given)

        return graph.replay(write_inputs)[0, :tokens].unflatten(0, shape)


def _offsets(lengths: list[int]) -> torch.Tensor:
    """The rows that a call does not have are empty."""
    filled = [*lengths, *[0] * (_MOST_ROWS - len(lengths))]
    return torch.from_numpy(np.array([0, *itertools.accumulate(filled)], np.int32))


def record_graphs(pool: GraphPool, block: nn.Module, call: BlockCall) -> Recording:
    weights = sum(each.numel() for each in block.parameters())
    counts = [each for each in _TOKEN_COUNTS if each * weights <= _MOST_PRODUCTS]
    if call.biases or not (counts and modes.checking and call.inputs[0].is_cuda):
        raise UnsupportedError("its graphs are recorded only at load, and only for small blocks")
    made, outputs = copy_with(block, {}, True), list[Any]()

    def record(count: int) -> _Graph:
        # The call's own tokens are repeated, so that the graph is checked on real values.
        flat = (each.flatten(0, 1) for each in call.inputs)
        inputs = [torch.cat([each] * -(-count // len(each)))[None, :count] for each in flat]
        longest = min(count, _LONGEST_ROW)
        offsets = _offsets([longest] * (count // longest)).to(inputs[0].device)

        def attend(given: AttentionCall) -> torch.Tensor:
            group, reach = given.query.shape[1] // given.key.shape[1], call.reach_in(given)
            shared = (given.key, given.value)
            query, key, value = (
                given.query,
                *(x.repeat_interleave(group, 1) if group > 1 else x for x in shared),
            )
            kernel = find_kernel(query, key, value, reach)
            if not kernel or given.softcap or given.bias is not None:
                raise UnsupportedError("torch has no kernel for its attention on packed rows")
            parts = (each[0].transpose(0, 1) for each in (query, key, value))
            return kernel(*parts, offsets, longest, reach, given.scale)[None]

        def work() -> Any:
            given = iter(inputs)
            args, kwargs = call.arguments(lambda _: next(given))
            with attending(attend):
                outputs[:] = [class_forward(made, *args, **kwargs)]
            return outputs[0][0] if type(outputs[0]) is tuple else outputs[0]

        replay = pool.record(work)
        with switched_on("unrecorded"), switched_on("capturing"):
            expected = work()
        if not is_close(replay(bool), expected, expected.dtype):
            raise UnsupportedError("its CUDA graph gives other answers")
        return _Graph(inputs, offsets, replay)

    # The largest goes first, so that the others fit into the memory that it has freed.
    graphs = {count: record(count) for count in reversed(counts)}
    rest = list(outputs[0][1:]) if type(outputs[0]) is tuple else None
    if any(each is not None for each in rest or ()):
        raise UnsupportedError("it returns more than its tokens")
    return Recording(_Graphs(dict(sorted(graphs.items()))), rest)
