"""The host for PyTriton: `triton.bind("name", **batched(predict, ...))`."""

import dataclasses
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pytriton.model_config import ModelConfig as PyTritonConfig
from pytriton.model_config import Tensor
from pytriton.model_config.generator import ModelConfigGenerator

from .._engine.definition import Definition, Hooks
from .._engine.records import Reply
from .._errors import ConfigError, Failure
from .._schedule.records import Request
from .._spec.config import ERROR_OUTPUT, ModelConfig, TensorConfig
from .._spec.declarations import Input, Output
from .._spec.dtypes import BYTES, dtype_of
from .._spec.options import Options
from .._tensors.batch import Batch, Results
from ._plain import PlainInstance

__all__ = ["batched"]


class _Ragged(tuple[int, ...]):
    """The shape of an input that is to get `allow_ragged_batch`."""


@functools.cache
def _teach_ragged() -> None:
    """PyTriton's Tensor has no ragged flag, so its config writer learns to set one for our shapes.

    Other models' configs come out as before.
    """
    write = ModelConfigGenerator.get_config

    def get_config(generator: Any) -> Any:
        config = write(generator)
        for entry, spec in zip(
            config.get("input", ()), generator._config.inputs or (), strict=True
        ):
            if isinstance(spec.shape, _Ragged):
                entry["allow_ragged_batch"] = True
        return config

    ModelConfigGenerator.get_config = get_config


def _described(tensors: Sequence[Any]) -> dict[str, TensorConfig]:
    described = {}
    for tensor in tensors:
        if not tensor.name:
            raise ConfigError(f"{tensor} has no name. Add: name=...")
        dtype = BYTES if tensor.dtype in (bytes, np.bytes_) else dtype_of(tensor.dtype)
        dims = tuple(tensor.shape)
        described[tensor.name] = TensorConfig(
            tensor.name, dtype, dims, dims, bool(tensor.optional), ragged=-1 in dims
        )
    return described


def _requests(handles: list[Any]) -> list[Request]:
    now = time.monotonic()
    return [
        Request(
            each,
            each.data,
            now,
            each.parameters or {},
            getattr(each, "requested_output_names", None) or None,
        )
        for each in handles
    ]


def _response(reply: Reply) -> dict[str, Any]:
    failure, outputs = (reply, {}) if isinstance(reply, Failure) else (None, reply)
    empty = [name for name, array in outputs.items() if not array.size]
    if empty and not os.environ.get("PYTRITON_NO_TENSORSTORE"):
        # Its shared-memory store would fail the whole list.
        text = f"output '{empty[0]}' is empty, which needs PYTRITON_NO_TENSORSTORE=1 on the server"
        failure = Failure("INTERNAL", text)
    if failure:
        # An exception would fail the whole list too, with a traceback for every client.
        encoded = f"{failure.code}: {failure.message}".encode(errors="backslashreplace")
        return {ERROR_OUTPUT: np.array([[encoded]], dtype=object)}
    # PyTriton looks at the first element of an object array, even of an empty one.
    return (
        outputs
        if not empty
        else outputs | {name: np.empty(outputs[name].shape, "S1") for name in empty}
    )


def batched(
    predict: Callable[[Batch], Any],
    input_tensors: Sequence[Tensor],
    output_tensors: Sequence[Tensor],
    config: PyTritonConfig | None = None,
    *,
    inputs: Mapping[str, Input] | None = None,
    outputs: Mapping[str, Output] | None = None,
    options: Options | None = None,
    device: Any = "cpu",
    check: Callable[[Batch], Any] | None = None,
    preprocess: Callable[[Batch], Mapping[str, Any]] | None = None,
    postprocess: Callable[[Any, Batch], Any] | None = None,
    fan_out: Callable[[Batch], Mapping[str, Any]] | None = None,
    fan_in: Callable[[Results], Mapping[str, Any]] | None = None,
) -> dict[str, Any]:
    """The keyword arguments of `Triton.bind` for a function of one padded batch.

    The tensors and `config` are PyTriton's own; the rest is as for `tb.Batcher`. PyTriton has no
    error for one request of a list, so a failed request gets the output `tritonbatch_error` and no
    other. `tritonbatch.client` raises it as an InferenceError.
    """
    config = config or PyTritonConfig()
    if config.decoupled or not config.batching:
        raise ConfigError("batched() needs a ModelConfig with batching=True and decoupled=False")
    described = ModelConfig(
        max_batch_size=config.max_batch_size,
        response_cache=bool(config.response_cache),
        inputs=_described(input_tensors),
        outputs=_described(output_tensors),
        levels=config.batcher.priority_levels,
        default_level=config.batcher.default_priority_level,
    )
    hooks = Hooks(
        predict=predict,
        check=check,
        preprocess=preprocess,
        postprocess=postprocess,
        fan_out=fan_out,
        fan_in=fan_in,
    )
    instance = PlainInstance(
        Definition(described, hooks, inputs, outputs, options, device), "PyTriton"
    )

    def infer(requests: list[Any]) -> list[dict[str, Any]]:
        return list(map(_response, instance.answer(_requests(requests))))

    _teach_ragged()
    return {
        "infer_func": infer,
        "inputs": [
            dataclasses.replace(each, shape=_Ragged(each.shape)) if -1 in each.shape else each
            for each in input_tensors
        ],
        "outputs": [*output_tensors, Tensor(name=ERROR_OUTPUT, dtype=object, shape=(1,))],
        "config": config,
    }
