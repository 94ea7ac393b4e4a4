"""MiniLM on mixed lengths under PyTriton and TorchServe, against a per-request handler on each."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import urllib3

from tritonbatch._cli.tools.perf_analyzer import Load

from .rounds import Figure, interleave, mixed_lengths, ratio
from .servers import PYTRITON_HEADERS, pytriton, torchserve
from .serving import PEERS, input_file, race, require_same_answers, token_rows, workspace

CALLERS = 64
SAMPLES = token_rows(mixed_lengths(256))
HTTP = urllib3.PoolManager(maxsize=CALLERS, timeout=120)


def ask(url: str, sample: dict[str, np.ndarray]) -> list[list[float]]:
    return HTTP.request("POST", url, json={"input_ids": sample["input_ids"].tolist()}).json()[
        "embedding"
    ]


def throughput(url: str, passes: int = 1) -> float:
    """perf_analyzer cannot send ragged JSON to TorchServe, so threads make the load."""
    samples = list(itertools.chain.from_iterable([SAMPLES] * passes))
    started = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as pool:
        answers = list(pool.map(lambda sample: ask(url, sample), samples))
    return len(answers) / (time.perf_counter() - started)


def run() -> Iterator[Figure]:
    names = ("ours", "loop")
    with workspace() as home, pytriton(PEERS / "pytriton_server.py", home, names) as urls:
        url = urls["grpc"]
        require_same_answers([(url, name) for name in names], SAMPLES[:16], "embedding")
        path = input_file(home, url, "ours", SAMPLES)
        found = race(
            {n: Load(url, n, path, CALLERS, headers=PYTRITON_HEADERS, requests=256) for n in names},
            9,
        )
        yield ratio(
            "PyTriton: MiniLM, against a per-request function", found["ours"], found["loop"], 1.2
        )

    models = {name: [PEERS / f"torchserve_{name}.py", PEERS / "tokens.py"] for name in names}
    with workspace() as home, torchserve(home, models, "batchSize: 32\nmaxBatchDelay: 5") as url:
        np.testing.assert_allclose(*(ask(url + name, SAMPLES[0]) for name in names), atol=1e-4)
        for name in names:
            throughput(url + name, 2)
        found = interleave({name: lambda name=name: throughput(url + name) for name in names}, 9)
        yield ratio(
            "TorchServe: MiniLM, against a per-request handler", found["ours"], found["loop"], 1.2
        )
