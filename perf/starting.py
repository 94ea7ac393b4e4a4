"""A second start of SmolLM2 up to its first answer, against a plain model.py in the same Triton."""

import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from tritonbatch.client import Client

from .generator import CHAT, TEMPLATE
from .rounds import Figure, interleave
from .serving import add_model, add_pretrained, serve, workspace


def start(home: Path) -> tuple[float, int]:
    """The seconds, and the bytes that the server's processes then hold."""
    started = time.perf_counter()
    with serve(home) as server, Client(server.url("grpc"), "chat") as client:
        list(client.stream({"text_input": ["Hello"], "sampling_parameters": ['{"max_tokens": 8}']}))
        seconds, root = time.perf_counter() - started, psutil.Process(server.process.pid)
        return seconds, sum(each.memory_info().rss for each in (root, *root.children(True)))


def run() -> Iterator[Figure]:
    with workspace() as home:
        for name in [
            each for each in os.environ if each.startswith("MALLOC_") or "_THREADS" in each
        ]:
            del os.environ[name]
        add_pretrained(home / "ours", "chat", CHAT)
        add_model(home / "plain", "chat", TEMPLATE, "plain_chat.py")
        starts = {name: functools.partial(start, home / name) for name in ("ours", "plain")}
        interleave(starts, 1)
        found = interleave(starts, 3)
    for number, (what, target, unit) in enumerate((("time", 1.2, 1), ("memory", 1.0, 2**20))):
        ours, plain = ([each[number] / unit for each in found[name]] for name in starts)
        values = [a / b for a, b in zip(ours, plain, strict=True)]
        detail = f"{min(ours):,.1f} against {min(plain):,.1f} {'MiB' if number else 's'}"
        yield Figure(
            f"a second start: {what}, against a plain model.py", values, target, True, detail
        )
