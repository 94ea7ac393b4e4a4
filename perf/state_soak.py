"""Streams, sequences and requests that fan out, all at once and each with a marker of its own.

Some fail, are cancelled or are abandoned.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator

from tritonbatch._cli.tools.server import Server
from tritonbatch._cli.tools.totals import read_totals
from tritonbatch.client import AsyncClient, InferenceError

from .rounds import Figure, progress, sized
from .serving import add_files, memory, memory_figures, serve, workspace

EACH, CALLERS = 30_000, 64
CONFIG = """
backend: "python"
max_batch_size: 64
input { name: "x" data_type: TYPE_INT64 dims: [3] }
output { name: "y" data_type: TYPE_INT64 dims: [1] }
instance_group { kind: KIND_CPU }
"""
STREAMS = "dynamic_batching { } model_transaction_policy { decoupled: true }"
SEQUENCES = """sequence_batching {
  max_sequence_idle_microseconds: 2000000 oldest { max_candidate_sequences: 1024 }
}"""
# `x` holds a marker, the number of steps, and a step at which to fail. The state grows by one
# marker at each step, so an output is wrong if any step has met another row's state.
MODEL = """
import numpy as np
import tritonbatch as tb

class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy", until=%r, max_steps=10**6)
    state = {"past": tb.State(dims=(-1,), dtype="INT64", side="left", lengths="n")}

    def predict(self, batch):
        marker, steps, failing = batch["x"].T
        past, n = np.hstack([batch["past"], marker[:, None]]), batch["n"] + 1
        if (n == failing).any():
            raise tb.RequestError("as asked")
        return {"y": past.sum(1), "past": past, "n": n, "done": n == steps}
"""


# Each row becomes two, of which the second has another marker, and both take steps.
FANS_OUT = """
    def fan_out(self, row):
        return {"x": [row["x"], row["x"] + [10**6, 0, 0]]}

    def fan_in(self, results):
        return {"y": [results["y"][part, -1].sum() for part in results.rows]}
"""
LEVELS = "dynamic_batching { priority_levels: 3 default_priority_level: 3 }"


def story(number: int) -> tuple[int, int, bool]:
    """The steps to take, the one that fails or else 0, and whether the client then walks away."""
    return 2 + number % 4, 2 * (number % 100 == 37), number % 100 == 71


async def stream(client: AsyncClient, number: int) -> list[int | str]:
    steps, failing, leaves = story(number)
    found: list[int | str] = []
    responses = client.stream({"x": [number, 10**6 if leaves else steps, failing]}, timeout=60)
    async with contextlib.aclosing(responses):
        try:
            async for response in responses:
                found.append(response["y"].item())
                if leaves and len(found) == steps:
                    break
        except InferenceError as error:
            found.append(error.message)
    return found


async def sequence(client: AsyncClient, number: int) -> list[int | str]:
    steps, failing, leaves = story(number)
    found: list[int | str] = []
    calls = client.sequence(number)
    for step in range(1, (failing or steps) + 1):
        try:
            last = step == (failing or steps) and not leaves
            reply = await calls.infer({"x": [number, steps, failing]}, last=last, timeout=60)
            found.append(reply["y"].item())
        except InferenceError as error:
            found.append(error.message)
    return found


async def fanned(client: AsyncClient, number: int) -> list[int | str]:
    """Gives what a stream would have, if the one reply is right."""
    steps, failing, _ = story(number)
    earlier: list[int | str] = [number * step for step in range(1, failing or steps)]
    try:
        reply = await client.infer({"x": [number, steps, failing]}, 1 + number % 3, timeout=60)
        return [*earlier, (reply["y"].item() - 10**6 * steps) / 2]
    except InferenceError as error:
        return [*earlier, error.message]


async def soak(server: Server, numbers: range, faults: Counter[str]) -> None:
    async def caller(converse: Callable, client: AsyncClient, waiting: Iterator[int]) -> None:
        for number in waiting:
            steps, failing, _ = story(number)
            expected = [number * step for step in range(1, failing or steps + 1)]
            found = await converse(client, number)
            if found != expected + ["as asked"] * bool(failing):
                faults["wrong"] += 1
                progress(f"   ({converse.__name__} {number} got {found})")

    async def callers(converse: Callable) -> None:
        async with AsyncClient(server.url("grpc"), converse.__name__) as client:
            waiting = iter(numbers)
            await asyncio.gather(*(caller(converse, client, waiting) for _ in range(CALLERS)))

    await asyncio.gather(*map(callers, (stream, sequence, fanned)))


def run() -> Iterator[Figure]:
    each, faults, sizes = sized(EACH, 200), Counter(wrong=0), []
    with workspace() as home:
        add_files(home, "stream", CONFIG + STREAMS, MODEL % "done")
        add_files(home, "sequence", CONFIG + SEQUENCES, MODEL % None)
        add_files(home, "fanned", CONFIG + LEVELS, MODEL % "done" + FANS_OUT)
        with serve(home) as server:
            for numbers in (range(1, each // 5), range(each // 5, each + 1)):
                asyncio.run(soak(server, numbers, faults))
                time.sleep(6)  # The abandoned sequences are freed, and the gauges are sent.
                sizes.append(memory(server))
            for name in ("stream", "sequence", "fanned"):
                faults["unfinished"] += int(read_totals(server.url("metrics"), name)["live_rows"])
    detail = ", ".join(f"{count} {kind}" for kind, count in faults.items())
    work = f"faults in {3 * each:,} streams, sequences and fanned requests"
    yield Figure(work, [sum(faults.values())], 0, True, detail, "")
    yield from memory_figures("streams, sequences and fan-out", *sizes)
