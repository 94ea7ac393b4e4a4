"""Convolutions on channels-last images, together with the steps that follow them."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from . import winograd
from .derived import Derived, may_replace
from .panels import by_panels, suits_panels, to_panels
from .projection import ACTIVATIONS, PACKED, PANELS, TORCH

WINOGRAD = "Winograd's"


def is_convolution(module: nn.Module) -> bool:
    if type(module) is not nn.Conv2d or type(module._parameters.get("weight")) is not nn.Parameter:
        return False
    return module.padding_mode == "zeros" and not isinstance(module.padding, str)


def is_foldable(module: nn.Module) -> bool:
    return type(module) is nn.BatchNorm2d and module.track_running_stats


def _own_kernel(layer: Any, has_shortcut: bool) -> str:
    """The library's kernel that suits the layer, or else oneDNN's."""
    if not suits_panels(layer.weight):
        return PACKED
    if (layer.kernel_size, layer.padding, layer.groups) == ((1, 1), (0, 0), 1):
        return PANELS  # It is a linear layer for each pixel.
    return WINOGRAD if winograd.suits(layer) and not has_shortcut else PACKED


class Convolution(nn.Module):
    """A convolution, then a batch norm, the addition of a shortcut and an activation, each of which
    may be missing. The norm is folded into a copy of the weights."""

    def __init__(
        self,
        layers: tuple[Any, ...],
        kernel: str,
        precision: torch.dtype | None,
        activation: str,
        has_shortcut: bool,
    ) -> None:
        super().__init__()
        self.layers = layers
        if kernel == PANELS:
            kernel = PACKED if precision else _own_kernel(layers[0], has_shortcut)
        self.kernel, self.precision, self.activation = kernel, precision, activation
        self.weights = Derived(layers, self._prepare)
        layer = layers[0]
        self._geometry = (layer.padding, layer.stride, layer.dilation, layer.groups)
        self._timed_on = (layer.weight.device, layer.weight.dtype)

    def copied_bytes(self) -> int:
        values = int(self.layers[0].weight.numel()) * (4 if self.kernel == WINOGRAD else 1)
        return values * (self.precision or self._timed_on[1]).itemsize

    def forward(self, images: torch.Tensor, shortcut: Any = None) -> Any:
        layer, activate = self.layers[0], ACTIVATIONS[self.activation]
        suits = images.ndim == 4 and images.dtype == layer.weight.dtype and images.numel()
        if not (suits and may_replace(images)):
            for each in self.layers:
                images = type(each).forward(each, images)
            return activate(images if shortcut is None else images + shortcut)
        kernel, weight, bias = self.weights.get(images.shape)
        if kernel == WINOGRAD:
            result = winograd.convolve(images, weight, bias, self.activation == "relu")
            return result if self.activation == "relu" else activate(result)
        if kernel == PANELS:
            if shortcut is None or self._fits(shortcut, images):
                return self._by_pixels(images, weight, bias, self.activation, shortcut)
            return activate(self._by_pixels(images, weight, bias, "", None) + shortcut)
        lowered = images.to(self.precision or images.dtype, memory_format=torch.channels_last)
        operator = torch.ops.mkldnn._convolution_pointwise if kernel == PACKED else None
        settings = (weight, bias, *self._geometry)
        algorithm = "none" if self.activation == "gelu" else None
        if operator and shortcut is None:
            result = operator.default(lowered, *settings, self.activation or "none", [], algorithm)
            return result.to(images.dtype)
        if operator and not self.precision and not algorithm and self._fits(shortcut, images):
            activation = self.activation or None
            return operator.binary(lowered, shortcut, *settings, "add", None, activation, [], None)
        if operator:
            result = operator.default(lowered, *settings, "none", [], None)
        else:
            padding, stride, dilation, groups = self._geometry
            result = functional.conv2d(lowered, weight, bias, stride, padding, dilation, groups)
        result = result.to(images.dtype)
        result = result if shortcut is None else result + shortcut
        return result.relu_() if self.activation == "relu" else activate(result)

    def _by_pixels(
        self, images: torch.Tensor, panels: Any, bias: Any, activation: str, shortcut: Any
    ) -> torch.Tensor:
        layer = self.layers[0]
        pixels = images.permute(0, 2, 3, 1)[:, :: layer.stride[0], :: layer.stride[1]]
        shortcut = None if shortcut is None else shortcut.permute(0, 2, 3, 1)
        result = by_panels(pixels, panels, bias, layer.out_channels, activation, shortcut)
        return result.permute(0, 3, 1, 2)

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

    def _prepare(self, shape: torch.Size | None = None) -> tuple[str, Any, Any]:
        layer, *norms = self.layers
        weight, bias = layer.weight.detach(), layer.bias
        kernel = self.kernel if (weight.device, weight.dtype) == self._timed_on else TORCH
        for norm in norms:
            statistics = (norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias)
            weight, bias = nn.utils.fuse_conv_bn_weights(weight, bias, *statistics)
        weight = weight.detach().to(self.precision or weight.dtype)
        bias = None if bias is None else bias.detach().to(weight.dtype)
        if kernel == WINOGRAD:
            return kernel, winograd.pack(weight), torch.zeros(len(weight)) if bias is None else bias
        if kernel == PANELS:
            return kernel, to_panels(weight.flatten(1)), bias
        if kernel == PACKED:
            packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *self._geometry, shape)
            return kernel, packed, bias
        return kernel, weight.contiguous(memory_format=torch.channels_last), bias
