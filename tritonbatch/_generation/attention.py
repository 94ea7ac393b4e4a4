"""Attention over the key-value cache, for one step.

The network sees each token of the step as a row of its own, of length one. It hands its keys and
values to a cache object, which writes them in place, and then calls the attention function that is
registered here, which knows which tokens belong together.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from .. import _layers
from .._networks.unpad.packing import UnsupportedError
from .blocks import BLOCK

IMPLEMENTATION = "tritonbatch"
_Rule = Callable[..., torch.Tensor]  # Says from their positions whether a query may see a key.


class Run(NamedTuple):
    """The tokens that one row adds in a step."""

    tokens: list[int]
    first: int  # The position of the first of them.
    blocks: list[int]
    source_blocks: list[int]  # They hold the keys and values of the encoder's output.
    source_length: int


def places_of(blocks: list[list[int]], width: int) -> np.ndarray[Any, Any]:
    """For each row and position, its place in the cache. A short row repeats its first block."""
    most = -(-width // BLOCK)
    table = np.array([(each + each[:1] * most)[:most] for each in blocks], np.int64)
    places = (table[..., None] * BLOCK + np.arange(BLOCK)).reshape(len(blocks), -1)
    return np.ascontiguousarray(places[:, :width])


def uses_host_kernel(pool: torch.Tensor) -> bool:
    return pool.is_cpu and pool.dtype == torch.float32


class View:
    """What each token of a step sees of the cache: its row, and a span of positions in that."""

    def __init__(self, pool: torch.Tensor, places: Any, rows: Any, firsts: Any, ends: Any) -> None:
        self._pool, self._places = pool, places
        self._spans = np.stack([rows, firsts, ends], 1)

    def attend(self, layer: int, query: torch.Tensor, scale: float, bias: Any) -> torch.Tensor:
        """Takes and returns `[tokens, heads, size]`. `bias` goes by head and distance."""
        if uses_host_kernel(self._pool):
            mixed, (keys, values) = query.new_empty(query.shape), self._pool[layer].numpy()
            arrays = (query.contiguous().numpy(), keys, values, mixed.numpy())
            layout = (self._places, self._spans, None if bias is None else bias.numpy())
            _layers.attend_cached(*arrays, *layout, scale, torch.get_num_threads())
            return mixed
        # One call for all rows, with their queries and their keys padded.
        rows, columns, distances, allowed = self._padding
        keys, values = self.gather(layer)
        padded = query.new_zeros(len(keys), allowed.shape[2], *query.shape[1:])
        padded[rows, columns] = query
        mask = allowed
        if bias is not None:
            mask = bias[:, distances].transpose(0, 1).masked_fill(~allowed, -torch.inf)
        mixed = scaled_dot_product_attention(
            padded.transpose(1, 2), keys, values, mask, scale=scale, enable_gqa=True
        )
        return mixed[rows, :, columns]

    def gather(self, layer: int) -> torch.Tensor:
        """The keys and the values, each as `[rows, heads, positions, size]`."""
        return self._pool[layer][:, self._written_places].transpose(2, 3)

    def additive_mask(self) -> torch.Tensor:
        return torch.where(self._padding[3], 0, torch.finfo(self._pool.dtype).min).to(self._pool)

    @functools.cached_property
    def _written_places(self) -> torch.Tensor:
        """A place that was never written may hold a NaN, which no mask would hide."""
        ends = np.zeros(len(self._places), np.int64)
        np.maximum.at(ends, self._spans[:, 0], self._spans[:, 2])
        is_written = np.arange(self._places.shape[1]) < ends[:, None]
        places = np.where(is_written, self._places, self._places[:, :1])
        return torch.from_numpy(places).to(self._pool.device)

    @functools.cached_property
    def _padding(self) -> tuple[torch.Tensor, ...]:
        rows, firsts, ends = self._spans.T
        columns = np.arange(len(rows)) - np.searchsorted(rows, rows)
        bounds = np.tile(np.array([0, 1]), (len(self._places), columns.max() + 1, 1))
        bounds[rows, columns] = np.stack([firsts, ends], 1)
        first, end = torch.from_numpy(bounds).to(self._pool.device)[..., None].unbind(2)
        positions = torch.arange(self._places.shape[1], device=self._pool.device)
        allowed = (first <= positions) & (positions < end)
        indexes = torch.from_numpy(np.stack([rows, columns])).to(self._pool.device)
        return *indexes, (end - 1 - positions).clamp(min=0), allowed[:, None]


class Step(Cache):  # type: ignore[misc]
    """The cache that the network is given for one step.

    Args:
        pool: `[layers, 2, places, heads, size]`.
        biases: For each layer of a network with relative positions, by head and distance.
        gathers: For a network that does its own attention, and so needs the real keys.
    """

    def __init__(
        self, pool: torch.Tensor, runs: list[Run], biases: list[Any], gathers: bool
    ) -> None:
        super().__init__(layers=[])
        self._pool, self._biases, self._gathers = pool, biases, gathers
        self._rows = np.repeat(np.arange(len(runs)), [len(run.tokens) for run in runs])
        self._positions = np.concatenate([run.first + np.arange(len(run.tokens)) for run in runs])
        self._places = places_of([run.blocks for run in runs], self._positions.max() + 1)
        indexes = np.stack([self._positions, self._places[self._rows, self._positions]])
        self.positions, self._written = torch.from_numpy(indexes).to(pool.device)
        self._views: dict[_Rule | None, View] = {}
        self._layer = 0
        self.last_tokens = self.positions[:0]  # The tokens whose logits are wanted.
        self.source: View | None = None
        if runs[0].source_length:
            lengths = np.array([run.source_length for run in runs])
            places = places_of([run.source_blocks for run in runs], lengths.max())
            self.source = View(pool, places, self._rows, 0 * self._rows, lengths[self._rows])
        self.source_marker = pool.new_zeros(1, 1, 1, 1)  # It stands for the encoder's keys.

    def update(self, *given: Any, **_: Any) -> Any:
        keys, values, layer = given[:3]
        self._layer = layer
        self._pool[layer].index_copy_(1, self._written, torch.stack([keys, values])[:, :, :, 0])
        if self._gathers:
            return self.view(None).gather(layer).contiguous().unbind()
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return 1, 0

    def view(self, rule: _Rule | None) -> View:
        """The network's own rule says where each token's span begins, as for a sliding window."""
        if rule not in self._views:
            firsts = 0 * self._rows
            if rule:
                keys, zero = torch.arange(self._places.shape[1]), torch.zeros((), dtype=torch.long)
                allowed = rule(zero, zero, torch.from_numpy(self._positions)[:, None], keys).numpy()
                firsts = allowed.argmax(1)
                if (allowed.sum(1) != self._positions + 1 - firsts).any():
                    raise UnsupportedError("its attention mask is not causal")
            self._views[rule] = View(
                self._pool, self._places, self._rows, firsts, self._positions + 1
            )
        return self._views[rule]

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, rule: Any, scale: float, **_: Any
    ) -> torch.Tensor:
        if self.source and key is self.source_marker:
            view, bias = self.source, None
        else:
            view, bias = self.view(rule), self._biases[self._layer] if self._biases else None
        return view.attend(self._layer, query[:, :, 0], scale, bias)[:, None]


class BiasWatcher:
    """Stands in for a step while one whole row runs, and notes each layer's bias by distance."""

    def __init__(self, length: int) -> None:
        self.biases: list[torch.Tensor] = []
        self._length = length

    def attend(self, query: torch.Tensor, key: torch.Tensor, *_: Any, position_bias: Any) -> Any:
        if key.shape[2] == self._length:
            self.biases.append(position_bias[0, :, -1].flip(-1).contiguous())
        return torch.zeros_like(query).transpose(1, 2)


class _Active(threading.local):
    step: Any = None


active = _Active()


def _attend(
    _: Any, query: Any, key: Any, value: Any, rule: Any, scaling: float | None = None, **more: Any
) -> tuple[torch.Tensor, None]:
    if any(more.get(name) is not None for name in ("softcap", "s_aux")):
        raise UnsupportedError("its attention has capped scores or sinks")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    bias = more.get("position_bias")
    return active.step.attend(query, key, rule, scale, position_bias=bias), None


def _mask_rule(*_: Any, mask_function: _Rule, **__: Any) -> _Rule:
    return mask_function


# Only our own copy of a network asks for this name, so no other network sees a change.
AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _mask_rule)
