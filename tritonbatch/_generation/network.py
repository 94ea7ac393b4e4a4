"""Runs one step of a Hugging Face network, on a copy of it that uses our cache and positions."""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from .._networks.copies import is_opaque, shallow_copy, with_forward
from .._networks.unpad.packing import UnsupportedError
from .attention import IMPLEMENTATION, BiasWatcher, Run, Step, active, places_of


class _Seen(Exception):
    """Ends a call that was made only to see a value on its way."""


def _copy_with(net: Any, replaced: dict[nn.Module, nn.Module], implementation: str | None) -> Any:
    """A copy with some modules replaced, and with another attention function if one is named."""

    def copy_of(module: Any) -> Any:
        if module in replaced or module is None or (module is not net and is_opaque(module)):
            return replaced.get(module, module)
        made = shallow_copy(module)
        vars(made)["_modules"] = {name: copy_of(each) for name, each in module._modules.items()}
        if implementation and hasattr(vars(made).get("config"), "_attn_implementation"):
            made.config = _config_with(made.config, implementation)
        return made

    made = copy_of(net)
    vars(made).pop("forward", None)
    return made


def _config_with(config: Any, implementation: str) -> Any:
    """A network may read its masks' settings from a config within its own, as Gemma 3 does."""
    made = copy.copy(config)
    made._attn_implementation_internal = implementation
    for name in made.sub_configs:
        if hasattr(inner := getattr(made, name, None), "_attn_implementation"):
            setattr(made, name, _config_with(inner, implementation))
    return made


def _end_call(*_: Any) -> None:
    raise _Seen


class SteppedNetwork:
    """
    Args:
        source: Any valid input for the encoder, if the network has one.
        context: The most positions in the decoder.
        gathers: Whether the network keeps its own attention. Each row then adds one token a step.
    """

    def __init__(self, net: Any, source: torch.Tensor | None, context: int, gathers: bool) -> None:
        self.net, self.gathers = net, gathers
        parameters = inspect.signature(net.forward).parameters
        self.cache_name = "cache" if "cache" in parameters else "past_key_values"
        head = net.get_output_embeddings()
        self._without_head = _copy_with(net, {head: with_forward(head, _end_call)}, None)
        replaced = {head: with_forward(head, lambda f, hidden: f(hidden[active.step.last_tokens]))}
        self._encoded: Any = None if source is None else self._encode(source)[:, :1]
        self._prefix = "" if source is None else "decoder_"
        self._takes_positions = f"{self._prefix}position_ids" in parameters
        self._biases: list[torch.Tensor] = []
        if not self._takes_positions:
            replaced |= self._learn_positions(context)
        self._copy = _copy_with(net, replaced, None if gathers else IMPLEMENTATION)

        keys = [each.keys for each in self._fill_cache(self._encoded, 1)[0].layers]
        if len({each.shape for each in keys}) != 1:
            raise UnsupportedError("its layers keep keys of different shapes")
        self.token_shape = (len(keys), 2, keys[0].shape[1], keys[0].shape[3])
        self.dtype = keys[0].dtype

    def step(self, pool: torch.Tensor, runs: list[Run], wanted: list[bool]) -> torch.Tensor:
        """The logits after the last token of each run that is `wanted`."""
        step = Step(pool, runs, self._biases, self.gathers)
        ends = torch.tensor([len(run.tokens) for run in runs]).cumsum(0) - 1
        step.last_tokens = ends[wanted].to(pool.device)
        ids = torch.tensor([[token] for run in runs for token in run.tokens], device=pool.device)
        arguments: dict[str, Any] = {f"{self._prefix}input_ids": ids, self.cache_name: step}
        if self._takes_positions:
            arguments[f"{self._prefix}position_ids"] = step.positions[:, None]
        if step.source:
            arguments |= self._source_arguments(step, len(pool), len(ids))
        before, active.step = active.step, step
        try:
            logits: torch.Tensor = self._copy(**arguments, use_cache=True, return_dict=True).logits
        finally:
            active.step = before
        return logits[:, 0].float()

    def source_keys(self, source: torch.Tensor) -> torch.Tensor:
        """Runs the encoder. Returns `[layers, 2, positions, heads, size]` for cross-attention."""
        layers = self._fill_cache(self._encode(source), 1)[1].layers
        return torch.stack([torch.cat([each.keys, each.values]) for each in layers]).transpose(2, 3)

    def write(self, pool: torch.Tensor, blocks: list[int], keys: torch.Tensor) -> None:
        places = torch.from_numpy(places_of([blocks], keys.shape[2])[0])
        pool.index_copy_(2, places.to(pool.device), keys)

    def _encode(self, source: torch.Tensor) -> torch.Tensor:
        dtype = self.net.dtype if source.is_floating_point() else None
        encoded: torch.Tensor = self.net.get_encoder()(source.to(self.net.device, dtype))[0]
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

    def _source_arguments(self, step: Step, layers: int, tokens: int) -> dict[str, Any]:
        """Tells the network that its cross-attention has been cached."""
        assert step.source and self._encoded is not None
        caches = EncoderDecoderCache(step, Cache(layers=[]))
        caches.is_updated = dict.fromkeys(range(layers), True)
        markers = (step.source_marker, step.source_marker)
        pairs = (
            step.source.gather(n).contiguous() if self.gathers else markers for n in range(layers)
        )
        filled: Any = [types.SimpleNamespace(keys=keys, values=values) for keys, values in pairs]
        caches.cross_attention_cache.layers = filled
        encoded = BaseModelOutput(self._encoded.expand(tokens, -1, -1))
        arguments = {self.cache_name: caches, "encoder_outputs": encoded}
        if self.gathers:
            arguments["decoder_attention_mask"] = step.view(None).additive_mask()
            if self.net.main_input_name == "input_ids":
                arguments["attention_mask"] = step.source.additive_mask()
        return arguments

    def _learn_positions(self, context: int) -> dict[nn.Module, nn.Module]:
        """A decoder that takes no positions is watched on one row as long as its context. It adds
        either a vector for each position, or in attention a bias for each distance."""
        if self._encoded is None:
            raise UnsupportedError("it takes no position_ids")
        modules = self.net.get_decoder().named_modules()
        module = next((each for name, each in modules if name.endswith("embed_positions")), None)
        seen: list[torch.Tensor] = []
        if module is None:
            watcher = active.step = BiasWatcher(context)
            watched = _copy_with(self._without_head, {}, IMPLEMENTATION)
            self._fill_cache(self._encoded, context, watched)
            self._biases, active.step = watcher.biases, None
            return {}

        def watch(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            seen.append(forward(*args, **kwargs).reshape(context, 1, -1))
            raise _Seen

        watched = _copy_with(self.net, {module: with_forward(module, watch)}, None)
        self._fill_cache(self._encoded, context, watched)
        return {module: with_forward(module, lambda *_, **__: seen[0][active.step.positions])}
