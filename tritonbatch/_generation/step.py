"""What a network is given in place of its own cache, for one step.

The network sees each token of the step as a row of its own, of length one. It hands its keys and
values to the step, and then calls the step's attention, which knows which tokens belong together.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from transformers import Cache

from .._networks.errors import UnsupportedError
from .._networks.native import programs
from .._networks.native.programs import Attention, Reach
from .._networks.own_attention import AttentionCall
from .attention import PaddedAttention
from .masks import reach_of
from .paged import PagedCache, Run, upload


class AttentionSettings:
    """Learns from the first step what each layer's attention is like.

    Attributes:
        biases: For each layer of a network with relative positions, that of its last position.
    """

    def __init__(self, context: int) -> None:
        self.biases: list[torch.Tensor] = []
        self._context = context
        self._reaches: dict[int, Reach] = {}
        self._by_rule: dict[Any, Reach] = {}

    def of(self, call: AttentionCall, layer: int, is_to_source: bool) -> Attention:
        if is_to_source:
            return Attention(call.scale, Reach(), call.softcap, layer)
        if layer not in self._reaches:
            if call.mask not in self._by_rule:
                self._by_rule[call.mask] = reach_of(call.mask, self._context)
            self._reaches[layer] = self._by_rule[call.mask]
        bias = layer if self.biases else -1
        return Attention(call.scale, self._reaches[layer], call.softcap, layer, bias)


class StandIn(Cache):  # type: ignore[misc]
    """A cache that holds nothing, and notes which layer is at work.

    Attributes:
        ids: `[tokens, 1]`, as are the `positions`.
        source_marker: It stands for the encoder's keys.
    """

    ids: torch.Tensor
    positions: torch.Tensor

    def __init__(self, settings: AttentionSettings, source_marker: torch.Tensor) -> None:
        super().__init__(layers=[])
        self.source_marker, self._settings = source_marker, settings
        self._layer, self._is_updated = 0, False

    def update(self, *given: Any, **_: Any) -> Any:
        keys, values, self._layer = given[:3]
        self._is_updated = True
        return keys, values

    def get_seq_length(self, *_: Any, **__: Any) -> int:
        return 0

    def get_query_offset(self, *_: Any, **__: Any) -> int:
        return 0

    def get_mask_sizes(self, *_: Any, **__: Any) -> tuple[int, int]:
        return 1, 0

    def attend(self, call: AttentionCall) -> torch.Tensor:
        is_to_source = call.key is self.source_marker
        if not (is_to_source or self._is_updated):
            raise UnsupportedError("some of its layers share their keys")
        self._is_updated = False
        attention = self._settings.of(call, self._layer, is_to_source)
        return self._attend(
            attention, call.query, *(() if is_to_source else (call.key, call.value))
        )

    def _attend(self, attention: Attention, *parts: torch.Tensor) -> torch.Tensor:
        """Takes the query, and unless it attends to the source the keys and values."""
        raise NotImplementedError

    def wanted(self, hidden: torch.Tensor) -> torch.Tensor:
        """What the network's head is given in place of all the tokens."""
        raise NotImplementedError


class Step(StandIn):
    """
    Args:
        wanted: For each run, whether the logits after its last token are.
        gathers: For a network that does its own attention, and so needs the real keys.
    """

    def __init__(
        self,
        settings: AttentionSettings,
        source_marker: torch.Tensor,
        cache: PagedCache,
        runs: Sequence[Run],
        wanted: Sequence[bool],
        gathers: bool,
    ) -> None:
        super().__init__(settings, source_marker)
        self._cache, self._gathers = cache, gathers
        self._layout = layout = cache.layout(runs, settings.biases)
        self._uses_host_kernels = cache.uses_host_kernels and not gathers
        self.own, self.source = (PaddedAttention(cache, each) for each in layout[:2])
        ids, positions, last_tokens = token_indexes(runs, wanted)
        numbers, offsets = np.divmod(positions, cache.block_size)
        parts = np.split(numbers, np.cumsum([len(run.tokens) for run in runs])[:-1])
        blocks = np.concatenate([np.array(r.blocks)[n] for r, n in zip(runs, parts, strict=True)])
        own, source = (
            [] if self._uses_host_kernels else each.indexes() for each in (self.own, self.source)
        )
        arrays = (ids[:, None], positions[:, None], last_tokens, blocks, offsets, *own, *source)
        self.ids, self.positions, self._last_tokens, *rest = upload(cache.tensor.device, *arrays)
        self._slot_mapping, rest = tuple(rest[:2]), rest[2:]
        if not self._uses_host_kernels:
            self.own.receive(rest[: len(own)])
            self.source.receive(rest[len(own) :])

    def update(self, *given: Any, **_: Any) -> Any:
        keys, values = super().update(*given)
        if not self._gathers:
            return keys, values
        self._store(keys[:, :, 0], values[:, :, 0])
        return tuple(each.contiguous() for each in self.own.gather(self._layer))

    def wanted(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden if len(self._last_tokens) == len(hidden) else hidden[self._last_tokens]

    def _attend(self, attention: Attention, *parts: torch.Tensor) -> torch.Tensor:
        query, *new = (each[:, :, 0] for each in parts)
        if self._uses_host_kernels:
            return programs.attend(attention, self._layout, query, *new)[:, None]
        if new:
            self._store(*new)
        bias = None if attention.bias < 0 else self._settings.biases[attention.bias]
        return (self.own if new else self.source).attend(attention, query, bias)[:, None]

    def _store(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._cache.keys[self._layer].index_put_(self._slot_mapping, keys)
        self._cache.values[self._layer].index_put_(self._slot_mapping, values)


def token_indexes(runs: Sequence[Run], wanted: Sequence[bool]) -> tuple[Any, Any, Any]:
    """The step's ids, their positions, and the places of the tokens whose logits are wanted."""
    ids: list[int] = []
    positions: list[int] = []
    last_tokens = []
    for run, is_wanted in zip(runs, wanted, strict=True):
        ids += run.tokens
        positions += range(run.first, run.end)
        last_tokens += [len(ids) - 1] * is_wanted
    return np.array(ids), np.array(positions), np.array(last_tokens, np.int64)


def bias_watcher(length: int, biases: list[torch.Tensor]) -> Callable[[AttentionCall], Any]:
    """Stands in for attention while one whole row runs, and notes each layer's bias."""

    def attend(call: AttentionCall) -> torch.Tensor:
        if call.key.shape[2] == length:
            if call.bias is None:
                raise UnsupportedError("it takes no position_ids")
            biases.append(call.bias[0, :, -1].contiguous())
        return torch.zeros_like(call.query).transpose(1, 2)

    return attend
