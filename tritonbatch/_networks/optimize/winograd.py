"""3x3 convolutions with a quarter of the products. See also csrc/layers/winograd.hpp."""

import math
from typing import Any

import torch
from torch.utils.dlpack import to_dlpack

from ... import _layers
from ..native import panels
from ..native.programs import Program, lend, product_program

# It turns three weights into six, and is applied along each of a filter's two axes.
_WEIGHT_TRANSFORM = ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 24))
_TRANSFORM_SCALE = 24
_TILES_AT_ONCE = 128  # Many enough for an efficient product, and few enough to stay in the cache.
_CHANNELS = range(32, 257, 16)  # With more, reading four times the weights costs what is saved.


def suits(layer: Any) -> bool:
    geometry = (layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups)
    has_channels = layer.in_channels in _CHANNELS and layer.out_channels in _CHANNELS
    return geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1) and has_channels


def pack(weight: torch.Tensor) -> Program:
    transform = torch.tensor(_WEIGHT_TRANSFORM, dtype=torch.float64) / _TRANSFORM_SCALE
    tiles = torch.einsum("ay,bx,oiyx->aboi", transform, transform, weight.double()).float()
    matrices = tiles.flatten(0, 1)
    return product_program([panels.pack(each, None, panels.Format.FP32) for each in matrices])


def convolve(images: torch.Tensor, packed: Program, bias: torch.Tensor, relu: bool) -> torch.Tensor:
    """Takes and returns channels-last images."""
    count, channels, height, width = images.shape
    threads, tiles_each = torch.get_num_threads(), math.ceil(height / 4) * math.ceil(width / 4)
    step = math.ceil(_TILES_AT_ONCE * threads / tiles_each)
    result = images.new_empty(count, height, width, len(bias))
    sources = images.permute(0, 2, 3, 1).split(step)
    for source, target in zip(sources, result.split(step), strict=True):
        tiles = images.new_empty(len(source) * tiles_each, 36 * channels)
        _layers.to_tiles(lend(source), to_dlpack(tiles), threads)
        tiles = packed.run([tiles])
        floor = 0.0 if relu else -math.inf
        _layers.from_tiles(lend(tiles), to_dlpack(target), lend(bias), floor, threads)
    return result.permute(0, 3, 1, 2)
