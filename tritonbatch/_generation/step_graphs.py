"""The steps in which each row adds one token, as CUDA graphs for a few numbers of rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._networks.comparing import is_close
from .._networks.cuda_graphs import GraphPool, Replay
from .._networks.errors import UnsupportedError
from .._networks.transfers import joined, views_of
from .paged import PagedCache, Run
from .step import Step

_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_TRIAL_STEPS = 3


class _Graph(NamedTuple):
    rows: int
    capacity: int
    indexes: torch.Tensor
    replay: Replay


class StepGraphs:
    """Raises `UnsupportedError` if the steps cannot be recorded, or if a graph differs from them.

    Args:
        network: The `SteppedNetwork` whose steps it is to take.
        cache: Its last block is lent to no row, and takes the keys of those that fill a graph up.
    """

    def __init__(self, network: Any, cache: PagedCache, most_rows: int) -> None:
        if not network.way.CAPACITIES:
            raise UnsupportedError("torch has no kernel for its attention on rows of any length")
        self._network, self._cache = network, cache
        spare = [cache.tensor.shape[2] - 1]
        self._filler = Run([0], 0, spare, spare, int(network.has_encoder))
        pool = GraphPool(cache.tensor.device)
        counts = [each for each in _ROW_COUNTS if each < 2 * most_rows]
        # The largest goes first, so that the others fit into the memory that it has freed.
        sizes = [(rows, each) for rows in counts for each in network.way.CAPACITIES][::-1]
        self._graphs = [self._record(pool, *each) for each in sizes][::-1]
        for graph in self._graphs:
            self._check(graph)

    def __call__(self, cache: PagedCache, runs: Sequence[Run], wanted: Sequence[bool]) -> Any:
        """The logits, or None if no graph fits the step."""
        if cache is not self._cache or not all(wanted) or any(run.tokens[1:] for run in runs):
            return None
        spans = cache.layout(runs, ())[:2]
        needed = max(self._network.way.needed_capacity(each, cache.block_size) for each in spans)
        for graph in self._graphs:
            if len(runs) <= graph.rows and needed + graph.rows - len(runs) <= graph.capacity:
                return self._replay(graph, runs)
        return None

    def _step(self, runs: Sequence[Run], rows: int, capacity: int) -> Step:
        filled, network = [*runs, *[self._filler] * (rows - len(runs))], self._network
        return Step(
            network.settings, self._cache, network.way, filled, [True] * rows, False, capacity
        )

    def _record(self, pool: GraphPool, rows: int, capacity: int) -> _Graph:
        step = self._step([], rows, capacity)
        indexes = joined(step.indexes).to(self._cache.tensor.device)

        def work() -> Any:
            step.receive(views_of(indexes, step.indexes))
            return self._network.python_logits(step)

        return _Graph(rows, capacity, indexes, pool.record(work))

    def _replay(self, graph: _Graph, runs: Sequence[Run]) -> torch.Tensor:
        indexes = joined(self._step(runs, graph.rows, graph.capacity).indexes)
        return graph.replay(lambda: graph.indexes.copy_(indexes, non_blocking=True))[: len(runs)]

    def _check(self, graph: _Graph) -> None:
        """A graph would repeat any value that it has taken for a constant, so a row takes a few
        steps with other tokens and positions than those of the recording."""
        for position in range(_TRIAL_STEPS):
            runs = [
                Run([3 + position], position, [0], self._filler.blocks, self._filler.source_length)
            ]
            found = self._replay(graph, runs)
            expected = self._network.python_step(self._cache, runs, [True])
            if not is_close(found, expected, self._cache.tensor.dtype):
                raise UnsupportedError("a CUDA graph gives other logits")
