"""Whether this machine and its packages can serve a model."""

import importlib.util
import math
import shutil
from collections.abc import Iterator

import numpy as np

from ..._spec.config import ModelConfig
from ..._spec.dtypes import BYTES
from .server import embedded_root

_BASE_BYTES = 1 << 20  # what Triton reserves for each instance at first


def report(config: ModelConfig, instances: int, length: int = 512) -> Iterator[tuple[str, str]]:
    """`(verdict, text)` pairs, where the verdict is "ok", "warning" or "error".

    `length` is assumed for one variable axis of each tensor, or as the bytes of a BYTES element.
    """
    yield _numpy(config)
    built = importlib.util.find_spec("tritonbatch._device_kernel") is not None
    yield "ok", f"the host kernel is in use; the CUDA kernel is {'built' if built else 'not built'}"
    yield _shared_memory(config, instances, length)


def _numpy(config: ModelConfig) -> tuple[str, str]:
    name = f"NumPy {np.__version__}"
    if np.__version__.startswith("1."):
        return "ok", f"{name} works with every Triton release"
    tensors = (*config.inputs.values(), *config.outputs.values())
    if not any(tensor.dtype is BYTES for tensor in tensors):
        return "ok", f"{name}: before Triton 24.11, tensors take a slower way, through DLPack"
    embedded = embedded_root() is not None and shutil.which("tritonserver") is None
    which = "the embedded Triton" if embedded else "a Triton before 24.11"
    text = f"{name}: {which} cannot carry BYTES with it. Run: pip install 'numpy<2'"
    return "error" if embedded else "warning", text


def _shared_memory(config: ModelConfig, instances: int, length: int) -> tuple[str, str]:
    """A whole batch's inputs and outputs lie in /dev/shm at once."""
    tensors = (*config.inputs.values(), *config.outputs.values())
    row = sum(
        math.prod(size for size in tensor.dims if size > 0)
        * (length if -1 in tensor.dims or tensor.dtype is BYTES else 1)
        * (1 if tensor.dtype is BYTES else tensor.dtype.storage.itemsize)
        for tensor in tensors
    )
    needed = instances * (_BASE_BYTES + row * max(config.max_batch_size, 1))
    free = shutil.disk_usage("/dev/shm").free
    text = f"shared memory: full batches need at least {needed / 2**20:.0f} MiB"
    if any(-1 in tensor.dims or tensor.dtype is BYTES for tensor in tensors):
        text += f" at a length of {length}"
    text += f", and /dev/shm has {free / 2**20:.0f} MiB free"
    return ("ok", text) if needed < free else ("warning", f"{text}. Enlarge it, as with --shm-size")
