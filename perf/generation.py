"""Streamed text from distilgpt2: continuous batching against a loop and against fixed batches."""

import itertools
import queue
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tritonclient.grpc as triton

from tritonbatch.client._protocols import is_final

from .callers import inputs_of
from .rounds import Figure, interleave, ratio, sized
from .serving import add_model, sentence, serve, workspace

CALLERS, PROMPTS, ROUNDS = 16, 64, 4
URGENT = 1


class Token(NamedTuple):
    request: int
    value: int
    is_last: bool
    arrived: float


class Stream:
    """One gRPC stream, which carries any number of requests at once."""

    def __init__(self, url: str, model: str) -> None:
        self._model = model
        self._results: queue.SimpleQueue = queue.SimpleQueue()
        self.client = triton.InferenceServerClient(url.removeprefix("grpc://"))
        self.client.start_stream(
            lambda result, error: self._results.put((result, error, time.perf_counter()))
        )

    def send(self, number: int, prompt: str, count: int, priority: int = 0) -> None:
        sample = {"prompt": np.array([[prompt]], object), "max_tokens": np.int32([[count]])}
        self.client.async_stream_infer(
            self._model, inputs_of(sample), request_id=str(number), priority=priority
        )

    def receive(self) -> Token:
        result, error, arrived = self._results.get(timeout=120)
        if error:
            raise error
        number = int(result.get_response().id)
        return Token(number, result.as_numpy("token").item(), is_final(result), arrived)


def draw(seed: int) -> list[tuple[str, int]]:
    """Prompts, each with its number of new tokens."""
    random, size = np.random.default_rng(seed), sized(PROMPTS, 3)
    words = random.lognormal(2.6, 0.6, size).astype(int).clip(1)
    counts = random.lognormal(2.8, 0.8, size).astype(int).clip(2, 96)
    return [
        (sentence(n, seed * size + i), count)
        for i, (n, count) in enumerate(zip(words, counts, strict=True))
    ]


def generate(url: str, model: str, work: list[tuple[str, int]]) -> tuple[float, dict[int, list]]:
    """Tokens per second, and each request's tokens. A caller sends again when it is answered."""
    stream, waiting, tokens = Stream(url, model), enumerate(work), defaultdict(list)
    with stream.client:
        started, unfinished = time.perf_counter(), len(work)
        for number, each in itertools.islice(waiting, CALLERS):
            stream.send(number, *each)
        while unfinished:
            token = stream.receive()
            tokens[token.request].append(token.value)
            unfinished -= token.is_last
            for number, each in itertools.islice(waiting, token.is_last):
                stream.send(number, *each)
        return sum(map(len, tokens.values())) / (time.perf_counter() - started), tokens


def urgent_wait(url: str, seed: int) -> list[float]:
    """The steps that urgent requests wait for a first token, beyond the time of their prompt.

    Long generations fill every place in the call meanwhile.
    """
    stream, prompt, waits = Stream(url, "ours"), sentence(14, seed), []

    def first_token(number: int) -> float:
        sent = time.perf_counter()
        stream.send(number, prompt, 1, URGENT)
        return next(t for t in iter(stream.receive, None) if t.request == number).arrived - sent

    def arrivals() -> Iterator[float]:
        return (token.arrived for token in iter(stream.receive, None) if token.request == 0)

    alone = statistics.median(first_token(100) for _ in range(5))
    for number in range(CALLERS):
        stream.send(number, sentence(14, number), 400)
    for number in range(100, 100 + sized(20, 2)):
        step = statistics.median(np.diff(list(itertools.islice(arrivals(), 5))))
        time.sleep(np.random.default_rng(number).uniform(0, step))
        waits.append((first_token(number) - alone) / step)
    stream.client.stop_stream(cancel_requests=True)
    return waits


def urgent_among_prompts(url: str, model: str, slice_seconds: float) -> Figure:
    """The time slices that an urgent first token waits beside nine long prompts."""
    stream, prompt, waits = Stream(url, model), sentence(5, 0), []

    def first_token(number: int) -> float:
        sent = time.perf_counter()
        stream.send(number, prompt, 1, URGENT)
        return next(t for t in iter(stream.receive, None) if t.request == number).arrived - sent

    alone = statistics.median(first_token(100) for _ in range(5))
    for trial in range(sized(6, 1)):
        for number in range(9):
            stream.send(number, sentence(500, 9 * trial + number), 1)
        time.sleep(0.05 + 0.13 * trial)
        waits.append((first_token(100) - alone) / slice_seconds)
        stream.send(99, sentence(500, 99 + trial), 2)  # It ends after the other bulk requests.
        next(t for t in iter(stream.receive, None) if t.request == 99 and t.is_last)
    stream.client.stop_stream()
    work = "time slices until an urgent first token beside nine prompts of 500, at the most"
    return Figure(work, [max(waits)], 2, True, f"the median is {statistics.median(waits):.2f}", "")


def run() -> Iterator[Figure]:
    names = ("ours", "loop", "fixed")
    with workspace() as home:
        add_model(home, "ours", "generate")
        add_model(home, "sliced", "generate", time_slice_ms=200)
        for style in names[1:]:
            add_model(home, style, "generate", "generate.py", style=style)
        with serve(home, supply_strategy=True) as server:
            url = server.url("grpc")
            tokens = [generate(url, name, draw(99)[:6])[1] for name in names]
            if not tokens[0] == tokens[1] == tokens[2]:
                raise RuntimeError("the contenders gave different tokens")
            seeds = {name: itertools.count() for name in names}
            found = interleave(
                {n: lambda n=n: generate(url, n, draw(next(seeds[n])))[0] for n in names}, ROUNDS
            )
            work = f"generate, {CALLERS} callers, against"
            yield ratio(f"{work} the loop", found["ours"], found["loop"], 2, "tokens/s")
            yield ratio(f"{work} fixed batches", found["ours"], found["fixed"], 1.4, "tokens/s")
            yield urgent_among_prompts(url, "sliced", 0.2)
            waits = urgent_wait(url, 0)
    work = "steps until an urgent request's first token, beyond its prompt, at the most"
    yield Figure(work, [max(waits)], 3, True, f"the median is {statistics.median(waits):.2f}", "")
