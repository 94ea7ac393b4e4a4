"""Sends a fixed list of requests to a server, and times it from the first to the last answer.

perf_analyzer idles for a second or more around each run. A race of slow models needs many short
rounds, and beside such models a Python client costs next to nothing.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import np_to_triton_dtype

from .rounds import interleave, progress, sized

Samples = Sequence[Mapping[str, np.ndarray]]


def inputs_of(sample: Mapping[str, np.ndarray]) -> list[Any]:
    inputs = [triton.InferInput(n, a.shape, np_to_triton_dtype(a.dtype)) for n, a in sample.items()]
    return [each.set_data_from_numpy(sample[each.name()]) for each in inputs]


def send_all(
    url: str, model: str, samples: Samples, callers: int, headers: Mapping[str, str] | None = None
) -> float:
    """Requests per second over gRPC. Each caller sends a request when its last is answered."""
    requests = list(map(inputs_of, samples))
    idle = threading.Semaphore(callers)
    errors = []

    def answered(result: object, error: Exception | None) -> None:
        if error:
            errors.append(error)
        idle.release()

    with triton.InferenceServerClient(url.removeprefix("grpc://")) as client:
        client.is_server_live(headers)  # This opens the connection before the clock starts.
        started = time.perf_counter()
        for inputs in requests:
            idle.acquire()
            client.async_infer(model, inputs, answered, headers=headers, client_timeout=300)
        for _ in range(callers):
            idle.acquire()
        seconds = time.perf_counter() - started
    if errors:
        raise errors[0]
    return len(requests) / seconds


def post_all(ask: Callable[[Any], object], samples: Sequence[Any], callers: int) -> float:
    """Requests per second with threads as callers, for servers that speak their own HTTP."""
    started = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        answers = list(pool.map(ask, samples))
    return len(answers) / (time.perf_counter() - started)


def race_samples(
    url: str,
    models: Sequence[str],
    samples: Samples,
    callers: int,
    rounds: int,
    headers: Mapping[str, str] | None = None,
) -> dict[str, list[float]]:
    """Each model's requests per second in each round, after one round of warm-up."""
    progress(f"   ({', '.join(models)})")
    samples = sized(samples, samples[:3])
    contenders = {m: lambda m=m: send_all(url, m, samples, callers, headers) for m in models}
    interleave(contenders, 1)
    return interleave(contenders, rounds)
