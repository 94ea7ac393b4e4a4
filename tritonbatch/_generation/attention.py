"""Attention over the paged cache by torch's plain operators, for any device, type and mask.

ragged_attention.py has the faster ways for a GPU, with the same methods.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from .._networks.native.programs import Attention, Reach, Span
from .paged import PagedCache


class _Group(NamedTuple):
    """Neighbouring rows that add equally many tokens, so that no query is padded.

    Attributes:
        positions: `[rows, tokens]`.
        blocks: `[rows, keys]`, as are the `slots` within them. A short row repeats its last key.
    """

    positions: torch.Tensor
    key_counts: torch.Tensor
    blocks: torch.Tensor
    slots: torch.Tensor


class PaddedAttention:
    """The rows that decode share one call, with their keys padded, and each prompt has its own."""

    CAPACITIES: tuple[int, ...] = ()  # Its shapes differ in every step, so it suits no CUDA graph.

    def __init__(self, cache: PagedCache, spans: Sequence[Span], capacity: int = 0) -> None:
        self._cache = cache
        self._spans = [list(same) for _, same in itertools.groupby(spans, lambda each: each.tokens)]
        self._groups: list[_Group] = []

    def indexes(self) -> list[Any]:
        """What has to be on the device, which `receive` is then given."""
        return [
            np.hstack([[each[1:3] for each in spans], block_tables(spans)]) for spans in self._spans
        ]

    def receive(self, tensors: Sequence[torch.Tensor]) -> None:
        size = self._cache.block_size
        for spans, table in zip(self._spans, tensors, strict=True):
            firsts, counts, blocks = table.tensor_split([1, 2], 1)
            keys = torch.arange(max(each.key_count for each in spans), device=table.device)
            # A place that was never written may hold a NaN, which no mask would hide.
            keys = keys.minimum(counts - 1)
            tokens = spans[0].tokens
            positions = firsts + torch.arange(tokens, device=table.device) if tokens > 1 else firsts
            self._groups.append(
                _Group(positions, counts, blocks.gather(1, keys // size), keys % size)
            )

    def attend(self, attention: Attention, query: torch.Tensor, bias: Any) -> torch.Tensor:
        """Takes and returns `[tokens, heads, size]`. `bias` is the last query's, by head and
        key."""
        sizes = [each.positions.numel() for each in self._groups]
        parts = [
            self._attend(group, attention, queries.unflatten(0, group.positions.shape), bias)
            for group, queries in zip(self._groups, query.split(sizes), strict=True)
        ]
        return torch.cat(parts) if parts[1:] else parts[0]

    def gather(self, layer: int, group: _Group | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and the values as `[rows, heads, keys, size]`. By default they are those of the
        only group, for a network that does its own attention."""
        *_, blocks, slots = group or self._groups[0]
        keys, values = self._cache.keys[layer], self._cache.values[layer]
        return keys[blocks, slots].transpose(1, 2), values[blocks, slots].transpose(1, 2)

    def additive_mask(self, reach: Reach) -> torch.Tensor:
        dtype, allowed = self._cache.tensor.dtype, _allowed(self._groups[0], reach)
        return torch.where(allowed, 0, torch.finfo(dtype).min).to(dtype)

    def _attend(self, group: _Group, attention: Attention, query: Any, bias: Any) -> Any:
        keys, values = self.gather(attention.layer, group)
        rows, tokens, heads, size = query.shape
        mask = _allowed(group, attention.reach)
        if bias is not None:
            places = torch.arange(keys.shape[2], device=keys.device) - group.positions[..., None]
            scores = bias[:, places.clamp(max=0) - 1].transpose(0, 1)
            mask = scores.masked_fill(~mask, -torch.inf)
        query, group_size = query.transpose(1, 2), heads // keys.shape[1]
        # With a mask, torch's fused kernels take no grouped heads.
        if group_size > 1 and tokens == 1 and bias is None:
            query = query.reshape(rows, -1, group_size, size)
        elif group_size > 1:
            keys, values = (each.repeat_interleave(group_size, 1) for each in (keys, values))
        if cap := attention.softcap:
            scores = (query @ keys.mT).mul_(attention.scale / cap).tanh_().mul_(cap)
            scores = scores + mask if bias is not None else scores.masked_fill_(~mask, -torch.inf)
            mixed = scores.softmax(-1, torch.float32).to(values.dtype) @ values
        else:
            mixed = scaled_dot_product_attention(query, keys, values, mask, scale=attention.scale)
        return mixed.reshape(rows, heads, tokens, size).transpose(1, 2).flatten(0, 1)


def _allowed(group: _Group, reach: Reach) -> torch.Tensor:
    """Which keys each query sees, as `[rows, 1, tokens, keys]`."""
    positions = group.positions[:, None, :, None]
    keys = torch.arange(group.blocks.shape[1], device=positions.device)
    if reach.after < 0:
        return keys < group.key_counts[:, :, None, None]
    allowed = keys <= positions
    if reach.chunk > 0:
        allowed &= keys >= positions - positions % reach.chunk
    return allowed if reach.before < 0 else allowed & (keys >= positions - reach.before)


def block_tables(spans: Sequence[Span], width: int = 0) -> Any:
    """The rows' tables as one array, at least so wide."""
    tables = np.zeros(
        (len(spans), max(width, *(len(each.block_table) for each in spans))), np.int64
    )
    for row, each in zip(tables, spans, strict=True):
        row[: len(each.block_table)] = each.block_table
    return tables
