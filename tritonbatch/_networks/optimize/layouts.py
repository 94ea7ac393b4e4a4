"""Moves images between the usual layout and channels-last."""

import torch
from torch.nn import functional


def to_channels_last(images: torch.Tensor) -> torch.Tensor:
    if images.ndim != 4 or images.is_contiguous(memory_format=torch.channels_last):
        return images
    if not (images.is_contiguous() and _suits_shuffle(images)):
        return images.contiguous(memory_format=torch.channels_last)
    count, channels, height, width = images.shape
    return _transposed(images.flatten(2)).view(count, height, width, channels).permute(0, 3, 1, 2)


def to_usual_layout(images: torch.Tensor) -> torch.Tensor:
    is_channels_last = images.ndim == 4 and images.is_contiguous(memory_format=torch.channels_last)
    if images.is_contiguous() or not (is_channels_last and _suits_shuffle(images)):
        return images.contiguous()
    return _transposed(images.permute(0, 2, 3, 1).flatten(1, 2)).view(images.shape)


def _suits_shuffle(images: torch.Tensor) -> bool:
    return images.is_cpu and images.dtype == torch.float32 and not torch.compiler.is_compiling()


def _transposed(matrices: torch.Tensor) -> torch.Tensor:
    """The values of each matrix, column by column. A shuffle of one pixel's channels is a transpose
    with vector instructions, which takes a fifth of the time of `contiguous`."""
    count, rows, columns = matrices.shape
    size = rows * columns
    pixels = matrices.as_strided((count, size, 1, 1), (size, 1, size, size))
    shuffled: torch.Tensor = functional.channel_shuffle(pixels, rows)
    return shuffled
