"""Runs one step of a Hugging Face network, on a copy of it that uses our cache and positions."""

import contextlib
import inspect
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from .._networks.copies import with_forward
from .._networks.errors import UnsupportedError, reason_for
from .._networks.native.programs import Reach
from .._networks.native.snapshots import MOST_CHANGES, Snapshot
from .._networks.own_attention import attending, copy_with
from .._networks.transfers import upload
from .._networks.twins import has_hooks, original_of
from .._networks.unpad.varlen import for_ragged_shapes
from .attention import PaddedAttention
from .blocks import BLOCK
from .masks import CAUSAL
from .native_step import NativeStep
from .paged import PagedCache, Run, TokenShape, suits_host_kernels
from .ragged_attention import FlashAttention, GatheredAttention
from .step import AttentionSettings, StandIn, Step, bias_watcher
from .step_graphs import StepGraphs

_FLASH_BLOCK = 256  # FlashAttention 2 takes no smaller pages.


class _Seen(Exception):
    """Ends a call that was made only to see a value on its way."""


def _end_call(*_: Any) -> None:
    raise _Seen


class SteppedNetwork:
    """
    Args:
        source: Any valid input for the encoder, if the network has one.
        longest_row: The most positions that a row will have.
        gathers: Whether the network keeps its own attention. Each row then adds one token a step.

    Attributes:
        position_vectors: For a module that numbers the tokens by itself, its result by position.
        way: The class of its attention, which takes blocks of `block_size` tokens.
        reason_for_python: Why its steps are not replayed from a recording, or "" if they are.
    """

    def __init__(
        self, net: Any, source: torch.Tensor | None, longest_row: int, gathers: bool
    ) -> None:
        self.net, self.longest_row, self.gathers = net, longest_row, gathers
        self.settings, self.has_encoder = (
            AttentionSettings(longest_row, net.device),
            source is not None,
        )
        parameters = inspect.signature(net.forward).parameters
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"
        head = net.get_output_embeddings()
        self._without_head = copy_with(net, {head: with_forward(head, _end_call)}, False)
        self._encoded: Any = None if source is None else self._encode(source)[:, :1].clone()
        self._prefix = "" if source is None else "decoder_"
        self._takes_positions = f"{self._prefix}position_ids" in parameters
        self.position_vectors = {} if self._takes_positions else self._learn_positions()

        keys = [each.keys for each in self._fill_cache(self._encoded, 1)[0].layers]
        if len({each.shape for each in keys}) != 1:
            raise UnsupportedError("its layers keep keys of different shapes")
        _, heads, _, size = keys[0].shape
        self.token_shape = TokenShape(len(keys), heads, size, keys[0].dtype, keys[0].device)
        self.way, self.block_size = self.ways()[0]

        self._active = active = threading.local()  # A paused step's thread keeps its own.
        replaced = {head: with_forward(head, lambda f, hidden: f(active.step.wanted(hidden)))}
        for module, vectors in self.position_vectors.items():
            replaced[module] = with_forward(
                module, lambda *_, table=vectors, **__: table[active.step.positions[:, 0]]
            )
        self._copy = copy_with(net, replaced, not gathers)
        self._recorded: tuple[Snapshot | None, Any] = (None, None)
        self._recordings, self.reason_for_python = 0, "they have not been recorded"

    def ways(self) -> list[tuple[Any, int]]:
        """The kinds of attention that may suit it, fastest first, each with its size of block."""
        if self.gathers:
            return [(PaddedAttention, BLOCK)]
        if suits_host_kernels(self.token_shape):
            return [(None, BLOCK)]
        ways: list[tuple[Any, int]] = [(GatheredAttention, BLOCK), (PaddedAttention, BLOCK)]
        if self.token_shape.device.type != "cuda":
            return ways[1:]
        flash = [(FlashAttention, each) for each in (BLOCK, _FLASH_BLOCK)]
        return flash * (self.token_shape.dtype.itemsize == 2) + ways

    def record_natively(self) -> None:
        """Makes its steps native, if they can be."""
        self._recordings += 1
        if self.way:
            self.forget_recording("its attention cannot use the library's kernel")
        elif self._recordings > MOST_CHANGES:
            self.forget_recording("it keeps changing")
        else:
            self._record(lambda: NativeStep(self))

    def record_graphs(self, cache: PagedCache, most_rows: int) -> None:
        self._record(lambda: StepGraphs(self, cache, most_rows))

    def forget_recording(self, reason: str) -> None:
        self._recorded, self.reason_for_python = (None, None), reason

    def _record(self, make: Callable[[], Any]) -> None:
        snapshot, recording = Snapshot(original_of(self.net), copies_weights=not self.way), None
        try:
            if obstacle := snapshot.obstacle or "it has a hook" * has_hooks(self.net):
                raise UnsupportedError(obstacle)
            recording, self.reason_for_python = make(), ""
        except Exception as error:  # Each architecture has its own way to refuse a recording.
            self.reason_for_python = reason_for(error)
        self._recorded = snapshot, recording

    def step(self, cache: PagedCache, runs: Sequence[Run], wanted: Sequence[bool]) -> torch.Tensor:
        """The logits after the last token of each run that is `wanted`."""
        snapshot, recording = self._recorded
        # A look at every weight would cost a tenth of a step, so it is made as a row starts.
        has_new_row = any(run.tokens[1:] or not run.first for run in runs)
        if snapshot and has_new_row and not snapshot.holds():
            self.record_natively()  # Graphs are not recorded again while requests wait.
            recording = self._recorded[1]
        logits = recording(cache, runs, wanted) if recording else None
        return self.python_step(cache, runs, wanted) if logits is None else logits

    def python_step(
        self, cache: PagedCache, runs: Sequence[Run], wanted: Sequence[bool]
    ) -> torch.Tensor:
        step = Step(self.settings, cache, self.way, runs, wanted, self.gathers)
        step.receive(upload(cache.tensor.device, *step.indexes))
        with for_ragged_shapes(cache.tensor.device):
            return self.python_logits(step)

    def python_logits(self, step: Step) -> torch.Tensor:
        return self.logits(self._copy, step).float()

    def logits(self, net: Any, step: StandIn) -> torch.Tensor:
        arguments: dict[str, Any] = {f"{self._prefix}input_ids": step.ids, self.cache_name: step}
        if self._takes_positions:
            arguments[f"{self._prefix}position_ids"] = step.positions
        if self._encoded is not None:
            arguments |= self._source_arguments(step)
        self._active.step = step
        try:
            with attending(step.attend):
                logits: torch.Tensor = net(**arguments, use_cache=True, return_dict=True).logits
        finally:
            self._active.step = None
        return logits[:, 0]

    def source_keys(self, source: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs the encoder. Returns the keys and values for cross-attention, each as `[layers,
        positions, heads, size]`."""
        layers = self._fill_cache(self._encode(source), 1)[1].layers
        keys, values = zip(*((each.keys, each.values) for each in layers), strict=True)
        return torch.cat(keys).transpose(1, 2), torch.cat(values).transpose(1, 2)

    def _encode(self, source: torch.Tensor) -> torch.Tensor:
        dtype = self.net.dtype if source.is_floating_point() else None
        encoded: torch.Tensor = self.net.get_encoder()(
            source.to(self.net.device, dtype, non_blocking=True)
        )[0]
        return encoded

    def _fill_cache(self, encoded: Any, tokens: int, net: Any = None) -> tuple[Any, Any]:
        """The caches of self-attention and cross-attention, as the network itself fills them."""
        own, cross = DynamicCache(), DynamicCache()
        ids = torch.full((1, tokens), 3, device=self.net.device)
        arguments: dict[str, Any] = {f"{self._prefix}input_ids": ids, self.cache_name: own}
        if encoded is not None:
            arguments[self.cache_name] = EncoderDecoderCache(own, cross)
            arguments["encoder_outputs"] = BaseModelOutput(encoded)
        with contextlib.suppress(_Seen):
            (net or self._without_head)(**arguments, use_cache=True)
        return own, cross

    def _source_arguments(self, step: Any) -> dict[str, Any]:
        """Tells the network that its cross-attention has been cached."""
        layers = range(self.token_shape.layers)
        caches = EncoderDecoderCache(step, Cache(layers=[]))
        caches.is_updated = dict.fromkeys(layers, True)
        markers = (self.settings.source_marker,) * 2
        pairs = (step.source.gather(n) if self.gathers else markers for n in layers)
        caches.cross_attention_cache.layers = [
            types.SimpleNamespace(keys=keys.contiguous(), values=values.contiguous())
            for keys, values in pairs
        ]
        encoded = BaseModelOutput(self._encoded.expand(len(step.ids), -1, -1))
        arguments = {self.cache_name: caches, "encoder_outputs": encoded}
        if self.gathers:
            arguments["decoder_attention_mask"] = step.own.additive_mask(CAUSAL)
            if self.net.main_input_name == "input_ids":
                arguments["attention_mask"] = step.source.additive_mask(Reach())
        return arguments

    def _learn_positions(self) -> dict[nn.Module, torch.Tensor]:
        """A decoder that takes no positions is watched on one row as long as its context. It adds
        either a vector for each position, or in attention a bias for each distance."""
        if self._encoded is None:
            raise UnsupportedError("it takes no position_ids")
        modules, length = self.net.get_decoder().named_modules(), self.longest_row
        module = next((each for name, each in modules if name.endswith("embed_positions")), None)
        if module is None:
            with attending(bias_watcher(length, self.settings.biases)):
                self._fill_cache(self._encoded, length, copy_with(self._without_head, {}, True))
            return {}
        seen: dict[nn.Module, torch.Tensor] = {}

        def watch(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            seen[module] = forward(*args, **kwargs).reshape(length, 1, -1)
            raise _Seen

        watched = copy_with(self.net, {module: with_forward(module, watch)}, False)
        self._fill_cache(self._encoded, length, watched)
        return seen
