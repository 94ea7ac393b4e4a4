"""Tries the config's `model_warmup` before Triton does.

If a warm-up sample with a `batch_size` above 1 fails, Triton 24.10 may crash, with all its models.
A load that the model refuses is harmless.
"""

import math
import struct
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..._engine.engine import Engine
from ..._engine.inline import Inline
from ..._errors import ConfigError, Failure
from ..._schedule.records import Request
from ..._spec.config import TensorConfig, reshaped
from ..._spec.dtypes import BYTES


def rehearse_warm_up(config: Mapping[str, Any], model_folder: Path, engine: Engine) -> None:
    if "sequence_batching" in config:
        return  # Those warm-up requests belong to no sequence, and so are never computed.
    tensors = {each["name"]: TensorConfig.read(each) for each in config["input"]}
    for sample in config.get("model_warmup", ()):
        if int(sample.get("batch_size", 1)) < 2:
            continue
        try:
            inputs = {
                name: _row(tensors[name], given, model_folder / "warmup")
                for name, given in sample.get("inputs", {}).items()
            }
        except (KeyError, OSError, ValueError, struct.error):
            continue  # Triton refuses a malformed sample itself, before it runs any.
        request = Request(None, inputs, time.monotonic(), {})
        if isinstance(reply := Inline(engine).answer([request]).get(request), Failure):
            raise ConfigError(
                f"the model_warmup sample '{sample.get('name', '')}' fails, which could crash "
                f"Triton: {reply.message}. Give it input that the model accepts, or remove it"
            )


def _row(tensor: TensorConfig, given: Mapping[str, Any], folder: Path) -> Any:
    """One row of the sample, as Triton would make it."""
    shape = (1, *map(int, given["dims"]))
    count, file = math.prod(shape), given.get("input_data_file")
    size = count * (4 if tensor.dtype is BYTES else tensor.dtype.storage.itemsize)
    if file:
        content = (folder / file).read_bytes()
    elif given.get("random_data") and tensor.dtype is not BYTES:
        content = np.random.default_rng().bytes(size)
    else:
        content = bytes(size)
    if tensor.dtype is BYTES:
        items, start = [], 0
        for _ in range(count):  # Each element follows its length.
            end = start + 4 + struct.unpack_from("<I", content, start)[0]
            items.append(content[start + 4 : end])
            start = end
        values = np.array(items, object)
    else:
        values = np.frombuffer(content, tensor.dtype.storage, count).copy()
    return values.reshape(reshaped(shape, 1, tensor.wire_dims, tensor.dims))
