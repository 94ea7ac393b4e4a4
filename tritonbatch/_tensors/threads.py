"""Sets how many threads a model's libraries compute with."""

import os
import sys

from .._spec.options import Options
from .arrays import torch_module

# Libraries read these when they are loaded, and ONNX Runtime when it makes a session.
_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "ORT_INTRA_OP_NUM_THREADS",
)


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
