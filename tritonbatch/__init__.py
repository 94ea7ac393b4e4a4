"""Fast, correct batching for NVIDIA Triton's Python backend."""

import importlib
import pkgutil
from typing import TYPE_CHECKING, Any

from . import _log  # noqa: F401 (Inside Triton, this sets up the log and the text encoding.)
from ._errors import RequestError
from ._spec.declarations import Input, Output, State
from ._spec.options import Options

if TYPE_CHECKING:
    from . import decode
    from ._networks.interruptible import interruptible
    from ._networks.optimize.optimized import optimized
    from ._networks.unpad.unpadded import unpadded
    from ._tensors.batch import Batch
    from ._tensors.standalone import collate, split
    from .hosts._triton.batcher import Batcher
    from .hosts._triton.forward import forward
    from .hosts._triton.generator import Generator
    from .hosts._triton.model import Model, script
    from .hosts._triton.pipeline import Pipeline

# In a clone, this folder shadows the installed copy, which alone has the compiled kernel. Triton's
# stub looks in the working directory first, so that would happen to every model served from there.
__path__ = pkgutil.extend_path(__path__, __name__)

__all__ = [
    "Batch",
    "Batcher",
    "Generator",
    "Input",
    "Model",
    "Options",
    "Output",
    "Pipeline",
    "RequestError",
    "State",
    "collate",
    "decode",
    "forward",
    "interruptible",
    "optimized",
    "script",
    "split",
    "unpadded",
]

# Imported on first use, so that the client and the command line start without torch.
_LAZY = {
    "Batch": "._tensors.batch",
    "Batcher": ".hosts._triton.batcher",
    "Generator": ".hosts._triton.generator",
    "Model": ".hosts._triton.model",
    "Pipeline": ".hosts._triton.pipeline",
    "collate": "._tensors.standalone",
    "decode": ".decode",
    "forward": ".hosts._triton.forward",
    "interruptible": "._networks.interruptible",
    "optimized": "._networks.optimize.optimized",
    "script": ".hosts._triton.model",
    "split": "._tensors.standalone",
    "unpadded": "._networks.unpad.unpadded",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'tritonbatch' has no attribute {name!r}")
        module = importlib.import_module(_LAZY[name], __name__)
        value = globals()[name] = module if _LAZY[name] == f".{name}" else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return __all__
