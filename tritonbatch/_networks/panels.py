"""FP32 weights whose low 16 bits are all zero, kept without those zeros. See csrc/panels.hpp."""

from typing import Any

import numpy as np
import torch

from .. import _layers

_OUTPUTS = 32  # In one panel.


def has_zero_halves(weight: torch.Tensor) -> bool:
    """It holds for a network that was saved in BF16, and loaded in FP32."""
    if not (weight.is_cpu and weight.dtype == torch.float32):
        return False
    bits = weight.detach().numpy().view(np.uint32)
    return not np.bitwise_or.reduce(bits, axis=None) & 0xFFFF


def to_panels(weight: torch.Tensor) -> torch.Tensor:
    """Takes `[outputs, inputs]`."""
    halves = torch.nn.functional.pad(weight.bfloat16(), (0, 0, 0, -len(weight) % _OUTPUTS))
    pairs = halves.reshape(-1, 2, _OUTPUTS // 2, weight.shape[1]).permute(0, 3, 2, 1)
    return pairs.contiguous().view(torch.int32)[..., 0]


def by_panels(values: torch.Tensor, panels: torch.Tensor, bias: Any, outputs: int) -> torch.Tensor:
    if values.shape[-1] != panels.shape[1]:
        raise RuntimeError(f"a linear layer got {values.shape[-1]} inputs, not {panels.shape[1]}")
    result = values.new_empty(*values.shape[:-1], outputs)
    bias = None if bias is None else bias.numpy()
    threads = torch.get_num_threads()
    _layers.multiply_panels(values.numpy(), panels.numpy(), bias, result.numpy(), threads)
    return result
