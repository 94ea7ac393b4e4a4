"""The library's own matrix product, and the layout of its weights. See csrc/layers/panels.hpp."""

from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from ... import _layers

_OUTPUTS, _HALF_SIZE_OUTPUTS = 64, 32  # In one panel.
_ROWS_AT_ONCE = 256


def suits_panels(weight: torch.Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32


def is_exact_in_bf16(weight: torch.Tensor) -> bool:
    """It holds for a network that was saved in BF16, and loaded in FP32."""
    if not suits_panels(weight):
        return False
    bits = weight.detach().view(torch.int32)  # NumPy's view would count as a write to the weight.
    return not any((each & 0xFFFF).any() for each in bits.split(_ROWS_AT_ONCE))


def to_panels(weight: torch.Tensor, lanes: int = 16) -> torch.Tensor:
    """Takes `[outputs, inputs]`, or `[groups, outputs, inputs]`.

    The layout holds only for this processor, and for a product with the same limit on `lanes`.
    """
    is_half = is_exact_in_bf16(weight)
    outputs, inputs = _HALF_SIZE_OUTPUTS if is_half else _OUTPUTS, weight.shape[-1]
    weight = torch.nn.functional.pad(weight, (0, 0, 0, -weight.shape[-2] % outputs))
    if not is_half:
        strips = weight.reshape(-1, _layers.strip_words(lanes), inputs).mT.contiguous()
        return strips.view(-1, inputs, outputs)
    pairs = weight.bfloat16().reshape(-1, 2, outputs // 2, inputs).permute(0, 3, 2, 1)
    return pairs.contiguous().view(torch.float32)[..., 0]


def lend(tensor: torch.Tensor) -> object:
    """The tensor's values, or a dense copy of them, for a kernel to read."""
    return to_dlpack(tensor.resolve_neg().contiguous())


def by_panels(
    values: torch.Tensor,
    panels: torch.Tensor,
    bias: Any,
    outputs: int,
    activation: str = "",
    shortcut: Any = None,
    groups: int = 1,
) -> torch.Tensor:
    if values.shape[-1] != panels.shape[1]:
        raise RuntimeError(f"a linear layer got {values.shape[-1]} inputs, not {panels.shape[1]}")
    result = values.new_empty(*values.shape[:-1], outputs)
    _layers.multiply_panels(
        lend(values),
        to_dlpack(panels),
        None if bias is None else lend(bias),
        None if shortcut is None else lend(shortcut),
        to_dlpack(result),
        activation,
        groups,
        torch.get_num_threads(),
    )
    return result
