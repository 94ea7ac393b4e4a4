"""What the batch strategy costs a model that itself costs almost nothing."""

import contextlib
import threading
from collections.abc import Iterator

import numpy as np
import tritonclient.grpc as grpc

from tritonbatch._cli.tools.perf_analyzer import Load
from tritonbatch._cli.tools.strategy import write_copy
from tritonbatch._strategy import FILE_NAME

from .rounds import Figure, mixed_lengths, ratio
from .serving import (
    add_model,
    input_file,
    race,
    require_same_answers,
    serve,
    token_rows,
    workspace,
)

# Two processes of the same model can differ by more than the strategy costs, so rounds are pooled
# over several starts of the server.
STARTS, ROUNDS, SECONDS = 6, 8, 1.2
# The strategy counts every request against this budget, but it is too large to end a list.
BUDGET = 10**9
NAMES = ("with", "without")


@contextlib.contextmanager
def _waking(url: str) -> Iterator[None]:
    """Sends each model a request every 20 ms, without waiting for the answer.

    With levels, Triton's batcher now and then sleeps until the next request, for up to 500 ms.
    Callers that all wait for their answers send none, and those pauses would swamp the figure.
    """
    ids = grpc.InferInput("input_ids", [1, 1], "INT64").set_data_from_numpy(np.ones((1, 1), int))
    done = threading.Event()

    def send(client: grpc.InferenceServerClient) -> None:
        while not done.wait(0.02):
            for name in NAMES:
                client.async_infer(name, [ids], lambda result, error: None)

    with grpc.InferenceServerClient(url.removeprefix("grpc://")) as client:
        thread = threading.Thread(target=send, args=(client,))
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def run() -> Iterator[Figure]:
    with workspace() as home:
        add_model(home, "with", "tiny", rows=128, levels=3, max_list_elements=BUDGET)
        add_model(home, "without", "tiny", rows=128, levels=3)
        write_copy(home / "models" / "with" / FILE_NAME)
        samples = token_rows(mixed_lengths(256))
        found: dict[str, list[float]] = {name: [] for name in NAMES}
        for _ in range(STARTS):
            with serve(home) as server:
                if server.log.count("Loading custom batching strategy") != 1:
                    raise RuntimeError("exactly one of the two models must have the strategy")
                url = server.url("grpc")
                require_same_answers([(url, name) for name in NAMES], samples[:16], "embedding")
                mixed = input_file(home, url, "with", samples)
                loads = {name: Load(url, name, mixed, 128) for name in NAMES}
                with _waking(url):
                    for name, rates in race(loads, ROUNDS, SECONDS).items():
                        found[name] += rates
        work = "tiny model with levels, batch strategy on against off"
        yield ratio(work, found["with"], found["without"], 0.98)
