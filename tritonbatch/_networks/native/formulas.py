"""torch's operators, each written with the few that the kernels have.

A formula takes the arguments of torch's operator. `x` is a `Value`, whose arithmetic is recorded.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..errors import UnsupportedError
from .addresses import AddressBook, Numbers
from .graph import Node
from .programs import Operator


class Value:
    """Some addresses, and the book that they are in."""

    def __init__(self, book: AddressBook, addresses: Numbers) -> None:
        self.book, self.addresses = book, addresses

    @classmethod
    def constant(cls, book: AddressBook, values: Any) -> "Value":
        values = np.array(values, np.float32)
        return cls(book, book.add(Node(values.size, values.ravel())).reshape(values.shape))

    def apply(self, operator: Operator, other: Any = None, is_reversed: bool = False) -> "Value":
        other = self if other is None else other
        other = other if isinstance(other, Value) else Value.constant(self.book, other)
        operands = [self.addresses, other.addresses][:: -1 if is_reversed else 1]
        return Value(self.book, self.book.compute(operator, *operands))

    def __add__(self, other: Any) -> "Value":
        return self.apply(Operator.ADD, other)

    def __sub__(self, other: Any) -> "Value":
        return self.apply(Operator.SUBTRACT, other)

    def __mul__(self, other: Any) -> "Value":
        return self.apply(Operator.MULTIPLY, other)

    def __truediv__(self, other: Any) -> "Value":
        return self.apply(Operator.DIVIDE, other)

    def __rsub__(self, other: Any) -> "Value":
        return self.apply(Operator.SUBTRACT, other, is_reversed=True)

    def __rtruediv__(self, other: Any) -> "Value":
        return self.apply(Operator.DIVIDE, other, is_reversed=True)

    __radd__, __rmul__ = __add__, __mul__
    __array_ufunc__ = None  # NumPy then leaves `constants * value` to this class.


def _sum(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    addresses = np.moveaxis(x.addresses, axes, range(-len(axes), 0))
    sums = x.book.sum(addresses.reshape(*addresses.shape[: -len(axes)], -1))
    return Value(x.book, np.expand_dims(sums, tuple(axes)) if keepdim else sums)


def _mean(x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
    return _sum(x, axes, keepdim) / math.prod(x.addresses.shape[axis] for axis in axes)


def _rms_norm(x: Value, shape: Sequence[int], weight: Any = None, eps: Any = None) -> Value:
    eps = np.finfo(np.float32).eps if eps is None else eps
    scale: Value = _mean(x * x, range(-len(shape), 0), True) + eps
    x = x * scale.apply(Operator.RSQRT)
    return x if weight is None else x.apply(Operator.MULTIPLY, weight)


def _layer_norm(
    x: Value, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Value:
    x = _rms_norm(x - _mean(x, range(-len(shape), 0), True), shape, weight, eps)
    return x if bias is None else x.apply(Operator.ADD, bias)


def _power(x: Value, exponent: Any) -> Value:
    if not isinstance(exponent, int | float) or exponent not in (2, 3, -0.5):
        raise UnsupportedError("it takes a power that the kernels lack")
    return x.apply(Operator.RSQRT) if exponent < 0 else x * x if exponent == 2 else x * x * x


def _gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "none":
        return x.apply(Operator.GELU)
    slope = 2 * math.sqrt(2 / math.pi)
    return x * (x * (x * x * (0.044715 * slope) + slope)).apply(Operator.SIGMOID)


def _clamp(x: Value, low: Any = None, high: Any = None) -> Value:
    x = x if low is None else x.apply(Operator.MAXIMUM, low)
    return x if high is None else x.apply(Operator.MINIMUM, high)


FORMULAS: dict[str, Callable[..., Value]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "rsub": lambda x, y: y - x,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: x.apply(Operator.RSQRT),
    "sqrt": lambda x: 1 / x.apply(Operator.RSQRT),
    "pow": _power,
    "sum": _sum,
    "mean": _mean,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "relu": lambda x: _clamp(x, 0),
    "clamp": _clamp,
    "sigmoid": lambda x: x.apply(Operator.SIGMOID),
    "silu": lambda x: x * x.apply(Operator.SIGMOID),
    "tanh": lambda x: 2 * (2 * x).apply(Operator.SIGMOID) - 1,
    "gelu": _gelu,
}
