"""torch's kernels for attention over rows of different lengths in one call, on a GPU.

Which of them exist, and for which types and sizes, depends on the release of torch and on the
card. Each is therefore tried on a small case, and used only if it gives the right answer.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..native.programs import Reach

_FULL, _CAUSAL = Reach(), Reach(after=0)

# A kernel takes the query, key and value as `[tokens, heads, size]`, then the rows' offsets, the
# longest row's length, the window and the scale.
Kernel = Callable[..., torch.Tensor]


def _flash(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    longest: int,
    window: Reach,
    scale: float | None,
) -> Any:
    from torch.nn.attention.varlen import varlen_attn

    return varlen_attn(
        query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=window[:2]
    )


def _memory_efficient(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    offsets: torch.Tensor,
    longest: int,
    window: Reach,
    scale: float | None,
) -> Any:
    """The kernel behind torch's nested tensors. It also takes FP32, but no sliding window."""
    causal = {_FULL: 0, _CAUSAL: 1}[window]
    parts = (query[None], key[None], value[None])
    mixed, *_ = torch.ops.aten._efficient_attention_forward(
        *parts, None, offsets, offsets, longest, longest, 0.0, causal, scale=scale
    )
    return mixed[0]


def launches_are_costly(device: torch.device) -> bool:
    return device.type != "cpu"


def autocast_type(device: torch.device) -> torch.dtype | None:
    """The type to which autocast now lowers matrix products on the device, if it is on."""
    if not torch._C._is_any_autocast_enabled():
        return None
    empty = torch.empty(0, 0, device=device)
    lowered = (empty @ empty).dtype
    return None if lowered == empty.dtype else lowered


def for_ragged_shapes(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Keeps torch from cuDNN's attention, which takes long to plan for each new shape."""
    if not launches_are_costly(device):
        return contextlib.nullcontext()
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(backends)


def find_kernel(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: Reach
) -> Kernel | None:
    """A kernel that suits these `[1, heads, tokens, size]` tensors, if there is one."""
    alike = all(each.dtype == query.dtype and each.shape == query.shape for each in (key, value))
    needs_gradients = any(each.requires_grad for each in (query, key, value))
    if not query.is_cuda or not alike or needs_gradients:
        return None
    return _working_kernel(query.device, query.dtype, query.shape[-1], window)


@functools.cache
def _working_kernel(
    device: torch.device, dtype: torch.dtype, size: int, window: Reach
) -> Kernel | None:
    lengths = [max(window) + 9, 5, 1]  # The first row is longer than the window.
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)
    random = torch.Generator().manual_seed(0)
    parts = torch.randn(3, sum(lengths), 2, size, generator=random).to(device, dtype)
    scale = 0.7 * size**-0.5

    rows = []
    for row in parts.float().split(lengths, 1):
        length = row.shape[1]
        before, after = (length if reach < 0 else reach for reach in window[:2])
        band = torch.ones(length, length, dtype=torch.bool, device=device).triu(-before).tril(after)
        query, key, value = row.transpose(1, 2)[:, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(
            query, key, value, band, scale=scale
        )
        rows.append(mixed[0].transpose(0, 1))
    expected = torch.cat(rows).float()

    for kernel in (_flash, _memory_efficient):
        try:
            found = kernel(parts[0], parts[1], parts[2], offsets, lengths[0], window, scale)
            if torch.allclose(found.float(), expected, rtol=0.02, atol=0.02):
                return kernel
        except Exception:  # Each release of torch has its own way to refuse a case.
            continue
    return None
