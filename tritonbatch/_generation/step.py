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
from .attention import block_tables
from .masks import reach_of
from .paged import PagedCache, Run


class AttentionSettings:
    """Learns from the first step what each layer's attention is like.

    Attributes:
        biases: For each layer of a network with relative positions, that of its last position.
        source_marker: It stands for the encoder's keys.
    """

    def __init__(self, context: int, device: torch.device) -> None:
        self.source_marker = torch.zeros(1, 1, 1, 1, device=device)
        self.biases: list[torch.Tensor] = []
        self._context = context
        self._reaches: dict[int, Reach] = {}
        self._by_rule: dict[Any, Reach] = {}

    def of(self, call: AttentionCall, layer: int, is_to_source: bool) -> Attention:
        if is_to_source:
            return Attention(call.scale, Reach(), call.softcap, layer)
        if layer not in self._reaches:
            if call.mask not in self._by_rule:
                self._by_rule[call.mask] = reach_of(
                    call.mask, self._context, self.source_marker.device
                )
            self._reaches[layer] = self._by_rule[call.mask]
        bias = layer if self.biases else -1
        return Attention(call.scale, self._reaches[layer], call.softcap, layer, bias)


class StandIn(Cache):  # type: ignore[misc]
    """A cache that holds nothing, and notes which layer is at work.

    Attributes:
        ids: `[tokens, 1]`, as are the `positions`.
    """

    ids: torch.Tensor
    positions: torch.Tensor

    def __init__(self, settings: AttentionSettings) -> None:
        super().__init__(layers=[])
        self._settings = settings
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
        is_to_source = call.key is self._settings.source_marker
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
    """It is ready once `receive` has its `indexes` as tensors.

    Args:
        way: The class of its attention. With None, that is the library's own kernel.
        wanted: For each run, whether the logits after its last token are.
        gathers: For a network that does its own attention, and so needs the real keys.
        capacity: For a CUDA graph, that of its attention.
    """

    def __init__(
        self,
        settings: AttentionSettings,
        cache: PagedCache,
        way: Any,
        runs: Sequence[Run],
        wanted: Sequence[bool],
        gathers: bool = False,
        capacity: int = 0,
    ) -> None:
        super().__init__(settings)
        self._cache, self._gathers = cache, gathers
        self._layout = layout = cache.layout(runs, settings.biases)
        self.own: Any
        self.source: Any
        self.own, self.source = (
            way(cache, each, capacity) if way and each else None for each in layout[:2]
        )
        ids, positions, last_tokens = token_indexes(runs, wanted)
        rows = np.repeat(np.arange(len(runs)), [len(run.tokens) for run in runs])
        numbers, offsets = np.divmod(positions, cache.block_size)
        blocks = block_tables(layout.spans)[rows, numbers]
        own: list[Any] = self.own.indexes() if self.own else []
        source: list[Any] = self.source.indexes() if self.source else []
        self.indexes = [
            ids[:, None],
            positions[:, None],
            last_tokens,
            blocks,
            offsets,
            *own,
            *source,
        ]
        self._own_count = len(own)

    def receive(self, tensors: Sequence[torch.Tensor]) -> None:
        self.ids, self.positions, self._last_tokens, blocks, offsets, *rest = tensors
        self._slot_mapping = blocks, offsets
        if self.own:
            self.own.receive(rest[: self._own_count])
        if self.source:
            self.source.receive(rest[self._own_count :])

    def update(self, *given: Any, **_: Any) -> Any:
        keys, values = super().update(*given)
        if not (self._gathers and self.own):
            return keys, values
        self._store(keys[:, :, 0], values[:, :, 0])
        return tuple(each.contiguous() for each in self.own.gather(self._layer))

    def wanted(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden if len(self._last_tokens) == len(hidden) else hidden[self._last_tokens]

    def _attend(self, attention: Attention, *parts: torch.Tensor) -> torch.Tensor:
        query, *new = (each[:, :, 0] for each in parts)
        if not self.own:
            return programs.attend(attention, self._layout, query, *new)[:, None]
        if new:
            self._store(*new)
        bias = None if attention.bias < 0 else self._settings.biases[attention.bias]
        way: Any = self.own if new else self.source
        mixed: torch.Tensor = way.attend(attention, query, bias)
        return mixed[:, None]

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
