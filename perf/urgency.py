"""Urgent requests beside bulk work, on models exactly as `tritonbatch new --from` writes them."""

import contextlib
import functools
import io
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from tritonbatch.client import Client

from .rounds import Figure, interleave, mixed_lengths, progress, ratio, sized
from .serving import SPEECH, add_pretrained, sentence, serve, workspace

MODELS = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "whisper": "openai/whisper-tiny",
}
URGENT, DEFAULT, BULK = 1, 2, 3
ALLOWANCE_SECONDS = 0.02
URGENT_SHARE = 0.04  # Of the time, the urgent requests would take this much on an idle server.


class Work(NamedTuple):
    """Each function takes a number, and makes a request that differs from those before it."""

    urgent: Callable[[int], dict[str, Any]]
    bulk: Callable[[int], dict[str, Any]]
    callers: int
    seconds: float


def chat(words: int, number: int, **settings: Any) -> dict[str, Any]:
    settings = {"ignore_eos": True} | settings
    return {"text_input": [sentence(words, number)], "sampling_parameters": [json.dumps(settings)]}


@functools.cache
def recording(seconds: int) -> bytes:
    sound, rate = soundfile.read(SPEECH, dtype="float32")
    file = io.BytesIO()
    soundfile.write(file, np.resize(np.pad(sound, (0, rate)), seconds * rate), rate, format="FLAC")
    return file.getvalue()


def texts(count: int, number: int) -> list[str]:
    return [sentence(each, number) for each in mixed_lengths(count, number)]


WORK = {
    "embed": Work(lambda n: {"text": sentence(12, n)}, lambda n: {"text": texts(30, n)}, 4, 8),
    "rerank": Work(
        lambda n: {"query": sentence(8, n), "passages": [[sentence(30, n)] * 5]},
        lambda n: {"query": sentence(8, n), "passages": [texts(30, n)]},
        4,
        12,
    ),
    "chat": Work(
        lambda n: chat(24, n, max_tokens=1), lambda n: chat(32, n, max_tokens=8 + n % 32), 16, 15
    ),
    "whisper": Work(lambda _: {"audio": recording(4)}, lambda _: {"audio": recording(240)}, 1, 30),
}


def ask(client: Client, inputs: dict[str, Any], level: int) -> float:
    """The seconds until the whole answer has come."""
    started = time.perf_counter()
    if "text_input" in inputs:
        list(client.stream(inputs, level))
    else:
        client.infer(inputs, level)
    return time.perf_counter() - started


@contextlib.contextmanager
def saturated(client: Client, work: Work) -> Iterator[Callable[[], float]]:
    """Keeps bulk work coming. Yields a function that gives its rate, once it is over."""

    def keep_asking(caller: int) -> tuple[int, float]:
        for count in itertools.count():
            if enough.is_set():
                break
            ask(client, work.bulk(count * work.callers + caller), BULK)
        return count, time.perf_counter() - started

    enough, started = threading.Event(), time.perf_counter()
    with ThreadPoolExecutor(work.callers) as pool:
        callers = [pool.submit(keep_asking, each) for each in range(work.callers)]
        try:
            time.sleep(0.5)
            yield lambda: sum(count / seconds for count, seconds in (c.result() for c in callers))
        finally:
            enough.set()


def urgent_times(client: Client, work: Work, gap: float, seconds: float) -> list[float]:
    random, end, times = np.random.default_rng(0), time.perf_counter() + seconds, []
    while time.perf_counter() < end:
        time.sleep(gap * random.uniform(0.5, 1.5))
        times.append(ask(client, work.urgent(len(times)), URGENT))
    return times


def beside_bulk(name: str, clients: dict[str, Client]) -> Iterator[Figure]:
    client, work = clients[name], WORK[name]
    other = "rerank" if name == "embed" else "embed"
    seconds = sized(work.seconds, 1)
    with saturated(client, work):  # The model learns its costs.
        time.sleep(seconds / 3)
    alone = min(ask(client, work.urgent(n), URGENT) for n in range(3))
    idle = urgent_times(client, work, 0.05, seconds / 4)
    with saturated(client, work) as undisturbed:
        time.sleep(seconds)
    with saturated(client, work) as disturbed:
        same = urgent_times(client, work, alone / URGENT_SHARE, seconds)
    with saturated(client, work):  # So few would make the slowest one the 95th percentile.
        same += urgent_times(client, work, max(3 * alone, 0.1), seconds)
    with saturated(clients[other], WORK[other]):
        another = urgent_times(client, work, max(3 * alone, 0.1), seconds / 2)
    idle, same, another = (float(np.percentile(each, 95)) for each in (idle, same, another))
    for where, p95, target in (("the same model", same, 2), ("another model", another, 1.3)):
        detail = f"{1000 * p95:.0f} against {1000 * idle:.0f} ms"
        title = f"{name}: urgent p95 less 20 ms, beside bulk work in {where}, against idle"
        yield Figure(title, [max(p95 - ALLOWANCE_SECONDS, 1e-3) / idle], target, True, detail)
    yield ratio(f"{name}: bulk throughput beside them", [disturbed()], [undisturbed()], 0.9)


def beside_a_stream(client: Client) -> Figure:
    short, worst = chat(12, 0, max_tokens=2), []
    alone = float(np.median([ask(client, short, DEFAULT) for _ in range(5)]))
    for its_level in (URGENT, DEFAULT, BULK):
        stream = client.stream(chat(12, 1, max_tokens=2000) | {"stream": [True]}, its_level)
        next(stream)
        for level in {URGENT, DEFAULT, BULK} - {its_level}:
            worst.append(float(np.median([ask(client, short, level) for _ in range(5)])))
        stream.close()
    work = "a short request beside a long stream, at the worst pair of levels, against alone"
    return Figure(work, [max(worst) / alone], 3, True, f"alone it takes {1000 * alone:.0f} ms")


def ending_early(client: Client) -> Figure:
    def rate(max_tokens: int) -> float:
        # Any of these common tokens ends a text, but not before its twelfth.
        settings = {"max_tokens": max_tokens, "min_tokens": 12, "stop": list("aeiou")}
        requests, started = [chat(24, n, **settings) for n in range(32)], time.perf_counter()
        with ThreadPoolExecutor(len(requests)) as pool:
            list(pool.map(lambda each: ask(client, each, DEFAULT), requests))
        return len(requests) / (time.perf_counter() - started)

    found = interleave({str(n): functools.partial(rate, n) for n in (8000, 100)}, 3)
    return ratio("32 chats that end early, max_tokens 8000 against 100", *found.values(), 1)


def measure(home: Path) -> Iterator[Figure]:
    for name, source in MODELS.items():
        add_pretrained(home, name, source)
    with serve(home, supply_strategy=True) as server, contextlib.ExitStack() as stack:
        clients = {name: stack.enter_context(Client(server.url("grpc"), name)) for name in MODELS}
        for name in MODELS:
            progress(f"   ({name})")
            yield from beside_bulk(name, clients)
        yield beside_a_stream(clients["chat"])
        yield ending_early(clients["chat"])


def run() -> Iterator[Figure]:
    with workspace() as home:
        for name in [each for each in os.environ if each.endswith("_NUM_THREADS")]:
            del os.environ[name]  # With nothing set, the models compete for all the cores.
        yield from measure(home)
