"""Finds the type and dims of rows that a decoder or a hook made, or that no config describes."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from .._errors import ConfigError, OutputError, RequestError
from .._spec.declarations import Decoder, Input
from .._spec.dtypes import BYTES, FP32, DType, dtype_of
from .._spec.fields import InputField
from .._spec.signature import Signature
from .arrays import Array, as_array, cast, is_tensor
from .copies import copy_value
from .layout import Layout

_Description = tuple[tuple[str, DType, tuple[int, ...]], ...]
_UNDECLARED = Input()


class RowDescriber:
    """Rows that it describes differently get different layouts, and so never share a call."""

    def __init__(self, signature: Signature, has_reader: bool, has_preprocess: bool) -> None:
        self._signature = signature
        self._preprocessed = has_preprocess
        made = signature.makes_inputs and bool(
            signature.config.inputs or has_reader or has_preprocess
        )
        self._configured = {} if made else signature.config.inputs
        # A per-request function knows nothing of padding, and with no config for the outputs
        # nothing says how to cut them. Either way, padding an undeclared input would be a guess.
        self._pads_undeclared = not has_reader and signature.results is not None
        # With no config and no hook, the values are as the client sent them.
        self._fault = OutputError if made or signature.config.inputs else RequestError
        self._layout = functools.lru_cache(maxsize=256)(self._new_layout)

    def describe(self, values: dict[str, Any]) -> tuple[dict[str, Array], Layout, tuple[int, ...]]:
        """One row's values as checked arrays with a row axis, their layout, and their sizes."""
        inputs = {name: self._array(name, value) for name, value in values.items()}
        description = tuple(
            (name, dtype_of(array.dtype), self._dims(name, array.shape[1:]))
            for name, array in sorted(inputs.items())
        )
        try:
            layout = self._layout(description)
        except ConfigError as error:
            raise self._fault(str(error)) from None
        (verdict,) = layout.inspect([inputs])
        if isinstance(verdict, str):
            raise RequestError(verdict)
        return inputs, layout, verdict[1]

    def check_used_up(self, given: Mapping[str, Sequence[Any]], made: Collection[str]) -> None:
        """Applies the limits of each input that a hook was given and has not made again."""
        for name in given.keys() - made:
            declared = self._signature.inputs.get(name, _UNDECLARED)
            if declared.min_length or declared.max_length or declared.bounds:
                for row in given[name]:
                    self.describe({name: row})

    def _array(self, name: str, value: Any) -> Array:
        spelt = self._signature.inputs.get(name, _UNDECLARED).dtype
        try:
            array = _as_one_row(value, None if spelt is None else dtype_of(spelt))
        except (TypeError, ValueError) as error:
            raise self._fault(f"input '{name:.80}' {error}") from None
        return copy_value(array) if self._preprocessed else array

    def _dims(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        signature = self._signature
        declared = signature.inputs.get(name, _UNDECLARED)
        if declared.dims is not None:
            return tuple(declared.dims)
        # A built-in decoder states its dims, which are () for a Python object.
        built_in = isinstance(declared.decode, Decoder) and not self._preprocessed
        decoded = getattr(declared.decode, "_dims", None) if built_in else None
        if name in self._configured:
            sent = signature.element_dims(name) or ()
            if not declared.decode or decoded == ():
                return sent
            if decoded:
                return (*(() if sent == (1,) else sent), *decoded)
        elif decoded and len(decoded) == len(shape):
            return tuple(decoded)
        if not shape or (declared is _UNDECLARED and not self._pads_undeclared):
            return shape
        if signature.options.allowed_lengths:
            raise ConfigError(f"with allowed_lengths, input '{name}' needs tb.Input(dims=...)")
        return (-1, *shape[1:])

    def _new_layout(self, description: _Description) -> Layout:
        signature = self._signature
        allowed = tuple(signature.options.allowed_lengths)
        fields = []
        for name, dtype, dims in description:
            declared = dataclasses.replace(signature.inputs.get(name, _UNDECLARED), default=None)
            tensor = self._configured.get(name)
            ragged = signature.is_ragged(tensor) if tensor else declared.ragged is not False
            fields.append(InputField(name, dtype, dims, declared, allowed, ragged))
        return Layout(fields)


def _as_one_row(value: Any, dtype: DType | None) -> Array:
    if isinstance(value, np.ndarray | np.generic) or is_tensor(value):
        array = as_array(value.cpu() if is_tensor(value) else value)[None]
    elif isinstance(value, list | tuple | int | float):
        array = as_array([value], dtype)
        typed = isinstance(value, list | tuple) and value and hasattr(value[0], "dtype")
        if dtype is None and array.dtype == np.float64 and not typed:
            dtype = FP32  # This is how torch reads Python floats.
    else:
        array = np.fromiter([value], object, 1)
    if dtype is None or (dtype is BYTES and array.dtype == object):
        return array
    return cast(array, dtype)
