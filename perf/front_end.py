"""OpenAI's API against gRPC on the same server, and a step with a JSON schema against one
without."""

import contextlib
import functools
import http.client
import json
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from tritonbatch._cli.tools.server import LOOPBACK, Server, free_ports
from tritonbatch.client import Client

from .callers import post_all
from .rounds import Figure, interleave, mixed_lengths, ratio, sized
from .serving import add_pretrained, sentence, serve, workspace
from .urgency import MODELS

# Strings cost most, since nearly every token must be tried. These cannot end within the tokens.
SCHEMA = {"type": "array", "minItems": 500, "items": {"type": "object", "required": ["text"]}}
SCHEMA["items"]["properties"] = {"text": {"type": "string"}}
_connections = threading.local()


@contextlib.contextmanager
def front_end(server: Server) -> Iterator[int]:
    """Yields its port."""
    (port,) = free_ports(1)
    command = [
        "-m",
        "tritonbatch",
        "openai",
        f"--url={server.url('grpc')}",
        f"--openai-port={port}",
    ]
    with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield port
        finally:
            process.terminate()


def post(port: int, route: str, body: Any) -> http.client.HTTPResponse:
    """Each thread keeps its connection, until the server may have closed it for being idle."""
    connection, used = vars(_connections).get(str(port), (None, 0))
    if not connection or time.monotonic() - used > 2:
        connection = http.client.HTTPConnection(LOOPBACK, port)
    connection.request(
        "POST", route, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    reply = connection.getresponse()
    vars(_connections)[str(port)] = connection, time.monotonic()
    assert reply.status == 200, reply.read()
    return reply


def throughput(
    work: str, ways: dict[str, Any], texts: list[str], callers: int, rounds: int
) -> Figure:
    timed = {name: functools.partial(post_all, ask, texts, callers) for name, ask in ways.items()}
    interleave(timed, 1)
    return ratio(work, *interleave(timed, rounds).values(), 0.9)


def added_time(work: str, ways: dict[str, Callable[[str], float]]) -> Figure:
    found = interleave({k: functools.partial(ask, sentence(12, 0)) for k, ask in ways.items()}, 101)
    added = [1000 * (ours - plain) for ours, plain in zip(*found.values(), strict=True)]
    detail = " against ".join(f"{1000 * statistics.median(each):.1f}" for each in found.values())
    return Figure(work, added, 3, True, f"{detail} ms", " ms")


def embeddings(port: int, client: Client) -> Iterator[Figure]:
    def over_http(text: str) -> float:
        started, body = time.perf_counter(), {"model": "embed", "encoding_format": "base64"}
        json.load(post(port, "/v1/embeddings", body | {"input": text}))
        return time.perf_counter() - started

    def over_grpc(text: str) -> float:
        started = time.perf_counter()
        client.infer({"text": text})
        return time.perf_counter() - started

    ways = {"http": over_http, "grpc": over_grpc}
    texts = [sentence(words, n) for n, words in enumerate(mixed_lengths(sized(192, 8)))]
    yield throughput("embeddings through the front end, against gRPC", ways, texts, 32, 7)
    yield added_time("the time that it adds to one embedding", ways)


def chats(port: int, client: Client) -> Iterator[Figure]:
    """Each way gives the seconds until the first token."""

    def over_http(settings: dict[str, Any], text: str) -> float:
        body = {"model": "chat", "stream": True, "messages": [{"role": "user", "content": text}]}
        started, lines = time.perf_counter(), post(port, "/v1/chat/completions", body | settings)
        times = [
            time.perf_counter() for line in lines if line[6:7] == b"{" and json.loads(line[6:])
        ]
        return times[0] - started

    def over_grpc(settings: dict[str, Any], text: str) -> float:
        inputs = {"messages": json.dumps([{"role": "user", "content": text}]), "stream": True}
        started, pieces = (
            time.perf_counter(),
            client.stream(inputs | {"sampling_parameters": json.dumps(settings)}),
        )
        return min(time.perf_counter() for _ in pieces) - started

    def ways(tokens: int) -> dict[str, Any]:
        settings = {"max_tokens": tokens, "ignore_eos": True}
        return {each.__name__: functools.partial(each, settings) for each in (over_http, over_grpc)}

    for callers, tokens in ((1, 64), (16, 32)):
        texts = [sentence(8, number) for number in range(callers)]
        work = f"{callers} streamed chats through the front end, against gRPC"
        yield throughput(work, ways(sized(tokens, 2)), texts, callers, 5)
        free = {"max_tokens": sized(tokens, 2), "ignore_eos": True}
        kinds = {"schema": free | {"structured_outputs": {"json": SCHEMA}}, "free": free}
        asks = {name: functools.partial(over_grpc, each) for name, each in kinds.items()}
        yield throughput(
            f"{callers} chats with a JSON schema, against without", asks, texts, callers, 5
        )
    yield added_time("the time that it adds to a chat's first token", ways(1))


def run() -> Iterator[Figure]:
    with workspace() as home:
        for name in ("embed", "chat"):
            add_pretrained(home, name, MODELS[name])
        with serve(home, supply_strategy=True) as server, front_end(server) as port:
            for name, measure in (("embed", embeddings), ("chat", chats)):
                with Client(server.url("grpc"), name) as client:
                    yield from measure(port, client)
