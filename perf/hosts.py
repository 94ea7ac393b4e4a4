"""tritonbatch under PyTriton and TorchServe, against other code on the same server."""

from collections.abc import Iterator

import numpy as np
import urllib3

from tritonbatch._cli.tools.perf_analyzer import Load

from .callers import post_all, race_samples
from .rounds import Figure, interleave, mixed_lengths, ratio, sized
from .servers import PYTRITON_HEADERS, pytriton, torchserve
from .serving import PEERS, input_file, race, require_same_answers, token_rows, workspace

CALLERS = 64
SAMPLES = token_rows(mixed_lengths(sized(96, 4)))
HTTP = urllib3.PoolManager(maxsize=CALLERS, timeout=120)


def ask(url: str, sample: dict[str, np.ndarray]) -> list[list[float]]:
    return HTTP.request("POST", url, json={"input_ids": sample["input_ids"].tolist()}).json()[
        "embedding"
    ]


def throughput(url: str) -> float:
    return post_all(lambda sample: ask(url, sample), SAMPLES, CALLERS)


def run() -> Iterator[Figure]:
    names, tiny = ("ours", "loop"), ("ours_tiny", "stacked")
    with workspace() as home, pytriton(PEERS / "pytriton_server.py", home, names + tiny) as urls:
        url = urls["grpc"]
        require_same_answers([(url, name) for name in names], SAMPLES[:16], "embedding")
        found = race_samples(url, names, SAMPLES, CALLERS, 6, PYTRITON_HEADERS)
        yield ratio(
            "PyTriton: MiniLM, against a per-request function", found["ours"], found["loop"], 1.2
        )

        # @batch cannot pad, so it gets the equal lengths that let it batch.
        require_same_answers([(url, name) for name in tiny], SAMPLES[:16], "embedding")
        equal = input_file(home, url, "stacked", token_rows([40] * 64))
        found = race({n: Load(url, n, equal, 128, headers=PYTRITON_HEADERS) for n in tiny}, 9, 1)
        work = "PyTriton: tiny model, equal lengths, against its @batch"
        yield ratio(work, found["ours_tiny"], found["stacked"], 1.0)

    models = {name: [PEERS / f"torchserve_{name}.py", PEERS / "tokens.py"] for name in names}
    with workspace() as home, torchserve(home, models, "batchSize: 32\nmaxBatchDelay: 5") as url:
        np.testing.assert_allclose(*(ask(url + name, SAMPLES[0]) for name in names), atol=1e-4)
        for name in names:
            throughput(url + name)
        found = interleave({name: lambda name=name: throughput(url + name) for name in names}, 6)
        yield ratio(
            "TorchServe: MiniLM, against a per-request handler", found["ours"], found["loop"], 1.2
        )
