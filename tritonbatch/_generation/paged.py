"""The paged key-value cache as a tensor, and the tokens that a step adds to it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from .._networks.native.programs import Layout, Span
from .._networks.transfers import upload


class Run(NamedTuple):
    """The tokens that one row adds in a step."""

    tokens: list[int]
    first: int  # The position of the first of them.
    blocks: list[int]
    source_blocks: list[int]  # They hold the keys and values of the encoder's output.
    source_length: int

    @property
    def end(self) -> int:
        return self.first + len(self.tokens)


class TokenShape(NamedTuple):
    """What the cache keeps for one token, besides the pair of a key and a value."""

    layers: int
    heads: int
    size: int
    dtype: torch.dtype
    device: torch.device

    @property
    def bytes(self) -> int:
        return 2 * self.layers * self.heads * self.size * self.dtype.itemsize


def suits_host_kernels(shape: TokenShape) -> bool:
    return shape.device.type == "cpu" and shape.dtype == torch.float32


class PagedCache:
    """On the CPU, its pages take no memory until they are written.

    Attributes:
        tensor: `[layers, 2, blocks, values]`, in the order that its attention kernel reads best.
        keys: A view of it as `[layers, blocks, tokens, heads, size]`, as are the `values`.
    """

    def __init__(self, shape: TokenShape, blocks: int, block_size: int) -> None:
        layers, heads, size, dtype, device = shape
        self.block_size, self.uses_host_kernels = block_size, suits_host_kernels(shape)
        self.tensor = torch.empty(
            layers, 2, blocks, block_size * heads * size, dtype=dtype, device=device
        )
        keys, values = self.tensor.unbind(1)
        if self.uses_host_kernels:
            self.keys = keys.unflatten(2, (heads, size, block_size)).movedim(4, 2)
            self.values = values.unflatten(2, (heads, block_size, size)).movedim(3, 2)
        else:
            self.keys = keys.unflatten(2, (block_size, heads, size))
            self.values = values.unflatten(2, (block_size, heads, size))

    def write(self, block_table: list[int], keys: torch.Tensor, values: torch.Tensor) -> None:
        """Stores a row's first tokens, which come as `[layers, tokens, heads, size]`."""
        numbers, offsets = np.divmod(np.arange(keys.shape[1]), self.block_size)
        blocks, slots = upload(keys.device, np.array(block_table)[numbers], offsets)
        self.keys[:, blocks, slots], self.values[:, blocks, slots] = keys, values

    @torch.inference_mode()
    def copy_block(self, source: int, target: int) -> None:
        self.tensor[:, :, target] = self.tensor[:, :, source]

    def layout(self, runs: Sequence[Run], biases: Sequence[torch.Tensor]) -> Layout:
        """The step as the library's own kernels take it."""
        own = [Span(len(run.tokens), run.first, run.end, run.blocks) for run in runs]
        sourced = runs if runs[0].source_length else ()
        source = [Span(len(r.tokens), 0, r.source_length, r.source_blocks) for r in sourced]
        return Layout(own, source, self.tensor, biases)
