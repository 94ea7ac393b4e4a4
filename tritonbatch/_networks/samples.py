"""Makes up an input for a network, to time it and to check its answers."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .comparing import is_close
from .tables import guessing

_TEXT_LENGTHS = (27, 14, 9, 9, 2)
_IMAGE_SIDES = (224, 32, 28, 64, 128, 256, 299, 384)
_SOUND_LENGTHS = (16000, 3000)
_INT8_LOSS = 25  # Rounded weights may change an answer so many times more than rounded inputs.


@dataclass
class Sample:
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)

    def run(self, net: nn.Module) -> Any:
        """The network gets copies, which it may change."""
        copy = self.changed(torch.clone)
        return net(*copy.args, **copy.kwargs)

    def changed(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "Sample":
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        return Sample(tuple(map(change, self.args)), kwargs)

    def like(self, net: nn.Module) -> "Sample":
        """The sample on the device, and in the type, that the network now has."""
        weight = next(net.parameters())
        return self.changed(lambda x: x.to(weight if x.is_floating_point() else weight.device))

    def repeated(self, count: int) -> "Sample":
        return self.changed(lambda each: torch.cat([each] * count))

    def first_row(self) -> "Sample":
        return self.changed(lambda each: each[:1])

    def agree(self, found: Any, expected: Any, precision: torch.dtype | None) -> bool:
        """Whether two outputs are equal but for rounding, and but for padded positions."""
        mask = self.kwargs.get("attention_mask")
        ours, theirs = (
            [each for each in tree_leaves(output) if isinstance(each, torch.Tensor)]
            for output in (found, expected)
        )
        if type(found) is not type(expected) or len(ours) != len(theirs):
            return False
        for one, other in zip(ours, theirs, strict=True):
            if mask is not None and one.shape[:2] == other.shape[:2] == mask.shape:
                one, other = one[mask.bool()], other[mask.bool()]
            rounding = (precision or other.dtype, 1 / _INT8_LOSS if precision == torch.int8 else 1)
            if other.is_floating_point() and not is_close(one, other, *rounding):
                return False
            # A lower precision may well change which of two near values is the greater.
            if not (other.is_floating_point() or precision or torch.equal(one, other)):
                return False
        return bool(ours)


def find_sample(net: nn.Module) -> tuple[Sample, Any] | None:
    """An input that the network accepts, with its output."""
    # The network may raise even when it is asked about its input.
    with contextlib.suppress(Exception), guessing(net):
        for sample in _guesses(net):
            with contextlib.suppress(Exception):  # The guess was wrong.
                output = sample.run(net)
                if sample.agree(output, output, None):
                    return sample, output
    return None


def _guesses(net: Any) -> Iterator[Sample]:
    """A Hugging Face network names its input. Any other is judged by its first layer."""
    first = next(
        (each for each in net.modules() if each._parameters.get("weight") is not None), None
    )
    if first is None:
        return
    weight, config = first.weight, getattr(net, "config", None)
    names = inspect.signature(net.forward).parameters
    random = torch.Generator().manual_seed(0)
    extra = {}
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in names:
        extra["decoder_input_ids"] = torch.ones(1, 3, dtype=torch.long, device=weight.device)

    table = next((each for each in net.modules() if isinstance(each, nn.Embedding)), None)
    main = getattr(net, "main_input_name", None)
    if table is not None and (
        main == "input_ids" if main else "input_ids" in names or table is first
    ):
        table = net.get_input_embeddings() if main else table
        count = len(table.weight)
        limit = getattr(config, "max_position_embeddings", None) or -1  # XLNet's "none" is -1.
        width = min(_TEXT_LENGTHS[0], limit) if limit > 0 else _TEXT_LENGTHS[0]
        shape = (len(_TEXT_LENGTHS), width)
        ids = torch.randint(count // 4, max(count * 3 // 4, 1), shape, generator=random)
        ids, mask = (
            ids.to(weight.device),
            torch.arange(width) < torch.tensor(_TEXT_LENGTHS)[:, None],
        )
        if {"input_ids", "attention_mask"} <= names.keys():
            pad = getattr(config, "pad_token_id", None)  # Some heads find a row's end by this id.
            ids = (
                ids.where(mask.to(ids.device), pad)
                if isinstance(pad, int) and 0 <= pad < count
                else ids
            )
            extra = {name: each.repeat(len(ids), 1) for name, each in extra.items()}
            yield Sample((), {"input_ids": ids, "attention_mask": mask.to(ids), **extra})
        yield Sample((ids,))
        return

    # One row takes an encoder-decoder long enough. For any other, a second shows more faults.
    rows = 1 if extra else 2
    for dims in _input_shapes(net, first, config):
        values = torch.randn(rows, *dims, generator=random).to(weight)
        yield Sample((), {main: values, **extra}) if main else Sample((values,))


def _input_shapes(net: nn.Module, first: Any, config: Any) -> Iterator[tuple[int, ...]]:
    layers = (each for each in net.modules() if isinstance(each, nn.Conv1d | nn.Conv2d | nn.Linear))
    layer = next(layers, first)
    if isinstance(layer, nn.Conv2d):
        stated = getattr(getattr(config, "encoder", config), "image_size", None)
        for side in itertools.chain([stated] if stated else [], _IMAGE_SIDES):
            yield (layer.in_channels, *(side if isinstance(side, list | tuple) else (side, side)))
    elif isinstance(layer, nn.Conv1d):
        # Whisper takes exactly twice as many frames as it has positions.
        stated = getattr(config, "max_source_positions", None)
        for length in [2 * stated] if stated else _SOUND_LENGTHS:
            yield (layer.in_channels, length)
            yield from [(length,)] * (layer.in_channels == 1)
    elif isinstance(layer, nn.Linear):
        yield (8, layer.in_features)
        yield (layer.in_features,)
