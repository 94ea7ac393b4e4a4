"""Sets how many threads a model's libraries compute with."""

import contextlib
import dataclasses
import math
import os
import sys
from pathlib import Path

from .._spec.options import Options
from .arrays import torch_module

# Libraries read these when they are loaded, and ONNX Runtime when it makes a session.
_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ORT_INTRA_OP_NUM_THREADS",
)
_STATED_THREADS = os.environ.get("OMP_NUM_THREADS", "")  # As the server was started.


def are_threads_stated(options: Options) -> bool:
    return bool(options.instance_threads or options.torch_threads or _STATED_THREADS)


def with_default_threads(options: Options, instances: int) -> Options:
    """A model's instances share the cores, or a container's quota of them if that is less."""
    visible = cores = len(os.sched_getaffinity(0))
    with contextlib.suppress(OSError, ValueError):  # With no quota, the file says "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    share = max(cores // max(instances, 1), 1)
    if are_threads_stated(options) or share == visible:
        return options
    return dataclasses.replace(options, instance_threads=share)


def limit_threads(options: Options) -> None:
    """OpenMP keeps its limit for each thread, so every thread that runs the model calls this."""
    if count := options.instance_threads:
        import threadpoolctl

        os.environ.update(dict.fromkeys(_VARIABLES, str(count)))
        threadpoolctl.threadpool_limits(count)
        if "torch" in sys.modules:
            torch_module().set_threads(count)
    elif options.torch_threads and options.arrays == "torch":
        torch_module().set_threads(options.torch_threads)


def thread_limit(options: Options) -> int:
    """The most threads that the model computes with, once `limit_threads` has run."""
    if options.arrays == "torch":
        return int(torch_module().threads())
    stated = int(_STATED_THREADS) if _STATED_THREADS.isdigit() else len(os.sched_getaffinity(0))
    return options.instance_threads or stated


def use_threads(count: int) -> None:
    torch = torch_module()
    if count != torch.threads():
        torch.set_threads(count)
