"""How many gRPC cancellations Triton survives at random moments, with no tritonbatch in the model.

Triton 24.10 crashes after some thousands. That is why the soak chooses its moments.
"""

import random
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from .callers import inputs_of
from .rounds import Figure, progress, sized
from .serving import add_files, serve, workspace

CONFIG = """
backend: "python"
max_batch_size: 128
input { name: "x" data_type: TYPE_INT64 dims: [1] }
output { name: "y" data_type: TYPE_INT64 dims: [1] }
dynamic_batching { }
instance_group { kind: KIND_CPU }
"""
MODEL = """
import time
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        time.sleep(0.002)
        return [pb.InferenceResponse([pb.Tensor("y", r.inputs()[0].as_numpy())]) for r in requests]
"""
CALLERS = 32


def cancellations_survived(most: int) -> int:
    def done(result: Any, error: Any) -> None:
        nonlocal cancelled
        cancelled += error is not None and "CANCELLED" in error.status()
        room.release()

    cancelled, room, recent = 0, threading.Semaphore(CALLERS), deque[Any](maxlen=2 * CALLERS)
    inputs, seeded = inputs_of({"x": np.ones((1, 1), np.int64)}), random.Random(0)
    with workspace() as home:
        add_files(home, "plain", CONFIG, MODEL)
        with serve(home) as server:
            client = triton.InferenceServerClient(server.url("grpc").removeprefix("grpc://"))
            # The server has hung if nothing comes back for ten seconds.
            while cancelled < most and server.process.poll() is None and room.acquire(timeout=10):
                recent.append(client.async_infer("plain", inputs, done))
                seeded.choice(recent).cancel()
            progress(f"   ({cancelled:,} cancelled, exit status {server.process.poll()})")
    return cancelled


def run() -> Iterator[Figure]:
    most = sized(50_000, 200)
    counts = [cancellations_survived(most) for _ in range(sized(3, 1))]
    yield Figure(f"cancellations that Triton survives, of at most {most:,}", counts, unit="")
