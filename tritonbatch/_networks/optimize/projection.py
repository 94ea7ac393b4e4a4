"""Linear layers, by whichever matrix product is fastest for their shape on this machine.

oneDNN's operators are private to torch. Each is used only if it is there, gives the right answer
and wins a race.
"""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ..comparing import is_close, race
from ..modes import modes
from ..twins import class_forward
from .derived import Derived, has_plain_weights, may_replace
from .panels import by_panels, is_exact_in_bf16, suits_panels, to_panels

TORCH, PACKED, PANELS = "torch's", "oneDNN's packed", "its own"
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "": lambda values: values,
    "relu": functional.relu,
    "gelu": functional.gelu,
}

_TIMED_ROWS = (1, 8, 48, 384)
_MOST_TIMED_PRODUCTS = 1 << 28  # A large matrix is timed on fewer rows.
_TIMING_SECONDS = 0.03
_LEAST_GAIN = 1.02  # A smaller one is noise, and does not pay for a copy of the weights.
# In a network, the other layers have pushed a matrix out of this cache.
_CORE_CACHE_BYTES = 2 << 20
# A race still finds its one matrix in the cache that the cores share. A large network does not.
_GAIN_OF_HALF_SIZE = 1.2


class Choice(NamedTuple):
    """
    Attributes:
        kernel: TORCH, PACKED or PANELS.
        least_rows: With fewer rows than this, the original layer is faster.
        speed: How many times faster than that layer it is, over small and large calls.
    """

    kernel: str
    least_rows: int = 0
    speed: float = 1.0


def is_linear(module: Any) -> bool:
    """GPT-2 has a linear layer of its own, with the weight transposed."""
    kind = type(module)
    is_transposed = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if not ((kind is nn.Linear or is_transposed) and has_plain_weights(module)):
        return False
    return bool(module.weight.is_floating_point() and module.weight.numel())


def matrix_of(layer: Any) -> Any:
    """The weight as `[outputs, inputs]`."""
    return layer.weight if type(layer) is nn.Linear else layer.weight.t()


def _by_onednn(values: torch.Tensor, weight: Any, bias: Any, activation: str) -> Any:
    """oneDNN's own ReLU would turn a NaN into a plausible zero, so torch's follows the product."""
    fused, algorithm = ("gelu", "none") if activation == "gelu" else ("none", "")
    result = torch.ops.mkldnn._linear_pointwise.default(values, weight, bias, fused, [], algorithm)
    return result.relu_() if activation == "relu" else result


# Inductor fails on oneDNN's own operator unless the weights are frozen. It leaves this one alone.
_library = torch.library.Library("tritonbatch", "FRAGMENT")
_library.define("linear(Tensor values, Tensor weight, Tensor? bias, str activation) -> Tensor")
_library.impl("linear", _by_onednn, "CPU")
_library.impl("linear", _by_onednn, "MkldnnCPU")
_library.impl("linear", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")
_library.define("by_panels(Tensor x, Tensor panels, Tensor? bias, SymInt size, str last) -> Tensor")
_library.impl("by_panels", by_panels, "CPU")
_library.impl("by_panels", lambda x, *rest: x.new_empty(*x.shape[:-1], rest[2]), "Meta")


class Projection:
    """The matrix product of a linear layer, with its activation.

    Its result has the type of the input. `precision` is the type in which it multiplies, if that is
    not the type of the weights.
    """

    def __init__(
        self, layer: Any, choice: Choice, precision: torch.dtype | None, activation: str = ""
    ) -> None:
        self.layers = (layer,)
        self.choice, self.precision, self.activation = choice, precision, activation
        self.weights = Derived(self.layers, self._prepare)
        matrix = matrix_of(layer)
        self._kind, self._forward = type(layer), type(layer).forward
        self._least_values = max(choice.least_rows * matrix.shape[1], 1)
        self._timed_on = (matrix.device, matrix.dtype)

    def copied_bytes(self) -> int:
        """The memory that it takes beside the layer's own."""
        weight = self.layers[0].weight
        is_half_size = self.choice.kernel == PANELS and is_exact_in_bf16(weight)
        size = 2 if is_half_size else (self.precision or self._timed_on[1]).itemsize
        return int(weight.numel()) * size

    def as_operator(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the `forward` of the layer itself."""
        if len(args) == 1 and not kwargs and self._applies_to(args[0]):
            return self._multiply(args[0])
        return class_forward(layer, *args, **kwargs)

    def __call__(self, values: torch.Tensor) -> Any:
        if self._applies_to(values):
            return self._multiply(values)
        return ACTIVATIONS[self.activation](class_forward(self.layers[0], values))

    def _applies_to(self, values: torch.Tensor) -> bool:
        layer = self.layers[0]
        is_unchanged = type(layer) is self._kind and self._kind.forward is self._forward
        if not (may_replace(values) and is_unchanged and has_plain_weights(layer)):
            return False
        weight = layer._parameters["weight"]
        if values.dtype != weight.dtype or values.device != weight.device or not values.ndim:
            return False
        if not self.precision and (weight.device, weight.dtype) != self._timed_on:
            return False  # After `.to()`, the race says nothing of the new device or type.
        if torch.compiler.is_compiling():
            return True
        return values.numel() >= (1 if modes.checking else self._least_values)

    def _multiply(self, values: torch.Tensor) -> Any:
        kernel, weight, bias, outputs = self.weights.get()
        lowered = values.to(self.precision) if self.precision else values
        is_compiling = torch.compiler.is_compiling()
        if kernel == TORCH:
            result = ACTIVATIONS[self.activation](functional.linear(lowered, weight, bias))
        elif kernel == PANELS:
            multiply: Any = torch.ops.tritonbatch.by_panels if is_compiling else by_panels
            result = multiply(values, weight, bias, outputs, self.activation)
        else:
            multiply = torch.ops.tritonbatch.linear if is_compiling else _by_onednn
            result = multiply(lowered, weight, bias, self.activation)
        return result.to(values.dtype) if self.precision else result

    def _prepare(self) -> tuple[str, torch.Tensor, torch.Tensor | None, int]:
        weight, bias = matrix_of(self.layers[0]).detach(), self.layers[0].bias
        kernel = self.choice.kernel if (weight.device, weight.dtype) == self._timed_on else TORCH
        # The kernels ask for memory that they may write to, so they get copies of the weights.
        weight, outputs = weight.to(self.precision or weight.dtype), len(weight)
        bias = None if bias is None else bias.detach().to(weight.dtype, copy=True)
        if kernel == PACKED:
            dense = weight.clone(memory_format=torch.contiguous_format)
            weight = torch.ops.mkldnn._reorder_linear_weight(dense, _TIMED_ROWS[-1])
        elif kernel == PANELS:
            weight = to_panels(weight)
        return kernel, weight, bias, outputs


def choose(layer: Any, precision: torch.dtype | None, activation: str = "") -> Choice:
    """Races the kernels against the layer as it is, from one row to some hundreds."""
    matrix = matrix_of(layer)
    is_slow = precision == torch.float16 and matrix.is_cpu  # Most processors emulate it.
    most_rows = _MOST_TIMED_PRODUCTS // (matrix.numel() * (16 if is_slow else 1))
    sizes = sorted({min(rows, max(most_rows, 16)) for rows in _TIMED_ROWS})
    values = torch.randn(sizes[-1], matrix.shape[1]).to(matrix)

    def original(rows: torch.Tensor) -> torch.Tensor:
        return ACTIVATIONS[activation](class_forward(layer, rows))

    ways: dict[str, Any] = {}
    kernels = [TORCH] * bool(precision) + [PACKED] * matrix.is_cpu
    kernels += [PANELS] * (not precision and suits_panels(matrix))
    expected, is_half_size = original(values), is_exact_in_bf16(layer.weight)
    for kernel in kernels:
        way = Projection(layer, Choice(kernel), precision, activation)
        with contextlib.suppress(Exception):
            if is_close(way(values), expected, precision or matrix.dtype):
                ways[kernel] = way
    if not ways and precision:
        raise RuntimeError(f"no matrix product in {precision} gives the right answer")
    if not ways:
        return Choice(TORCH)

    speeds: dict[str, list[float]] = {kernel: [] for kernel in ways}
    push_out = np.ones(_CORE_CACHE_BYTES, np.uint8).max
    for size in sizes:
        calls = {
            k: functools.partial(way, values[:size]) for k, way in {"": original, **ways}.items()
        }
        seconds = race(calls, matrix.device, _TIMING_SECONDS, push_out)
        for kernel, found in speeds.items():
            gain = _GAIN_OF_HALF_SIZE if kernel == PANELS and is_half_size else 1
            found.append(gain * seconds[""] / seconds[kernel])
    # A lower precision is for every size. Otherwise a row's answer would depend on its batch.
    choices = [_from_speeds(kernel, sizes, speeds[kernel], not precision) for kernel in ways]
    # Each later kernel is less plain, so it has to be clearly faster.
    return functools.reduce(lambda a, b: b if b.speed > _LEAST_GAIN * a.speed else a, choices)


def _from_speeds(kernel: str, sizes: list[int], speeds: list[float], may_skip: bool) -> Choice:
    """Larger calls count for more, since they take more of a server's time."""
    skipped = next((n for n, each in enumerate(speeds) if each > 1), len(sizes) - 1) * may_skip
    logarithms = [0.0] * skipped + [math.log(each) for each in speeds[skipped:]]
    mean = np.average(logarithms, weights=range(1, len(sizes) + 1))
    return Choice(kernel, sizes[skipped] if skipped else 0, math.exp(mean))


def is_worthwhile(choice: Choice) -> bool:
    return choice.speed > _LEAST_GAIN
