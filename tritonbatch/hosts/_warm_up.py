"""Runs a compiled model on made-up batches at load, so that no request waits for a compile."""

import itertools
import math
import sys
import time
import types
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._engine.definition import Hooks
from .._engine.engine import Engine
from .._engine.reentry import reachable
from .._errors import ConfigError, text_of
from .._networks.modes import switched_on
from .._spec.declarations import Input
from .._spec.dtypes import BYTES, dtype_of
from .._spec.fields import InputField
from .._spec.signature import Signature
from .._tensors.describe import RowDescriber
from .._tensors.layout import Inputs, Layout

_FREE_ROWS, _FREE_LENGTHS = (1, 2, 3), (32, 33)  # These suffice for code with dynamic shapes.
_MOST_SHAPES = 512


def warm_up(engine: Engine, hooks: Hooks) -> None:
    compiled = compiled_parts(hooks)
    ours = [each for each in compiled if hasattr(each, "warm_up")]
    theirs = [each for each in compiled if each not in ours]
    options = engine.signature.options
    warmed = [each.warm_up() for each in ours]
    if all(warmed) and not (theirs and (options.allowed_rows or options.allowed_lengths)):
        return
    started, count = time.monotonic(), 0
    try:
        with switched_on("warming_up"):
            for layout, entries in itertools.islice(_batches(engine), _MOST_SHAPES):
                batch = engine.device.collate(layout, entries)
                batch.context = [{} for _ in entries]
                with engine.device.inference():
                    hooks.predict(batch)
                count += 1
    except Exception as error:
        engine.log.warning(
            f"the compiled model could not be warmed up on made-up input ({type(error).__name__}: "
            f"{text_of(error)}), so its first requests will be slow. Add model_warmup to the config"
        )
    else:
        engine.log.info(f"warmed up on {count} shapes in {time.monotonic() - started:.0f} s")


def require_a_living_device(engine: Engine) -> None:
    """A load may catch the error that has killed the CUDA context, and every request would fail."""
    try:
        engine.device.settle()
    except RuntimeError as error:
        raise ConfigError(f"loading the model has killed the CUDA context: {error}") from error


def compiled_parts(hooks: Hooks) -> list[Any]:
    """What `torch.compile` and `tb.optimized(compile=True)` have made, within `predict`'s reach."""
    if "torch._dynamo" not in sys.modules:
        return []
    return [
        each
        for each in {id(each): each for each in reachable([hooks.predict])}.values()
        if hasattr(type(each), "compiles")
        or (isinstance(each, types.FunctionType) and hasattr(each, "get_compiler_config"))
    ]


def needs_main_thread(engine: Engine, hooks: Hooks) -> bool:
    """Before torch 2.13, the author's own CUDA graphs fail on any other thread."""
    if not engine.device.is_asynchronous or sys.modules["torch"].__version__ >= "2.13":
        return False
    theirs = (each for each in compiled_parts(hooks) if not hasattr(each, "warm_up"))
    return any((each.get_compiler_config() or {}).get("triton.cudagraphs") for each in theirs)


def _batches(engine: Engine) -> Iterator[tuple[Layout, list[Inputs]]]:
    """A batch of each shape that the options allow. A network may take another path when no row is
    padded, so each comes with and without padding."""
    signature, planner = engine.signature, engine.planner
    if signature.state or not signature.batched:
        raise ConfigError("it has state, or no batches")
    options = signature.options
    describer = RowDescriber(signature, has_reader=False, has_preprocess=False)
    layout = Layout(signature.received)
    if signature.prepared:
        shapes = {f.name: f for f in _prepared_fields(signature)}
        lengths = options.allowed_lengths or _FREE_LENGTHS
        row = {name: _row(field, lengths[0])[0] for name, field in shapes.items()}
        layout = describer.describe(row)[1]
    # Inputs that share a mask have one length. Any others have every combination of lengths.
    keys = {f.name: (f.declared.mask or f.declared.lengths or "") for f in layout.fields if f.axes}
    free = sorted(set(keys.values()))
    for sizes in itertools.product(options.allowed_lengths or _FREE_LENGTHS, repeat=len(free)):
        length_of = {name: sizes[free.index(key)] for name, key in keys.items()}
        full, short = (
            {f.name: _row(f, length_of.get(f.name, 0) - less * f.ragged) for f in layout.fields}
            for less in (0, 1)
        )
        size = tuple(full[f.name].shape[axis] for f in layout.fields for axis in f.axes)
        for rows in options.allowed_rows or _FREE_ROWS:
            if planner.fits(rows, size, layout.geometry):
                yield layout, [full] * rows
                if keys and (rows > 1 or options.allowed_lengths):
                    yield layout, [*[full] * (rows - 1), short]


def _prepared_fields(signature: Signature) -> Iterator[InputField]:
    """The inputs after decoders and hooks, as far as the declarations tell them."""
    used_up = {getattr(each.decode, "_after", None) for each in signature.inputs.values()}
    sent = {} if signature.makes_inputs else signature.config.inputs
    aligned = {
        n for each in signature.inputs.values() for n in getattr(each.decode, "_aligned", ())
    }
    for name in {**sent, **signature.inputs}.keys() - used_up:
        declared = signature.inputs.get(name, Input())
        tensor = None if declared.decode else signature.config.inputs.get(name)
        dims = declared.dims or getattr(declared.decode, "_dims", None)
        dims = dims or (tensor.dims if tensor else None)
        spelt = declared.dtype or getattr(declared.decode, "_dtype", None)
        spelt = np.int64 if name in aligned else spelt
        dtype = dtype_of(spelt) if spelt is not None else tensor.dtype if tensor else None
        if dims is None or dtype is None:
            raise ConfigError(f"input '{name}' has no tb.Input(dims=..., dtype=...)")
        yield InputField(name, dtype, tuple(dims), declared)


def _row(field: InputField, length: int) -> Any:
    """One row of zeros, or of the nearest value and length that the declaration allows."""
    declared = field.declared
    length = int(min(max(length, declared.min_length, 1), declared.max_length or math.inf))
    low, high = field.bounds or (0, 0)
    value = b"" if field.dtype is BYTES else min(max(0, low), high)
    shape = [1, *(length if size < 0 else size for size in field.dims)]
    return np.full(shape, value, field.dtype.storage)
