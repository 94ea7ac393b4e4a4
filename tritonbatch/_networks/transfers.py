"""Moves several small arrays between the host and a device in one copy."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_ALIGNMENT = 16


def upload(device: torch.device, *arrays: Any) -> list[torch.Tensor]:
    """The host does not wait for the device. The driver has read the arrays when this returns, so
    no pinned memory is needed, which torch could not free if the context died."""
    if device.type == "cpu":
        return [torch.from_numpy(each) for each in arrays]
    return views_of(joined(arrays).to(device, non_blocking=True), arrays)


def joined(arrays: Sequence[Any]) -> torch.Tensor:
    """The bytes of all the arrays, on the host."""
    *starts, size = _starts(arrays)
    buffer = np.empty(size, np.uint8)
    for start, each in zip(starts, arrays, strict=True):
        buffer[start : start + each.nbytes] = each.ravel().view(np.uint8)
    return torch.from_numpy(buffer)


def views_of(buffer: torch.Tensor, arrays: Sequence[Any]) -> list[torch.Tensor]:
    """A tensor like each array, within a copy of what `joined` has made of them."""
    return [
        buffer[start : start + each.nbytes].view(torch.from_numpy(each).dtype).view(each.shape)
        for start, each in zip(_starts(arrays), arrays, strict=False)
    ]


def download(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """NumPy arrays of the tensors. Those on a device come in one type, with one wait."""
    resident = [each for each in tensors if not each.is_cpu]
    parts: Any = iter(())
    if resident:
        flat = [each.reshape(-1) for each in resident]
        values = (torch.cat(flat) if flat[1:] else flat[0]).cpu()
        parts = iter(values.split([len(each) for each in flat]))
    hosted = (each if each.is_cpu else next(parts).view(each.shape) for each in tensors)
    return [each.numpy() for each in hosted]


def _starts(arrays: Sequence[Any]) -> list[int]:
    sizes = (each.nbytes + -each.nbytes % _ALIGNMENT for each in arrays)
    return list(itertools.accumulate(sizes, initial=0))
