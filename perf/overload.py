"""The preemptive scheduler under strain, and what `tb.interruptible` costs when nothing pauses."""

import copy
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import tritonclient.grpc as triton
import urllib3
from transformers import AutoModel

import tritonbatch as tb
from tritonbatch._cli.tools.perf_analyzer import Load, measure
from tritonbatch._cli.tools.server import Server
from tritonbatch._schedule.pauses import Pauses, running
from tritonbatch.client import Client

from .peers.tokens import NAMES
from .rounds import Figure, rates, ratio
from .serving import add_model, input_file, memory, serve, token_rows, workspace

SECONDS = 20
(SHORT,), (LONG,) = token_rows([12]), token_rows([64])


def probe(background: Load, level: int, gap: float) -> tuple[list[float], float]:
    """Latencies in ms of short requests at random times, and the background's throughput."""
    random = np.random.default_rng(0)
    with Client(background.url, background.model, level) as client, ThreadPoolExecutor(64) as pool:

        def latency() -> float:
            started = time.perf_counter()
            client.infer(SHORT)
            return 1000 * (time.perf_counter() - started)

        load = pool.submit(measure, [background], SECONDS)
        end = time.monotonic() + SECONDS
        time.sleep(2)
        pending = []
        while time.monotonic() < end - 2:
            pending.append(pool.submit(latency))
            time.sleep(random.exponential(gap))
        return [each.result() for each in pending], load.result()[0].throughput


def totals(server: Server, model: str) -> Counter[str]:
    time.sleep(1.5)  # for the last report
    text = urllib3.request(
        "GET", f"{server.url('metrics')}/metrics", headers={"Connection": "close"}
    ).data.decode()
    found: Counter[str] = Counter()
    for name, value in re.findall(rf'tritonbatch_(\w+)_total{{.*model="{model}".*}} (\S+)', text):
        found[name] += float(value)
    return found


def starvation(server: Server, urgent: Path) -> Figure:
    before = totals(server, "preemptive")
    waits, _ = probe(Load(server.url("grpc"), "preemptive", urgent, 64, 1), 3, 0.5)
    change = totals(server, "preemptive") - before
    bound = 1000 + 4 * 1000 * change["stage_seconds"] / change["calls"]  # max_wait_ms, 4 slices
    detail = f"{max(waits):.0f} ms at worst over {len(waits)} requests; the bound is {bound:.0f} ms"
    return Figure(
        "lowest level under an urgent flood, in bounds", [max(waits) / bound], 1, True, detail
    )


def overload(server: Server, bulk: Path) -> Figure:
    url = server.url("grpc")
    capacity = measure([Load(url, "preemptive", bulk, 128, 3)], 3)[0].throughput
    client = triton.InferenceServerClient(url.removeprefix("grpc://"))
    ids = triton.InferInput("input_ids", [1, 64], "INT64").set_data_from_numpy(LONG["input_ids"])
    answers: Counter[bool] = Counter()
    calls, sizes = [], []
    started = time.monotonic()
    for mark in (20, 60):  # the queue is full well before the first
        while (elapsed := time.monotonic() - started) < mark:
            while len(calls) < 10 * capacity * elapsed:
                calls.append(
                    client.async_infer(
                        "preemptive", [ids], lambda result, error: answers.update([not error])
                    )
                )
            time.sleep(0.005)
        used = memory(server)
        sizes.append(used.private + used.shared)
    detail = f"{answers[True]:,} answered and {answers[False]:,} shed; {sizes[1] >> 20} MiB"
    for call in calls:
        call.cancel()
    return Figure(
        "memory at ten times overload, 60 s against 20 s", [sizes[1] / sizes[0]], 1.02, True, detail
    )


def cost_of_pause_points() -> Iterator[Figure]:
    """In this process, with a call that may be paused and no urgent work."""
    torch.set_num_threads(1)
    plain = AutoModel.from_pretrained(NAMES["minilm"]).eval()
    # Both use the same weights, because two copies can differ by more than is measured here.
    marked = tb.interruptible(copy.deepcopy(plain, {id(each): each for each in plain.parameters()}))
    running.pauses = Pauses()
    for rows in (1, 16):
        ids = torch.full((rows, 64), 1000)
        with torch.inference_mode():
            found = rates({"on": lambda x=ids: marked(x), "off": lambda x=ids: plain(x)}, 40, 0.02)
        work = f"MiniLM on {rows} rows of 64 tokens, interruptible against plain"
        yield ratio(work, found["on"], found["off"], 0.99)
    running.pauses = None


def run() -> Iterator[Figure]:
    yield from cost_of_pause_points()
    with workspace() as home:
        add_model(home, "preemptive", "embed", rows=64, levels=3, scheduler="preemptive")
        with serve(home) as server:
            bulk, urgent = (
                input_file(home, server.url("grpc"), "preemptive", [each]) for each in (LONG, SHORT)
            )
            yield starvation(server, urgent)
            yield overload(server, bulk)
