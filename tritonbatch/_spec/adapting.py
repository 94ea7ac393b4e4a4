"""Turns the config that clients see into the one that the model works with.

`join=` gives rows to a model that has none, and `trim=` makes a padded axis a variable one.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from .._errors import ConfigError
from .config import ModelConfig, TensorConfig
from .declarations import Input
from .fields import variable_axes
from .options import Options

_JOINED_ROWS = 32  # The most rows in a call under `join=`, unless max_rows says otherwise.


class Trim(NamedTuple):
    """One input that says where a client's padding lies, and the inputs that it applies to."""

    source: str
    is_mask: bool  # Otherwise it holds lengths.
    left: bool
    axes: dict[str, tuple[int, ...]]  # For each input to cut, its axes, counting the rows as 0.


def with_controls(config: ModelConfig) -> ModelConfig:
    """A sequence's control inputs are inputs like any other."""
    controls = config.sequences.controls if config.sequences else ()
    return replace(config, inputs={**config.inputs, **{c.tensor.name: c.tensor for c in controls}})


def joined(config: ModelConfig, inputs: Mapping[str, Input], options: Options) -> ModelConfig:
    if not options.join:
        return config
    if config.max_batch_size:
        raise ConfigError(
            f"join= is for max_batch_size: 0, and this model has {config.max_batch_size}, so "
            "Triton forms its batches already. Remove join="
        )

    def with_rows(tensor: TensorConfig) -> TensorConfig:
        first = int(options.join == "rows")
        # No config can say whether such an input may be padded, so it takes a declaration.
        ragged = tensor.ragged or (tensor.name in inputs and _asks_for_padding(inputs[tensor.name]))
        dims, wire_dims = tensor.dims[first:], tensor.wire_dims[first:]
        return replace(tensor, dims=dims, wire_dims=wire_dims, ragged=ragged)

    return replace(
        config,
        max_batch_size=options.max_rows or _JOINED_ROWS,
        inputs={name: with_rows(tensor) for name, tensor in config.inputs.items()},
        outputs={name: with_rows(tensor) for name, tensor in config.outputs.items()},
    )


def _asks_for_padding(declared: Input) -> bool:
    """A declaration that only sets limits or a default says nothing of padding."""
    limits = declared.min_length or declared.max_length or declared.bounds
    padding = (declared.mask, declared.lengths, declared.packed, declared.trim, declared.decode)
    is_stated = any(padding) or declared.pad != 0 or declared.side == "left"
    return is_stated or not (limits or declared.default is not None)


def find_trims(config: ModelConfig, inputs: Mapping[str, Input]) -> list[Trim]:
    trims: dict[str, Trim] = {}
    for name, declared in inputs.items():
        if not declared.trim:
            continue
        tensor, source = config.inputs.get(name), config.inputs.get(declared.trim)
        if not tensor or not source or not tensor.dims:
            raise ConfigError(
                f"input '{name}' has trim='{declared.trim}', expected both among the config's "
                f"inputs, {list(config.inputs)}"
            )
        axes = variable_axes(tensor.dims) or _padded_axes(tensor.dims, source.dims)
        is_mask = source.dims == tuple(tensor.dims[axis - 1] for axis in axes)
        holds_lengths = source.dims in ((), (len(axes),)) and source.dtype.kind in "iu"
        if source.dtype.kind == "O" or not (is_mask or holds_lengths):
            raise ConfigError(
                f"input '{name}' has dims {list(tensor.dims)}, and '{source.name}' is "
                f"{source.dtype.name} {list(source.dims)}, expected a mask of its variable axes or "
                "an integer length for each"
            )
        mask_axes = {source.name: tuple(range(1, len(axes) + 1))} if is_mask else {}
        left = declared.side == "left"
        trim = trims.setdefault(source.name, Trim(source.name, is_mask, left, mask_axes))
        if (trim.is_mask, trim.left) != (is_mask, left):
            raise ConfigError(f"the inputs with trim='{source.name}' differ in side. Give them one")
        trim.axes[name] = axes
    _refuse_open_inputs(config, inputs, list(trims.values()))
    return list(trims.values())


def _padded_axes(dims: tuple[int, ...], source: tuple[int, ...]) -> tuple[int, ...]:
    """Where all dims are fixed: the first axes, as many as the mask has."""
    return tuple(range(1, len(source) + 1)) if source and dims[: len(source)] == source else (1,)


def _refuse_open_inputs(
    config: ModelConfig, inputs: Mapping[str, Input], trims: list[Trim]
) -> None:
    trimmed = {name: trim.source for trim in trims for name in trim.axes}
    for other in config.inputs.keys() - inputs.keys() - trimmed.keys() - set(trimmed.values()):
        for name, source in trimmed.items():
            if config.inputs[other].dims[:1] == config.inputs[name].dims[:1]:
                raise ConfigError(
                    f"input '{other}' may line up with '{name}', which is trimmed. Add to inputs: "
                    f'"{other}": tb.Input(trim="{source}"), or tb.Input() to leave it whole'
                )


def trimmed(config: ModelConfig, inputs: Mapping[str, Input], trims: list[Trim]) -> ModelConfig:
    """The config with each trimmed axis variable, and with each `ragged=` applied."""
    tensors = dict(config.inputs)
    for name, axes in (item for trim in trims for item in trim.axes.items()):
        dims = tuple(
            -1 if axis in axes else size for axis, size in enumerate(tensors[name].dims, 1)
        )
        tensors[name] = replace(tensors[name], dims=dims, ragged=True)
    for name, declared in inputs.items():
        if name in tensors and declared.ragged is not None:
            tensors[name] = replace(tensors[name], ragged=declared.ragged)
    return replace(config, inputs=tensors)
