"""Linear layers, by whichever matrix product is fastest for their shape on this machine.

oneDNN's operators are private to torch. Each is used only if it is there, gives the right answer
and wins a race.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from .._current import current
from .comparing import is_close, race
from .derived import Derived, may_replace
from .panels import by_panels, has_zero_halves, suits_panels, to_panels

TORCH, ONEDNN, PACKED, PANELS = "torch's", "oneDNN's", "oneDNN's packed", "its own"
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "": lambda values: values,
    "relu": functional.relu,
    "gelu": functional.gelu,
}

_TIMED_ROWS = (1, 8, 48, 384)
_MOST_TIMED_PRODUCTS = 1 << 28  # A large matrix is timed on fewer rows.
_TIMING_SECONDS = 0.03
_LEAST_GAIN = 1.02  # A smaller one is noise, and does not pay for a copy of the weights.
_CORE_CACHE_BYTES = (
    2 << 20
)  # In a network, the other layers have pushed a matrix out of this cache.
# A race still finds its one matrix in the cache that the cores share. A large network does not.
_GAIN_OF_HALF_SIZE = 1.2


class Choice(NamedTuple):
    """
    Attributes:
        kernel: TORCH, ONEDNN, PACKED or PANELS.
        least_rows: With fewer rows than this, the original layers are faster.
        speed: How many times faster than those it is, over small and large calls.
    """

    kernel: str
    least_rows: int = 0
    speed: float = 1.0


def is_linear(module: nn.Module) -> bool:
    """GPT-2 has a linear layer of its own, with the weight transposed."""
    kind = type(module)
    is_transposed = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if not (kind is nn.Linear or is_transposed):
        return False
    weight = module._parameters.get("weight")  # A quantised or pruned layer has another kind.
    return type(weight) is nn.Parameter and weight.is_floating_point() and weight.numel() > 0


def matrix_of(layer: Any) -> Any:
    """The weight as `[outputs, inputs]`."""
    return layer.weight if type(layer) is nn.Linear else layer.weight.t()


def _bias_of(layer: Any) -> Any:
    return layer.weight.new_zeros(len(matrix_of(layer))) if layer.bias is None else layer.bias


def _have_zero_halves(layers: Sequence[Any]) -> bool:
    return all(has_zero_halves(each.weight) for each in layers)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _by_onednn(values: torch.Tensor, weight: Any, bias: Any, activation: str) -> Any:
    algorithm = "none" if activation == "gelu" else ""
    multiply = torch.ops.mkldnn._linear_pointwise.default
    return multiply(values, weight, bias, activation or "none", [], algorithm)


# Inductor fails on oneDNN's own operator unless the weights are frozen. It leaves this one alone.
_library = torch.library.Library("tritonbatch", "FRAGMENT")
_library.define("linear(Tensor values, Tensor weight, Tensor? bias, str activation) -> Tensor")
_library.impl("linear", _by_onednn, "CPU")
_library.impl("linear", _by_onednn, "MkldnnCPU")
_library.impl("linear", lambda x, weight, *_: x.new_empty(*x.shape[:-1], weight.shape[0]), "Meta")
_library.define("by_panels(Tensor x, Tensor panels, Tensor? bias, SymInt size, str last) -> Tensor")
_library.impl("by_panels", by_panels, "CPU")
_library.impl("by_panels", lambda x, *rest: x.new_empty(*x.shape[:-1], rest[2]), "Meta")


class Projection(nn.Module):
    """One matrix product for linear layers that read the same input, with their activation.

    Its result has their outputs side by side, in the type of the input. `precision` is the type
    in which it multiplies, if that is not the type of the weights.
    """

    def __init__(
        self,
        layers: Sequence[Any],
        choice: Choice,
        precision: torch.dtype | None,
        activation: str = "",
    ) -> None:
        super().__init__()
        self.layers = tuple(layers)
        self.choice, self.precision, self.activation = choice, precision, activation
        self.weights = Derived(layers, self._prepare)
        matrix = matrix_of(layers[0])
        self._least_values = choice.least_rows * matrix.shape[1]
        self._outputs = sum(len(matrix_of(each)) for each in layers)
        self._timed_on = (matrix.device, matrix.dtype)

    def copied_bytes(self) -> int:
        """The memory that it takes beside the layers' own."""
        if not (self.choice.kernel in (PACKED, PANELS) or self.precision or len(self.layers) > 1):
            return 0
        is_half_size = self.choice.kernel == PANELS and _have_zero_halves(self.layers)
        size = 2 if is_half_size else (self.precision or self._timed_on[1]).itemsize
        return sum(each.weight.numel() for each in self.layers) * size

    def applies_to(self, values: torch.Tensor) -> bool:
        is_large = torch.compiler.is_compiling() or values.numel() >= self._fewest_values()
        return is_large and may_replace(values) and values.dtype == self.layers[0].weight.dtype

    def _fewest_values(self) -> int:
        return 1 if current.checking else max(self._least_values, 1)

    def forward(self, values: torch.Tensor) -> Any:
        if not self.applies_to(values):
            parts = [type(each).forward(each, values) for each in self.layers]
            return ACTIVATIONS[self.activation](torch.cat(parts, -1) if parts[1:] else parts[0])
        kernel, weight, bias = self.weights.get()
        lowered = values.to(self.precision) if self.precision else values
        is_compiling = torch.compiler.is_compiling()
        if kernel == TORCH:
            result = ACTIVATIONS[self.activation](functional.linear(lowered, weight, bias))
        elif kernel == PANELS:
            multiply: Any = torch.ops.tritonbatch.by_panels if is_compiling else by_panels
            result = multiply(values, weight, bias, self._outputs, self.activation)
        else:
            multiply = torch.ops.tritonbatch.linear if is_compiling else _by_onednn
            result = multiply(lowered, weight, bias, self.activation)
        return result.to(values.dtype) if self.precision else result

    def _prepare(self) -> tuple[str, torch.Tensor, torch.Tensor | None]:
        weight, bias = matrix_of(self.layers[0]).detach(), self.layers[0].bias
        # After `.to()`, the race says nothing of the new device or type.
        kernel = self.choice.kernel if (weight.device, weight.dtype) == self._timed_on else TORCH
        if len(self.layers) > 1:
            weight = torch.cat([matrix_of(each) for each in self.layers])
            bias = torch.cat(list(map(_bias_of, self.layers)))
        weight = weight.to(self.precision or weight.dtype)
        bias = None if bias is None else bias.detach().to(weight.dtype)
        if kernel == PACKED:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TIMED_ROWS[-1])
        elif kernel == PANELS:
            weight = to_panels(weight)
        return kernel, weight, bias


def choose(layers: Sequence[Any], precision: torch.dtype | None, activation: str = "") -> Choice:
    """Races the kernels against the layers as they are, from one row to some hundreds."""
    matrix = matrix_of(layers[0])
    is_slow = precision == torch.float16 and matrix.is_cpu  # Most processors emulate it.
    most_rows = _MOST_TIMED_PRODUCTS // (len(layers) * matrix.numel() * (16 if is_slow else 1))
    sizes = sorted({min(rows, max(most_rows, 16)) for rows in _TIMED_ROWS})
    values = torch.randn(sizes[-1], matrix.shape[1]).to(matrix)

    def original(rows: torch.Tensor) -> list[torch.Tensor]:
        return [ACTIVATIONS[activation](type(each).forward(each, rows)) for each in layers]

    ways: dict[str, Any] = {}
    expected = torch.cat(original(values), -1)
    kernels = [TORCH, ONEDNN, PACKED] if matrix.is_cpu else [TORCH]
    kernels += [PANELS] * (not precision and suits_panels(matrix))
    is_half_size = _have_zero_halves(layers)
    for kernel in kernels:
        way = Projection(layers, Choice(kernel), precision, activation)
        with contextlib.suppress(Exception):
            if is_close(way(values), expected, precision or matrix.dtype):
                ways[kernel] = way
    if not ways:
        raise RuntimeError(
            f"no matrix product in {precision or matrix.dtype} gives the right answer"
        )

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
    # Each later kernel is less plain, or needs a copy of the weights.
    return functools.reduce(lambda a, b: b if b.speed > _LEAST_GAIN * a.speed else a, choices)


def _from_speeds(kernel: str, sizes: list[int], speeds: list[float], may_skip: bool) -> Choice:
    """Larger calls count for more, since they take more of a server's time."""
    skipped = next((n for n, each in enumerate(speeds) if each > 1), len(sizes) - 1) * may_skip
    logarithms = [0.0] * skipped + [math.log(each) for each in speeds[skipped:]]
    mean = np.average(logarithms, weights=range(1, len(sizes) + 1))
    return Choice(kernel, sizes[skipped] if skipped else 0, math.exp(mean))


def is_worthwhile(choice: Choice, beside: float = 1.0) -> bool:
    return choice.speed > _LEAST_GAIN * beside
