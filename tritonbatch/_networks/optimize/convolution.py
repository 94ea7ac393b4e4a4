"""Convolutions on channels-last images, together with the steps that follow them."""

import enum
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..derived import Derived, has_plain_weights, may_replace
from ..native.panels import format_for, pack
from ..native.programs import product_program
from ..twins import class_forward
from . import winograd


class Kernel(enum.Enum):
    TORCH = "torch's"
    ONEDNN = "oneDNN's packed"  # Its operators are private to torch, and may be missing.
    OWN = "its own"
    WINOGRAD = "Winograd's"


def is_convolution(module: Any) -> bool:
    if type(module) is not nn.Conv2d or not has_plain_weights(module):
        return False
    return module.padding_mode == "zeros" and not isinstance(module.padding, str)


def is_foldable(module: Any) -> bool:
    if type(module) is not nn.BatchNorm2d or not has_plain_weights(module):
        return False
    return all(module._buffers.get(name) is not None for name in ("running_mean", "running_var"))


def _own_kernel(layer: Any, has_shortcut: bool) -> Kernel:
    """The library's kernel that suits the layer, or else oneDNN's."""
    if not (layer.weight.is_cpu and layer.weight.dtype == torch.float32):
        return Kernel.ONEDNN
    if (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1):
        return Kernel.OWN  # It is a linear layer for each pixel.
    return Kernel.WINOGRAD if winograd.suits(layer) and not has_shortcut else Kernel.ONEDNN


class Convolution:
    """A convolution, then a batch norm, the addition of a shortcut and a ReLU, each of which
    may be missing. The norm is folded into a copy of the weights."""

    def __init__(
        self,
        layers: tuple[Any, ...],
        kernel: Kernel,
        precision: torch.dtype | None,
        has_shortcut: bool,
        has_relu: bool,
    ) -> None:
        self.layers = layers
        if kernel == Kernel.OWN:
            kernel = Kernel.ONEDNN if precision else _own_kernel(layers[0], has_shortcut)
        self.kernel, self.precision, self.has_relu = kernel, precision, has_relu
        self.weights = Derived(layers, self._prepare)
        layer = layers[0]
        self._geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self._timed_on = (layer.weight.device, layer.weight.dtype)
        self._shape = layer.weight.shape

    def copied_bytes(self) -> int:
        values = int(self.layers[0].weight.numel()) * (4 if self.kernel == Kernel.WINOGRAD else 1)
        return values * (self.precision or self._timed_on[1]).itemsize

    def _applies_to(self, images: torch.Tensor) -> bool:
        layer, *norms = self.layers
        if not (may_replace(images) and has_plain_weights(layer) and all(map(is_foldable, norms))):
            return False
        weight = layer.weight
        is_alike = images.dtype == weight.dtype and images.device == weight.device
        if not (is_alike and images.ndim == 4 and images.numel() and weight.shape == self._shape):
            return False
        # Winograd's transform would spread a NaN or an infinity over a whole tile.
        spreads = self.kernel == Kernel.WINOGRAD and not images.sum().isfinite()
        return images.shape[1] == layer.in_channels and not spreads

    def __call__(self, images: torch.Tensor, shortcut: Any = None) -> Any:
        if not self._applies_to(images):
            for each in self.layers:
                images = class_forward(each, images)
            return self._finish(images, shortcut)
        kernel, weight, bias = self.weights.get(images.shape)
        if kernel == Kernel.WINOGRAD:
            return winograd.convolve(images, weight, bias, self.has_relu)
        if kernel == Kernel.OWN:
            return self._by_pixels(images, weight, shortcut)
        lowered = images.to(self.precision or images.dtype, memory_format=torch.channels_last)
        operator = torch.ops.mkldnn._convolution_pointwise if kernel == Kernel.ONEDNN else None
        settings = (weight, bias, *self._geometry)
        if (
            operator
            and shortcut is not None
            and not self.precision
            and self._fits(shortcut, images)
        ):
            result = operator.binary(lowered, shortcut, *settings, "add", None, None, [], None)
            shortcut = None
        elif operator:  # oneDNN's own ReLU would turn a NaN into a plausible zero.
            result = operator.default(lowered, *settings, "none", [], None)
        else:
            padding, stride, dilation, groups = self._geometry
            result = functional.conv2d(lowered, weight, bias, stride, padding, dilation, groups)
        return self._finish(result.to(images.dtype), shortcut)

    def _finish(self, result: torch.Tensor, shortcut: Any) -> torch.Tensor:
        result = result if shortcut is None else result + shortcut
        return result.relu_() if self.has_relu else result

    def _by_pixels(self, images: torch.Tensor, programs: Any, shortcut: Any) -> Any:
        """The programs are the product alone, with the ReLU, and with a shortcut too."""
        down, across = self.layers[0].stride
        pixels = images.permute(0, 2, 3, 1)[:, ::down, ::across]
        if shortcut is None:
            return programs[1].run([pixels]).permute(0, 3, 1, 2)
        if self._fits(shortcut, images):
            return programs[2].run([pixels, shortcut.permute(0, 2, 3, 1)]).permute(0, 3, 1, 2)
        return self._finish(programs[0].run([pixels]).permute(0, 3, 1, 2), shortcut)

    def _fits(self, shortcut: Any, images: torch.Tensor) -> bool:
        """Whether the shortcut has the type and shape of the result, as the kernels need."""
        layer, (padding, stride, dilation, _) = self.layers[0], self._geometry
        axes = zip(images.shape[2:], padding, stride, dilation, layer.kernel_size, strict=True)
        sides = [
            (size + 2 * pad - gap * (taps - 1) - 1) // step + 1
            for size, pad, step, gap, taps in axes
        ]
        is_alike = isinstance(shortcut, torch.Tensor) and shortcut.dtype == images.dtype
        return is_alike and shortcut.shape == (len(images), layer.out_channels, *sides)

    def _prepare(self, shape: torch.Size | None = None) -> tuple[Kernel, Any, Any]:
        layer, *norms = self.layers
        weight, bias = layer.weight.detach(), layer.bias
        kernel = self.kernel if (weight.device, weight.dtype) == self._timed_on else Kernel.TORCH
        for norm in norms:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, *statistics)
        # The kernels ask for memory that they may write to, so they get copies of the weights.
        weight = weight.detach().to(self.precision or weight.dtype, copy=True)
        bias = None if bias is None else bias.detach().to(weight.dtype, copy=True)
        if kernel == Kernel.WINOGRAD:
            return kernel, winograd.pack(weight), torch.zeros(len(weight)) if bias is None else bias
        if kernel == Kernel.OWN:
            panels = pack(weight.flatten(1), bias, format_for(weight.flatten(1), None))
            forms = ((False, False), (False, self.has_relu), (True, self.has_relu))
            return kernel, [product_program([panels], *each) for each in forms], None
        if kernel == Kernel.ONEDNN:
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, shape)
            return kernel, packed, bias
        return kernel, weight.contiguous(memory_format=torch.channels_last), bias
