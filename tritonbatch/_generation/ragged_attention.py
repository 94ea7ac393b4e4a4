"""Attention over the paged cache on a GPU, in one call for all rows and with no padding.

With a `capacity`, the shapes do not depend on how long the rows are, as a CUDA graph needs.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .._networks.errors import UnsupportedError
from .._networks.native.programs import Attention, Span
from .attention import block_tables
from .paged import PagedCache

_NO_MASK, _CAUSAL_FROM_THE_END = 0, 2


class _Ragged:
    def __init__(self, cache: PagedCache, spans: Sequence[Span], capacity: int = 0) -> None:
        self._cache, self._spans, self._capacity = cache, spans, capacity
        self._most_queries = max(each.tokens for each in spans)
        self._most_keys = capacity or max(each.key_count for each in spans)

    def indexes(self) -> list[Any]:
        """Where each row's queries start, and where its keys would if they lay end to end."""
        columns = zip(*((each.tokens, each.key_count) for each in self._spans), strict=True)
        return [np.array([0, *itertools.accumulate(each)], np.int32) for each in columns]

    def receive(self, tensors: Sequence[torch.Tensor]) -> None:
        self._query_offsets, self._key_offsets, *self._places = tensors


def _require_plain(attention: Attention) -> None:
    if attention.softcap or attention.bias >= 0 or attention.reach.chunk > 0:
        raise UnsupportedError("its attention has capped scores, a bias or chunks")


class FlashAttention(_Ragged):
    """Reads the cache in place. It needs torch 2.12 or later, and half precision."""

    CAPACITIES = (16384,)

    @staticmethod
    def needed_capacity(spans: Sequence[Span], block_size: int) -> int:
        return block_size * max((len(each.block_table) for each in spans), default=0)

    def indexes(self) -> list[Any]:
        tables = block_tables(self._spans, self._capacity // self._cache.block_size)
        counts = np.array([each.key_count for each in self._spans], np.int32)
        return [*super().indexes(), counts, tables.astype(np.int32)]

    def attend(self, attention: Attention, query: torch.Tensor, bias: None) -> Any:
        from torch.nn.attention.varlen import varlen_attn

        _require_plain(attention)
        return varlen_attn(
            query.contiguous(),
            self._cache.keys[attention.layer],
            self._cache.values[attention.layer],
            self._query_offsets,
            self._key_offsets,
            self._most_queries,
            self._most_keys,
            scale=attention.scale,
            window_size=attention.reach[:2],
            enable_gqa=True,
            seqused_k=self._places[0],
            block_table=self._places[1],
        )


class GatheredAttention(_Ragged):
    """Copies one layer's real keys and values end to end, for the kernel behind torch's nested
    tensors. That is in every release of torch, and takes FP32 too."""

    CAPACITIES = (1024, 8192)

    @staticmethod
    def needed_capacity(spans: Sequence[Span], block_size: int) -> int:
        return sum(each.key_count for each in spans)

    def indexes(self) -> list[Any]:
        query_offsets, key_offsets = super().indexes()
        counts, size = np.diff(key_offsets), self._cache.block_size
        rows = np.repeat(np.arange(len(counts)), counts)
        numbers, offsets = np.divmod(np.arange(len(rows)) - key_offsets[rows], size)
        slots = block_tables(self._spans)[rows, numbers] * size + offsets
        slots = np.pad(slots, (0, max(self._capacity - len(slots), 0)), "edge")
        return [query_offsets, key_offsets, slots]

    def receive(self, tensors: Sequence[torch.Tensor]) -> None:
        super().receive(tensors)
        self._group_offsets: torch.Tensor | None = None

    def attend(self, attention: Attention, query: torch.Tensor, bias: None) -> torch.Tensor:
        _require_plain(attention)
        cached = self._cache.tensor[attention.layer].view(2, -1, *self._cache.keys.shape[3:])
        keys, values = cached.index_select(1, self._places[0])[:, None]
        before, after, _ = attention.reach

        def attend(queries: Any, offsets: Any, most: int, mask: int, **window: int) -> Any:
            sizes = (offsets, self._key_offsets, most, self._most_keys)
            return torch.ops.aten._efficient_attention_forward(
                queries[None],
                keys,
                values,
                None,
                *sizes,
                0.0,
                mask,
                scale=attention.scale,
                **window,
            )[0][0]

        # The kernel takes no grouped heads, and repeating the keys would multiply their memory.
        groups = query.unflatten(1, (keys.shape[2], -1)).transpose(1, 2)
        tokens, size = groups.shape[:2]
        if after < 0 or (self._most_queries == 1 and before < 0):
            # Each query sees all the keys of its row, so a group's heads can pass for its queries.
            if self._group_offsets is None:
                self._group_offsets = self._query_offsets * size
            queries = groups.contiguous().flatten(0, 1)
            mixed = attend(queries, self._group_offsets, self._most_queries * size, _NO_MASK)
            mixed = mixed.unflatten(0, (tokens, size)).transpose(1, 2)
        else:
            window = {} if before < 0 else {"window_size": before + 1}
            settings = (self._query_offsets, self._most_queries, _CAUSAL_FROM_THE_END)
            members = groups.transpose(0, 1).contiguous()
            mixed = torch.stack([attend(each, *settings, **window) for each in members], 2)
        result: torch.Tensor = mixed.flatten(1, 2)
        return result
