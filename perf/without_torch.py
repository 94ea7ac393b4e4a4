"""What a model of NumPy arrays saves at start-up by never importing torch."""

import time
from collections.abc import Iterator

from tritonbatch.client import Client

from .rounds import Figure, interleave, ratio
from .serving import add_files, memory, serve, workspace

CONFIG = """
backend: "python"
max_batch_size: 32
input { name: "x" data_type: TYPE_FP32 dims: [-1] allow_ragged_batch: true }
output { name: "y" data_type: TYPE_FP32 dims: [1] }
dynamic_batching { }
instance_group { kind: KIND_CPU }
"""
MODEL = """
import tritonbatch as tb

class TritonPythonModel(tb.Model):
    options = tb.Options(arrays=%r)

    def predict(self, batch):
        return {"y": batch["x"].sum(1)}
"""


def start(arrays: str) -> tuple[float, float]:
    """Milliseconds from starting the server to its first answer, and its private memory in MiB."""
    with workspace() as home:
        add_files(home, "total", CONFIG, MODEL % arrays)
        started = time.perf_counter()
        with serve(home) as server, Client(server.url("grpc"), "total") as client:
            if client.infer({"x": [1, 2]})["y"].item() != 3:
                raise RuntimeError(f"the model of {arrays} arrays gave a wrong answer")
            return 1000 * (time.perf_counter() - started), memory(server).private / 2**20


def run() -> Iterator[Figure]:
    found = interleave({arrays: lambda a=arrays: start(a) for arrays in ("numpy", "torch")}, 6)
    for index, (what, unit) in enumerate((("start-up time", "ms"), ("memory", "MiB"))):
        torch, numpy = ([each[index] for each in found[name]] for name in ("torch", "numpy"))
        yield ratio(f"{what} with torch, against without", torch, numpy, unit=unit)
