"""Half a million requests, each with its own marker and 1% of them bad."""

import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import tritonclient.grpc as triton

from .rounds import Figure, mixed_lengths
from .serving import memory, serve, workspace

REQUESTS = 500_000
CONFIG = """
backend: "python"
max_batch_size: 128
input { name: "x" data_type: TYPE_INT64 dims: [-1] allow_ragged_batch: true }
output { name: "y" data_type: TYPE_INT64 dims: [-1] }
dynamic_batching { }
instance_group { kind: KIND_CPU }
"""
MODEL = """
import tritonbatch as tb

class TritonPythonModel(tb.Model):
    inputs = {"x": tb.Input(bounds=(-1, 10**12), lengths="n")}
    outputs = {"y": tb.Output(like="x")}

    def predict(self, batch):
        if (batch["x"] == -1).any():
            raise tb.RequestError("holds -1")
        return {"y": batch["x"] + batch["n"][:, None]}
"""
LENGTHS = mixed_lengths(1009)


def request(number: int) -> np.ndarray:
    """One in 200 breaks the bounds, and one in 200 makes the model raise."""
    rows, length = 1 + number % 3, LENGTHS[number % len(LENGTHS)]
    x = number * 1000 + np.arange(rows * length).reshape(rows, length)
    if number % 100 == 37:
        x[-1, -1] = -1 - number // 100 % 2
    return x


def run() -> Iterator[Figure]:
    answers = np.zeros(REQUESTS, np.int64)
    wrong = []
    room = threading.Semaphore(128)

    def receive(number: int, x: np.ndarray, result: Any, error: Any) -> None:
        if x[-1, -1] < 0:
            right = f"holds {x[-1, -1]}" in str(error)
        else:
            right = error is None and np.array_equal(result.as_numpy("y"), x + x.shape[1])
        answers[number] += 1
        if not right:
            wrong.append(number)
        room.release()

    with workspace() as home:
        (home / "models/soak/1").mkdir(parents=True)
        (home / "models/soak/config.pbtxt").write_text(CONFIG)
        (home / "models/soak/1/model.py").write_text(MODEL)
        with serve(home) as server:
            client = triton.InferenceServerClient(server.url("grpc").removeprefix("grpc://"))
            sizes = []
            for number in range(REQUESTS):
                if not room.acquire(timeout=30):
                    break
                x = request(number)
                inputs = [triton.InferInput("x", list(x.shape), "INT64").set_data_from_numpy(x)]
                client.async_infer("soak", inputs, functools.partial(receive, number, x))
                if number + 1 in (REQUESTS // 5, REQUESTS):
                    sizes.append(memory(server))
            for _ in range(128):
                room.acquire(timeout=1)
            # A client cannot see a second answer, but the server counts every one.
            counted = client.get_inference_statistics("soak").model_stats[0].inference_stats
            doubled = max(0, counted.success.count + counted.fail.count - REQUESTS)
    faults = {"wrong": len(wrong), "lost": int((answers == 0).sum()), "doubled": doubled}
    detail = ", ".join(f"{count} {kind}" for kind, count in faults.items())
    yield Figure(f"faulty answers in {REQUESTS:,}", [sum(faults.values())], 0, True, detail, "")
    for index, kind in enumerate(("memory", "shared memory")):
        early, late = sizes[0][index], sizes[-1][index]
        detail = f"{late >> 20} against {early >> 20} MiB"
        yield Figure(
            f"{kind} at the end, against after 100,000", [late / early], 1.02, True, detail
        )
