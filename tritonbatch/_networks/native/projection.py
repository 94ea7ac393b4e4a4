"""Linear layers, by the library's own matrix product."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ..derived import Derived, has_plain_weights, may_replace
from ..errors import UnsupportedError
from ..twins import Twin, class_forward
from .panels import Format, Panels, format_for, pack, packed_bytes
from .programs import Program, product_program

_PACKED_TYPES = (torch.float32, torch.bfloat16, torch.float16)


def is_linear(module: Any) -> bool:
    """GPT-2 has a linear layer of its own, with the weight transposed."""
    kind = type(module)
    is_transposed = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    if not ((kind is nn.Linear or is_transposed) and has_plain_weights(module)):
        return False
    return bool(module.weight.is_floating_point() and module.weight.numel())


def suits_panels(weight: torch.Tensor) -> bool:
    return weight.is_cpu and weight.dtype in _PACKED_TYPES


def as_matrix(layer: Any, weight: torch.Tensor) -> torch.Tensor:
    """Turns the layer's weight into `[outputs, inputs]`, or back."""
    return weight if type(layer) is nn.Linear else weight.t()


def _multiply(values: torch.Tensor, strips: torch.Tensor, format: int, outputs: int) -> Any:
    return product_program([Panels(strips, format, values.shape[-1], outputs)]).run([values])


# torch.compile can call a program only as an operator of its own.
_library = torch.library.Library("tritonbatch", "FRAGMENT")
_library.define("multiply(Tensor values, Tensor strips, SymInt format, SymInt outputs) -> Tensor")
_library.impl("multiply", _multiply, "CPU")
_library.impl("multiply", lambda x, *rest: x.new_empty(*x.shape[:-1], rest[2]), "Meta")


class Projection:
    """The matrix product of a linear layer. Its result has the type of its input.

    Args:
        precision: The type to which it rounds the weights, if it does.
        uses_torch: Whether torch multiplies in that type, as it does faster on Intel's AMX.
    """

    def __init__(self, layer: Any, precision: torch.dtype | None, uses_torch: bool = False) -> None:
        self.layers, self.precision, self.uses_torch = (layer,), precision, uses_torch
        self.weights = Derived(self.layers, self._prepare)
        self._kind, self._forward = type(layer), type(layer).forward

    def copied_bytes(self) -> int:
        """The memory that it takes beside the layer's own."""
        weight = self.layers[0].weight
        if self.uses_torch:
            return int(weight.numel()) * (self.precision or weight.dtype).itemsize
        return packed_bytes(weight, self.panels().format) if self._is_current() else 0

    def panels(self) -> Panels:
        if self.uses_torch or not self._is_current():
            raise UnsupportedError("its weights cannot be packed")
        panels: Panels = self.weights.get()[0]
        return panels

    def as_operator(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the `forward` of the layer itself."""
        if len(args) == 1 and not kwargs and self._applies_to(args[0]):
            return self._multiply(args[0])
        return class_forward(layer, *args, **kwargs)

    def __call__(self, values: torch.Tensor) -> Any:
        return self.as_operator(self.layers[0], values)

    def _is_current(self) -> bool:
        layer = self.layers[0]
        is_unchanged = type(layer) is self._kind and self._kind.forward is self._forward
        if not (is_unchanged and has_plain_weights(layer)):
            return False
        return self.uses_torch or suits_panels(layer._parameters["weight"])

    def _applies_to(self, values: torch.Tensor) -> bool:
        if not (may_replace(values) and self._is_current()):
            return False
        weight = self.layers[0]._parameters["weight"]
        inputs = weight.shape[-1 if self._kind is nn.Linear else 0]
        is_alike = values.dtype == weight.dtype and values.device == weight.device
        return is_alike and values.shape[-1:] == (inputs,)

    def _multiply(self, values: torch.Tensor) -> Any:
        if self.uses_torch:
            weight, bias = self.weights.get()
            return functional.linear(values.to(weight.dtype), weight, bias).to(values.dtype)
        panels, program = self.weights.get()
        if torch.compiler.is_compiling():
            result = torch.ops.tritonbatch.multiply(values.float(), *panels[:2], panels.outputs)
        else:
            if panels.format == Format.BF16_ONLY:
                values.new_empty(0, dtype=torch.bfloat16)  # Whoever checks answers sees it round.
            result = program.run([values.float()])
        return result.to(values.dtype)

    def _prepare(self) -> tuple[Panels, Program] | tuple[torch.Tensor, Any]:
        layer = self.layers[0]
        weight, bias = as_matrix(layer, layer.weight.detach()), layer.bias
        if self.uses_torch:
            kind = self.precision or weight.dtype
            return weight.to(kind), None if bias is None else bias.detach().to(kind)
        panels = pack(weight, bias, format_for(weight, self.precision))
        return panels, product_program([panels])


def projections_in(net: nn.Module) -> dict[nn.Module, Projection]:
    """Those of an optimized network, by their layers."""
    operators = (each._tb_operator for each in net.modules() if isinstance(each, Twin))
    owners = (getattr(each, "__self__", None) for each in operators)
    return {each.layers[0]: each for each in owners if isinstance(each, Projection)}
