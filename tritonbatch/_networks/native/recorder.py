"""Records what a network's own code does to its tokens, by running it once on addresses.

It knows no architecture. Code that treats a token in a way that the kernels cannot repeat, or that
looks at a token's values or at its place, raises `UnsupportedError`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import UnsupportedError
from .addresses import TOKENS, AddressBook, Numbers, addresses_in, as_tensor
from .formulas import FORMULAS, Value
from .graph import Instruction, Node, Operand, assemble
from .panels import Panels
from .programs import Attention, Program, narrowing

# Besides views, these only move elements.
_MOVES = {"cat", "stack", "clone", "copy", "repeat", "index", "flip", "_to_copy", "_unsafe_view"}
_COUNTERS = ("arange", "linspace", "cumsum")


def _outside_the_recording(method: Any) -> Any:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _disable_current_modes():
            return method(*args, **kwargs)

    return call


def _tensors(*values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class _Tensors:
    """A set that holds each view of a tensor that is in it."""

    def __init__(self) -> None:
        self._storages: dict[int, torch.UntypedStorage] = {}

    def add(self, value: Any) -> None:
        for each in _tensors(value):
            self._storages[each.untyped_storage()._cdata] = each.untyped_storage()

    def __contains__(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._storages


class Recorder(TorchDispatchMode):
    """Within it, the tensors that come from `input` hold addresses, and so does all that is made of
    them. Any other tensor is a constant, unless it may differ from call to call.

    Attributes:
        varying: The tensors that stand for positions and the like, and all that is made of those.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.varying, self._recorded, self._inputs = _Tensors(), _Tensors(), _Tensors()
        self._book = AddressBook()
        self._narrowed: dict[tuple[Operand, int], Operand] = {}

    def is_recorded(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value in self._recorded

    @_outside_the_recording
    def input(self, shape: Sequence[int]) -> tuple[Node, torch.Tensor]:
        """A new input of the program. The tokens are on the first of its axes that is not 1."""
        node = Node(torch.Size(shape).numel() // TOKENS)
        tensor = self._tensor(self._book.add(node).reshape(shape))
        self._inputs.add(tensor)
        return node, tensor

    @_outside_the_recording
    def product(self, panels: Panels, values: torch.Tensor) -> torch.Tensor:
        if values.shape[:-1].numel() != TOKENS or values.shape[-1] != panels.inputs:
            raise UnsupportedError("a linear layer does not get one vector for each token")
        operand = self._dense(values)
        if narrow := narrowing(panels):
            # Products that read the same values also share their narrow form.
            key = (operand, panels.inputs)
            if key not in self._narrowed:
                instruction = Instruction(narrow[0], panels.inputs, 0, operand, operand)
                self._book.add(node := Node(narrow[1], instructions=[instruction]))
                self._narrowed[key] = Operand(node, 0)
            operand = self._narrowed[key]
        addresses = self._book.add(Node(panels.outputs, panels=panels, operands=(operand,)))
        return self._tensor(addresses.reshape(*values.shape[:-1], -1))

    @_outside_the_recording
    def attend(self, attention: Attention, key_heads: int, *parts: torch.Tensor) -> torch.Tensor:
        """Takes the query, and unless they are in the cache the keys and values, as `[rows, heads,
        tokens, size]`. Returns `[rows, tokens, heads, size]`, as transformers expects."""
        rows, heads, tokens, size = parts[0].shape
        if any(each.shape != (rows, key_heads, tokens, size) for each in parts[1:]):
            raise UnsupportedError("its keys and values are not shaped like its queries")
        operands = tuple(self._dense(each.transpose(1, 2)) for each in parts)
        shape = (heads, key_heads, size)
        node = Node(heads * size, attention=attention, heads=shape, operands=operands)
        return self._tensor(self._book.add(node).reshape(rows, tokens, heads, size))

    @_outside_the_recording
    def program(self, inputs: Sequence[Node], result: torch.Tensor) -> Program:
        operand = self._dense(result)
        if operand.node in inputs or operand.node.width * TOKENS != result.numel():
            operand = self._dense(result, copies=True)
        return assemble(self._book.nodes, inputs, operand.node)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, full_name = kwargs or {}, func.overloadpacket.__name__
        name, given = full_name.removesuffix("_"), _tensors(args, kwargs)
        varies = any(each in self.varying for each in given)
        if not any(map(self.is_recorded, given)):
            result = func(*args, **kwargs)
            if varies and not _tensors(result):
                raise UnsupportedError("its code branches on its tokens or their positions")
            if varies or name in _COUNTERS or torch.Tag.nondeterministic_seeded in func.tags:
                self.varying.add(result)
            return result
        if varies:
            raise UnsupportedError("its layers compute with the positions of their tokens")
        writes = name != full_name
        if writes and (args[0] not in self._recorded or args[0] in self._inputs):
            raise UnsupportedError("it writes to a tensor that it has not made")
        if func.is_view or name in _MOVES:
            if name in ("cat", "stack", "copy"):
                args = tree_map_only(torch.Tensor, self._as_addresses, args)
            result = func(*args, **kwargs)
        elif name in FORMULAS:
            result = self._compute(name, args, kwargs)
            result = args[0].copy_(result) if writes else result
        else:
            with self:
                result = func.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise UnsupportedError(f"it uses the operator {name}")
            return result
        if any(each.dtype != torch.float32 or not each.is_cpu for each in _tensors(result)):
            raise UnsupportedError("it computes in another type than FP32")
        self._recorded.add(result)
        return result

    def _compute(self, name: str, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        try:
            value = FORMULAS[name](*tree_map_only(torch.Tensor, self._value, args), **kwargs)
        except TypeError:
            raise UnsupportedError(f"it uses a form of the operator {name} that is rare") from None
        result = as_tensor(value.addresses)
        # torch gives a result the strides of its operand, on which a later `view` may count.
        model = next((each for each in _tensors(args) if each.shape == result.shape), result)
        return torch.empty_like(model, dtype=torch.float32).copy_(result)

    def _value(self, tensor: torch.Tensor) -> Value:
        if tensor in self._recorded:
            return Value(self._book, addresses_in(tensor))
        if tensor.dtype == torch.float64 and tensor.ndim:
            raise UnsupportedError("it computes in another type than FP32")
        # NumPy's view of a weight itself would count as a write to it.
        return Value.constant(self._book, tensor.detach().to(torch.float32, copy=True).numpy())

    def _as_addresses(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor in self._recorded else self._tensor(self._value(tensor).addresses)

    def _tensor(self, addresses: Numbers) -> torch.Tensor:
        self._recorded.add(tensor := as_tensor(addresses))
        return tensor

    def _dense(self, tensor: torch.Tensor, copies: bool = False) -> Operand:
        if not self.is_recorded(tensor) or tensor.numel() % TOKENS:
            raise UnsupportedError("it applies a layer to something other than its tokens")
        return self._book.dense(addresses_in(tensor).reshape(TOKENS, -1), copies)
