"""Makes one matrix product of linear layers that read the same tensor, as attention's do."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .projection import Projection, matrix_of


def find_siblings(layers: Sequence[nn.Module], work: Callable[[], object]) -> list[tuple[Any, ...]]:
    """The runs of layers that, whenever the work calls them, get one tensor one after another."""
    calls: list[tuple[Any, torch.Tensor]] = []
    hooks = [
        each.register_forward_pre_hook(lambda layer, args: calls.append((layer, *args[:1])))
        for each in layers
    ]
    try:
        work()
    finally:
        for hook in hooks:
            hook.remove()
    alike = itertools.groupby(calls, lambda call: id(call[-1]))
    runs = dict.fromkeys(tuple(call[0] for call in run) for _, run in alike)
    uses = Counter(layer for run in runs for layer in run)
    return [run for run in runs if len(run) > 1 and all(uses[layer] == 1 for layer in run)]


class _Waiting(threading.local):
    """The results of this thread's last merged product that no layer has returned yet."""

    owner: Projection | None = None
    values: torch.Tensor | None = None
    results: dict[int, torch.Tensor]


_waiting = _Waiting()


def merged_forward(projection: Projection, index: int, values: torch.Tensor) -> Any:
    """The `forward` of one of the layers. The first to be called computes for them all."""
    layer, waiting = projection.layers[index], _waiting
    if not projection.applies_to(values) or torch.compiler.is_compiling():
        return type(layer).forward(layer, values)
    if not (waiting.owner is projection and waiting.values is values and index in waiting.results):
        sizes = [len(matrix_of(each)) for each in projection.layers]
        results = dict(enumerate(projection.forward(values).split_with_sizes(sizes, -1)))
        if index:  # The layers are used in another way here, so the others may never ask.
            return results[index]
        waiting.owner, waiting.values, waiting.results = projection, values, results
    result = waiting.results.pop(index)
    if not waiting.results:
        waiting.owner = waiting.values = None
    return result
