"""A matrix's weights, packed in the order in which the kernels read them. See
csrc/layers/jobs.hpp."""

import contextlib
import enum
import mmap
import threading
import weakref
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ... import _layers

_STRIP, _MOST_STRIPS_AT_ONCE = 16, 4
_VALUES_AT_ONCE = 1 << 18  # So many stay in the processor's cache while they are packed.
_ARENA_BYTES = 32 << 20
_HEADER = 3 * _STRIP


class Format(enum.IntEnum):
    FP32 = 0
    BF16 = 1  # Every product and sum is in FP32.
    BF16_ONLY = 2  # The inputs are rounded too.
    INT8 = 3


_WEIGHT_TYPES = (torch.float32, torch.bfloat16, torch.bfloat16, torch.int8)


class Panels(NamedTuple):
    """`strips` has a row for each 16 outputs: their biases, scales, centres and weights."""

    strips: torch.Tensor
    format: int
    inputs: int
    outputs: int


def format_for(weight: torch.Tensor, precision: torch.dtype | None) -> Format:
    """Most language models are saved in BF16, so half the bytes often hold their weights
    exactly."""
    if weight.shape[-1] % 2:  # The narrow formats keep the inputs in pairs.
        return Format.FP32
    if precision == torch.int8:
        return Format.INT8
    if precision == torch.bfloat16:
        return Format.BF16_ONLY if _layers.HAS_FAST_BF16_DOTS else Format.BF16
    parts = weight.detach().split(max(_VALUES_AT_ONCE // weight.shape[-1], 1))
    # BF16 is the upper half of FP32's bits.
    uses_lower_half = any((each.float().view(torch.int32) & 0xFFFF).max() for each in parts)
    return Format.FP32 if uses_lower_half else Format.BF16


def packed_bytes(weight: torch.Tensor, format: int) -> int:
    return weight.numel() * _WEIGHT_TYPES[format].itemsize


def pack(weight: torch.Tensor, bias: torch.Tensor | None, format: Format) -> Panels:
    """Takes `[outputs, inputs]`."""
    (outputs, inputs), kind = weight.shape, _WEIGHT_TYPES[format]
    count = -(-outputs // (_STRIP * _MOST_STRIPS_AT_ONCE)) * _MOST_STRIPS_AT_ONCE
    strips = _arena.zeros(count, _HEADER + inputs * _STRIP * kind.itemsize // 4)
    panels = Panels(strips, int(format), inputs, outputs)
    biases, scales, centres, words = _parts(panels)
    if bias is not None:
        biases.copy_(functional.pad(bias.detach(), (0, biases.numel() - outputs)).view(count, -1))
    scales.fill_(1)
    step = max(_VALUES_AT_ONCE // (_STRIP * inputs), 1)
    for number, rows in enumerate(weight.detach().split(step * _STRIP)):
        if missing := -len(rows) % _STRIP:
            rows = functional.pad(rows, (0, 0, 0, missing))
        rows = rows.reshape(-1, _STRIP, inputs)
        place = slice(number * step, number * step + len(rows))
        if format == Format.INT8:
            rows, scales[place], centres[place] = _as_integers(rows.float())
        words[place] = rows.to(kind).contiguous().view(words.dtype).mT
    return panels


def _as_integers(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Spreads each output's weights from -128 to 127, and returns its scale and its centre too. A
    weight that is not finite makes those so, and then every result of that output."""
    lowest, highest = rows.amin(2, True), rows.amax(2, True)
    scales = ((highest - lowest) / 255).clamp_(min=torch.finfo(torch.float32).tiny)
    integers = (rows - lowest).div_(scales).round_().sub_(128)
    return integers, scales[..., 0], (lowest + 128 * scales)[..., 0]


def unpack(panels: Panels) -> torch.Tensor:
    """The weights that the kernels multiply with, as `[outputs, inputs]` in FP32."""
    _, scales, centres, words = _parts(panels)
    rows = words.mT.contiguous().view(_WEIGHT_TYPES[panels.format]).float()
    if panels.format == Format.INT8:
        rows = rows * scales[..., None] + centres[..., None]
    return rows.flatten(0, 1)[: panels.outputs].clone()


def _parts(panels: Panels) -> tuple[torch.Tensor, ...]:
    """Views of the header's parts, and of the words, which each hold one weight or a pair."""
    header, rest = panels.strips.tensor_split([_HEADER], 1)
    words = rest.view(torch.int16 if panels.format == Format.INT8 else torch.int32)
    return *header.split(_STRIP, 1), words.unflatten(1, (-1, _STRIP))


class _Arena:
    """Lays small matrices side by side, so that they too lie in huge pages. A step reads all the
    weights once, and with small pages it would wait for the address of each."""

    def __init__(self) -> None:
        self._lock, self._used = threading.Lock(), 0
        self._memory: Any = lambda: None  # The tensors alone keep it alive.

    def zeros(self, rows: int, floats: int) -> torch.Tensor:
        count = rows * floats
        with self._lock:
            memory = self._memory()
            if memory is None or self._used + 4 * count > len(memory):
                memory = mmap.mmap(-1, max(4 * count, _ARENA_BYTES), mmap.MAP_PRIVATE)
                with contextlib.suppress(OSError):  # The system has no huge pages.
                    memory.madvise(mmap.MADV_HUGEPAGE)
                self._memory, self._used = weakref.ref(memory), 0
            offset, self._used = self._used, self._used + 4 * count
        return torch.frombuffer(memory, dtype=torch.float32, count=count, offset=offset).view(
            rows, -1
        )


_arena = _Arena()
