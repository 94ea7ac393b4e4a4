"""Moves the tokens of one call between a padded batch and rows laid end to end."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..transfers import upload

# glibc takes a block of this size straight from the system, which supplies zeroed pages on demand.
_LAZY_ZEROS_BYTES = 32 << 20
_CALL_TOKENS = 256  # On a CPU, one more call costs about as much as this much padding.


class Group(NamedTuple):
    """Rows of one length, which are neighbours once they are packed."""

    rows: int
    length: int


class Packing:
    """Where the real tokens of a right-padded batch lie when they are packed, longest row first.

    A padded tensor is `[rows, width, ...]`, and a packed one is `[1, tokens, ...]`.
    """

    def __init__(self, lengths: NDArray[Any], width: int, device: torch.device) -> None:
        self.rows, self.width, self.device = len(lengths), width, device
        self.tokens = int(lengths.sum())
        self.order = np.argsort(-lengths, kind="stable")[: np.count_nonzero(lengths)]
        self.lengths = lengths[self.order]
        self.longest = int(self.lengths[0])
        self.groups = [
            Group(len(list(same)), length)
            for length, same in itertools.groupby(self.lengths.tolist())
        ]
        starts = self.lengths.cumsum() - self.lengths
        columns = np.arange(self.tokens) - starts.repeat(self.lengths)
        places = self.order.repeat(self.lengths) * width + columns
        real = np.arange(self.longest) < lengths[:, None]
        offsets = np.append(starts, self.tokens).astype(np.int32)
        # For each packed token, these hold its column and its index in the flattened padded batch.
        # The offsets say where each packed row starts, and end with the number of tokens.
        self.columns, self.places, self.real, self.offsets = upload(
            device, columns, places, real, offsets
        )

    def is_padded(self, tensor: torch.Tensor) -> bool:
        """Whether the tensor has a value for each position, or one row of them for all rows."""
        return tensor.shape[:2] in ((self.rows, self.width), (1, self.width))

    def are_vectors(self, values: Sequence[Any]) -> bool:
        """Whether there are values, and each is a padded tensor with a vector for each position."""
        return bool(values) and all(
            isinstance(each, torch.Tensor) and each.shape[:-1] == (self.rows, self.width)
            for each in values
        )

    def is_packed(self, tensor: torch.Tensor) -> bool:
        return tensor.shape[:2] == (1, self.tokens)

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        if len(padded) == 1:
            return padded.index_select(1, self.columns)
        return padded.flatten(0, 1).index_select(0, self.places)[None]

    def unpack(self, packed: torch.Tensor) -> torch.Tensor:
        padded = self.padded_zeros(packed)
        padded.flatten(0, 1).index_copy_(0, self.places, packed[0])
        return padded

    def padded_zeros(self, like: torch.Tensor) -> torch.Tensor:
        return zeros(like, (self.rows, self.width))


def zeros(like: torch.Tensor, axes: tuple[int, ...]) -> torch.Tensor:
    """A tensor like another, but for the sizes of its first axes."""
    shape = (*axes, *like.shape[len(axes) :])
    size = math.prod(shape) * like.element_size()
    if like.is_cpu and size >= _LAZY_ZEROS_BYTES and not like.requires_grad:
        # Unlike torch, NumPy does not write its zeros. The padding of a language model's logits,
        # which can be gigabytes, then takes neither time nor memory.
        return torch.from_numpy(np.zeros(size, np.uint8)).view(like.dtype).view(shape)
    return like.new_zeros(shape)


def similar_lengths(lengths: list[int]) -> list[slice]:
    """Divides rows, longest first, wherever a further call would save enough padding."""
    starts = [0]
    for index, length in enumerate(lengths):
        if (lengths[starts[-1]] - length) * (len(lengths) - index) > _CALL_TOKENS:
            starts.append(index)
    return list(itertools.starmap(slice, itertools.pairwise([*starts, len(lengths)])))


class Alignment:
    """Moves each row's real tokens to its start, and the results back to where the tokens were.

    The network then numbers the positions, and its head finds the first or the last token, exactly
    as it does for a row alone. That holds for every architecture, with no knowledge of any.
    """

    def __init__(self, hosted_mask: NDArray[Any], mask: torch.Tensor) -> None:
        real = hosted_mask != 0
        self.lengths, self.mask = real.sum(1), mask
        aligned = np.arange(real.shape[1]) < self.lengths[:, None]
        self.moved_rows = np.flatnonzero((real != aligned).any(1)).tolist()
        if (hosted_mask != aligned).any():
            sources = np.argsort(~real, axis=1, kind="stable")
            aligned_mask, self._sources = upload(mask.device, aligned, sources)
            self.mask = aligned_mask.to(mask.dtype)

    def align(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.moved_rows:
            return tensor
        rows = torch.arange(len(self._sources), device=self._sources.device)[:, None]
        return tensor.expand(len(rows), *tensor.shape[1:])[rows, self._sources]

    def restore(self, tensor: torch.Tensor) -> torch.Tensor:
        """Works in place and row by row, so that large logits are never held twice."""
        if tensor.requires_grad:
            tensor = tensor.clone()
        for row in self.moved_rows:
            length = int(self.lengths[row])
            values = tensor[row, :length].clone()
            tensor[row, :length] = 0
            tensor[row].index_copy_(0, self._sources[row, :length], values)
        return tensor
