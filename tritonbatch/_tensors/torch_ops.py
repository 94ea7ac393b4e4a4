"""Padding and cutting in plain torch operations, for data that the kernels cannot reach."""

from collections.abc import Sequence
from typing import Any

import torch

from .._spec.fields import InputField
from .._spec.options import round_up
from .arrays import from_storage


def _window(sizes: Sequence[int], padded: Sequence[int], left: bool) -> list[slice]:
    pairs = zip(sizes, padded, strict=True)
    return [slice(whole - size, whole) if left else slice(size) for size, whole in pairs]


def pad(parts: Sequence[torch.Tensor], field: InputField, device: torch.device) -> torch.Tensor:
    """What the kernel makes of one input's tensors, without the mask and the lengths."""
    if field.declared.packed:
        return torch.cat([part.flatten(0, 1).to(device) for part in parts])
    dims = list(field.dims)
    for axis in field.axes:
        dims[axis - 1] = round_up(max(part.shape[axis] for part in parts), field.allowed)
    rows = [len(part) for part in parts]
    value = torch.as_tensor(from_storage(field.pad, field.dtype))
    result = torch.empty((sum(rows), *dims), dtype=value.dtype, device=device).fill_(value[0])
    for place, part in zip(result.split(rows), parts, strict=True):
        window = _window(part.shape[1:], dims, field.declared.side == "left")
        place[(slice(None), *window)].copy_(part)
    return result


def cut(
    tensor: torch.Tensor,
    shapes: list[list[int]],
    left: bool,
    flat: bool,
    wanted: Sequence[bool] | None,
) -> list[Any]:
    """What the kernel's `split` makes of an array. Every part is a dense copy."""
    counts = [shape[0] * shape[1] if flat else shape[0] for shape in shapes]
    parts: list[Any] = [None] * len(shapes)
    for index, (rows, shape) in enumerate(zip(tensor.split(counts), shapes, strict=True)):
        if wanted is None or wanted[index]:
            window = _window(shape[1 + flat :], tensor.shape[1:], left)
            part = rows[(slice(None), *window)].clone(memory_format=torch.contiguous_format)
            parts[index] = part.view(shape)
    return parts
