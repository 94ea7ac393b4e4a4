"""A whole step as two native programs: the layers for all tokens, and the head for a few.

Before them come only the look-ups of the tokens' and the positions' vectors.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from .._networks.copies import scratch_copy, with_forward
from .._networks.errors import UnsupportedError
from .._networks.native.addresses import TOKENS
from .._networks.native.block_programs import recording_copy
from .._networks.native.graph import Node
from .._networks.native.programs import Attention
from .._networks.native.projection import projections_in
from .._networks.native.recorder import Recorder
from .._networks.pausing import pause
from .._networks.twins import Forward, original_of
from .._networks.unpad.rotary import is_rotary
from .paged import PagedCache, Run
from .step import AttentionSettings, StandIn, token_indexes

_LEAST_POSITIONS = 1024


class _PositionTable:
    """What a module returns for each position. It grows as rows reach further."""

    def __init__(self, look_up: Callable[[torch.Tensor], list[torch.Tensor]], most: int) -> None:
        self._look_up, self._most = look_up, most
        self._tables = [torch.empty(0)]

    def rows(self, positions: torch.Tensor, end: int) -> list[torch.Tensor]:
        tables = self._tables
        if end > len(tables[0]):
            count = min(max(2 * end, _LEAST_POSITIONS), self._most)
            tables = self._tables = self._look_up(torch.arange(count))
        return [each.index_select(0, positions) for each in tables]


class _RecordingStep(StandIn):
    def __init__(self, settings: AttentionSettings, key_heads: int) -> None:
        super().__init__(settings)
        self.recorder, self._key_heads = Recorder(), key_heads
        self.positions = torch.arange(TOKENS)[:, None]
        self.ids = self.positions + 1
        self.recorder.varying.add((self.ids, self.positions))
        self.by_id: dict[Callable[..., list[torch.Tensor]], list[Node]] = {}
        self.by_position: dict[Callable[..., list[torch.Tensor]], list[Node]] = {}
        self.hidden: Any = None
        self.head_input: Any = None

    def look_up(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for a module that makes vectors of ids or of positions."""
        given = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.Tensor)]
        ids, positions = (
            [each for each in given if (each.data_ptr(), each.numel()) == (own.data_ptr(), TOKENS)]
            for own in (self.ids, self.positions)
        )
        if not (indexes := set(map(id, (*ids, *positions)))):
            return forward(*args, **kwargs)

        def call(values: torch.Tensor) -> Any:
            """A table of positions may also be given the ids or the hidden states, but only for
            their shape, type or device."""

            def replaced(value: Any) -> Any:
                return values.view(-1, *value.shape[1:]) if id(value) in indexes else value

            return forward(*map(replaced, args), **{k: replaced(v) for k, v in kwargs.items()})

        def vectors(values: torch.Tensor) -> list[torch.Tensor]:
            made = call(values)
            return [each.flatten(1) for each in (made if type(made) is tuple else [made])]

        def as_input(tensor: torch.Tensor) -> Any:
            if tensor.dtype != torch.float32 or len(tensor) != TOKENS:
                raise UnsupportedError("it looks up something other than vectors in FP32")
            node, recorded = self.recorder.input(tensor.shape)
            (self.by_position if positions else self.by_id).setdefault(vectors, []).append(node)
            return recorded

        with _disable_current_modes():
            return tree_map_only(torch.Tensor, as_input, call((positions or ids)[0]))

    def wanted(self, hidden: torch.Tensor) -> torch.Tensor:
        self.hidden, (self.head_input, tensor) = hidden, self.recorder.input(hidden.shape)
        recorded: torch.Tensor = tensor
        return recorded

    def _attend(self, attention: Attention, *parts: torch.Tensor) -> torch.Tensor:
        mixed: torch.Tensor = self.recorder.attend(attention, self._key_heads, *parts)
        return mixed


class NativeStep:
    """Raises `UnsupportedError` if the network cannot be recorded.

    Args:
        network: The `SteppedNetwork` whose steps it is to take.
    """

    def __init__(self, network: Any) -> None:
        step = _RecordingStep(network.settings, network.token_shape.heads)
        net, recorder, projections = (
            original_of(network.net),
            step.recorder,
            projections_in(network.net),
        )
        head = original_of(net.get_output_embeddings())
        if head not in projections:
            raise UnsupportedError("its head is no plain linear layer")
        panels = projections[head].panels()
        tables = (m for m in net.modules() if isinstance(m, nn.Embedding) or is_rotary(m))
        replaced: dict[nn.Module, nn.Module] = {
            each: with_forward(scratch_copy(each), step.look_up) for each in tables
        }
        replaced[head] = with_forward(head, lambda _, x: recorder.product(panels, step.wanted(x)))
        for module, vectors in network.position_vectors.items():
            look_up = functools.partial(step.look_up, vectors.__getitem__, step.positions[:, 0])
            replaced[module] = with_forward(module, lambda *_, call=look_up, **__: call())
        with recording_copy(net, projections, recorder, replaced) as made:
            logits = network.logits(made, step)
        inputs = [node for each in (step.by_id, step.by_position) for node in _nodes(each)]
        self._layers = recorder.program(inputs, step.hidden)
        self._head = recorder.program([step.head_input], logits)
        self._by_id = list(step.by_id)
        self._by_position = [_PositionTable(each, network.longest_row) for each in step.by_position]
        self._biases = network.settings.biases

    def __call__(self, cache: PagedCache, runs: Sequence[Run], wanted: Sequence[bool]) -> Any:
        ids, positions, last_tokens = map(torch.from_numpy, token_indexes(runs, wanted))
        inputs = [each for look_up in self._by_id for each in look_up(ids)]
        end = max(run.end for run in runs)
        inputs += [each for table in self._by_position for each in table.rows(positions, end)]
        hidden = self._layers.run(inputs, cache.layout(runs, self._biases), pause)
        return self._head.run([hidden if len(last_tokens) == len(ids) else hidden[last_tokens]])


def _nodes(look_ups: Mapping[Any, list[Node]]) -> list[Node]:
    return [node for nodes in look_ups.values() for node in nodes]
