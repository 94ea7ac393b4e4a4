"""Steps a row with the network's own cache, as `generate()` does, where ours does not suit it."""

from typing import Any

import torch
from transformers import GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES

from .rows import Row


class OwnCache:
    """One row's state in the network's own form. It holds as many beams as the row may have.

    Args:
        first_tokens: So many tokens go in at once. Later ones go in one by one, as they first did.
    """

    def __init__(self, net: Any, row: Row, first_tokens: int) -> None:
        self._net, self._width = net, row.job.beams
        self._has_run = False
        ids = self._ids(row, first_tokens)
        given: dict[str, Any] = {"inputs": ids}
        if row.source is not None:
            dtype = net.dtype if row.source.is_floating_point() else None
            source = row.source.to(net.device, dtype).repeat_interleave(self._width, 0)
            given = {"inputs": source, "decoder_input_ids": ids}
            given["decoder_start_token_id"] = row.beams[0][0]
        if not given["inputs"].is_floating_point():
            given["attention_mask"] = torch.ones_like(given["inputs"])
        if net.generation_config.cache_implementation:
            given["cache_implementation"] = "dynamic"
        # `generate()` prepares all that this network needs, and hands it over in place of its loop.
        self._config, self._arguments = GenerationMixin.generate(
            net,
            **given,
            max_new_tokens=1,
            min_length=0,
            min_new_tokens=0,
            num_beams=1,
            num_return_sequences=1,
            stop_strings=None,
            custom_generate=_hand_over,
        )

    def logits(self, row: Row, end: int) -> torch.Tensor:
        """Computes the tokens before `end` that it does not hold, and gives each beam's logits."""
        net, arguments, ids = self._net, self._arguments, self._ids(row, end)
        if row.parents and self._has_run:
            self._reorder(torch.tensor(self._filled(row.parents), device=net.device))
        row.parents = None
        if self._has_run:
            new = 1 if arguments["use_cache"] else None
            inputs = net.prepare_inputs_for_generation(ids, next_sequence_length=new, **arguments)
            outputs = net(**inputs, return_dict=True)
        else:
            outputs = net._prefill(ids, self._config, arguments)
        self._has_run = True
        self._arguments = net._update_model_kwargs_for_generation(
            outputs, arguments, is_encoder_decoder=net.config.is_encoder_decoder
        )
        logits: torch.Tensor = outputs.logits[: len(row.beams), -1].float()
        return logits

    def size(self) -> int:
        """The bytes of all the tensors that it holds."""
        return _bytes_in(self._arguments, set())

    def _ids(self, row: Row, end: int) -> torch.Tensor:
        beams = self._filled([beam[:end] for beam in row.beams])
        return torch.tensor(beams, device=self._net.device)

    def _filled(self, beams: list[Any]) -> list[Any]:
        """The last beam stands in for those that have not branched yet, or have ended."""
        return beams + beams[-1:] * (self._width - len(beams))

    def _reorder(self, parents: torch.Tensor) -> None:
        for name in (each for each in ALL_CACHE_NAMES if self._arguments.get(each) is not None):
            if hasattr(self._net, "_reorder_cache"):
                self._arguments[name] = self._net._reorder_cache(self._arguments[name], parents)
            elif isinstance(cache := self._arguments[name], list):
                self._arguments[name] = [each[parents] for each in cache]
            else:
                cache.reorder_cache(parents)


def _hand_over(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> tuple[Any, dict[str, Any]]:
    return generation_config, model_kwargs


def _bytes_in(value: Any, seen: set[int]) -> int:
    if id(value) in seen or isinstance(value, torch.nn.Module | type):
        return 0
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        return value.nbytes
    parts = value if isinstance(value, dict | list | tuple) else getattr(value, "__dict__", ())
    return sum(
        _bytes_in(each, seen) for each in (parts.values() if isinstance(parts, dict) else parts)
    )
