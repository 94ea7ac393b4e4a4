"""Finds the type and dims of rows that a decoder or a hook made, or that no config describes."""

import dataclasses
import functools
from typing import Any

import numpy as np
import torch

from .._errors import ConfigError, OutputError, RequestError
from .._spec.declarations import Input
from .._spec.dtypes import BYTES, FP32, DType, dtype_of
from .._spec.fields import InputField
from .._spec.signature import Signature
from .._tensors.arrays import Array, as_array, cast
from .._tensors.layout import Layout
from .copies import own
from .hooks import Hooks
from .job import Group, Piece

_Described = tuple[tuple[str, DType, tuple[int, ...]], ...]
_UNDECLARED = Input()


class RowShaper:
    """Rows that it describes differently get different layouts, and so never share a call.

    Attributes:
        clients_own: With no config and no hook, the values are as the client sent them.
    """

    def __init__(self, signature: Signature, hooks: Hooks) -> None:
        self._signature = signature
        self._preprocessed = hooks.preprocess is not None
        made = hooks.read or hooks.preprocess
        self._configured = {} if made else signature.config.inputs
        self.clients_own = not (made or signature.config.inputs)
        # A per-request function knows nothing of padding, and with no config for the outputs
        # nothing says how to cut them. Either way, padding an undeclared input would be a guess.
        self._pads_undeclared = not hooks.read and signature.results is not None
        self._fault = RequestError if self.clients_own else OutputError
        self._layout = functools.lru_cache(maxsize=256)(self._new_layout)

    def piece(
        self, raw: Piece, number: int, values: dict[str, Any], context: dict[str, Any]
    ) -> Piece:
        """Row `number` of a request, checked against its declarations."""
        inputs = {name: self._array(name, value) for name, value in values.items()}
        described = tuple(
            (name, dtype_of(array.dtype), self._dims(name, tuple(array.shape[1:])))
            for name, array in sorted(inputs.items())
        )
        try:
            layout = self._layout(described)
        except ConfigError as error:
            raise self._fault(str(error)) from None
        (verdict,) = layout.checking.inspect([inputs])
        if isinstance(verdict, str):
            raise RequestError(verdict)
        group = Group.of(layout, raw.group.parameters, verdict[1], raw.group.rigid)
        return Piece(raw.job, inputs, 1, verdict[1], group, number, [context])

    def _array(self, name: str, value: Any) -> Array:
        spelt = self._signature.inputs.get(name, _UNDECLARED).dtype
        try:
            array = _with_row_axis(value, None if spelt is None else dtype_of(spelt))
        except (TypeError, ValueError) as error:
            raise self._fault(f"input '{name:.80}' {error}") from None
        return own(array) if self._preprocessed else array

    def _dims(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        signature = self._signature
        declared = signature.inputs.get(name, _UNDECLARED)
        if declared.dims is not None:
            return tuple(declared.dims)
        # A built-in decoder states its dims: () for a Python object.
        decoded = None if self._preprocessed else getattr(declared.decode, "_dims", None)
        if tensor := self._configured.get(name):
            if not declared.decode or decoded == ():
                return tensor.dims
            if decoded:
                return (*(() if tensor.dims == (1,) else tensor.dims), *decoded)
        elif decoded and len(decoded) == len(shape):
            return tuple(decoded)
        if not shape or (declared is _UNDECLARED and not self._pads_undeclared):
            return shape
        if signature.options.allowed_lengths:
            raise ConfigError(f"with allowed_lengths, input '{name}' needs tb.Input(dims=...)")
        return (-1, *shape[1:])

    def _new_layout(self, described: _Described) -> Layout:
        signature = self._signature
        allowed = tuple(signature.options.allowed_lengths)
        fields = []
        for name, dtype, dims in described:
            declared = dataclasses.replace(signature.inputs.get(name, _UNDECLARED), default=None)
            tensor = self._configured.get(name)
            ragged = tensor is None or signature.is_ragged(tensor)
            fields.append(InputField(name, dtype, dims, declared, allowed, ragged))
        return Layout(fields)


def _with_row_axis(value: Any, dtype: DType | None) -> Array:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        array = as_array(value.cpu() if isinstance(value, torch.Tensor) else value)[None]
    elif isinstance(value, list | tuple | int | float):
        array = as_array([value], dtype)
        typed = isinstance(value, list | tuple) and value and hasattr(value[0], "dtype")
        if dtype is None and array.dtype == np.float64 and not typed:
            dtype = FP32  # as torch reads Python floats
    else:
        array = np.empty(1, dtype=object)
        array[0] = value
    if dtype is None or (dtype is BYTES and array.dtype == object):
        return array
    return cast(array, dtype)
