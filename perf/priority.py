"""Urgent requests among bulk work, starvation under a flood, and memory under overload."""

import re
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tritonclient.grpc as triton
import urllib3

from tritonbatch._cli.tools.perf_analyzer import Load, measure
from tritonbatch._cli.tools.server import Server
from tritonbatch.client import Client

from .rounds import Figure, interleave, progress, ratio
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
    text = urllib3.request("GET", f"{server.url('metrics')}/metrics").data.decode()
    found: Counter[str] = Counter()
    for name, value in re.findall(rf'tritonbatch_(\w+)_total{{.*model="{model}".*}} (\S+)', text):
        found[name] += float(value)
    return found


def compare(server: Server, bulk: Path) -> Iterator[Figure]:
    url = server.url("grpc")
    measure([Load(url, "preemptive", bulk, 128, 3)], 3)
    before = totals(server, "preemptive")
    measure([Load(url, "preemptive", bulk, 128, 3)], 3)
    change = totals(server, "preemptive") - before
    rows = max(1, round(change["rows"] / change["calls"]))
    add_model(
        server.repository.parent, "small", "embed", "tokens.py", rows, 3, net="minilm", style="pad"
    )
    control = triton.InferenceServerClient(url.removeprefix("grpc://"))
    control.load_model("small")
    names = {
        "preemptive": "preemptive",
        "inline": "inline",
        "small": f"hand-written with max_batch_size {rows}",
    }
    progress(f"   (about {4 * 3 * (SECONDS + 3)} s)")
    loads = {name: Load(url, name, bulk, 128, 3) for name in ("hand", *names)}
    found = interleave({n: lambda x=x: probe(x, 1, 0.25) for n, x in loads.items()}, 3)
    p95 = {n: [float(np.percentile(each[0], 95)) for each in found[n]] for n in found}
    rate = {n: [each[1] for each in found[n]] for n in found}
    for name, label in names.items():
        aimed = name == "preemptive"
        figure = ratio(
            f"urgent p95, times lower: {label}", p95["hand"], p95[name], 15 if aimed else None
        )
        figure.detail = (
            f"{statistics.median(p95[name]):.0f} against {statistics.median(p95['hand']):.0f} ms"
        )
        yield figure
        yield ratio(
            f"bulk throughput kept: {label}", rate[name], rate["hand"], 0.85 if aimed else None
        )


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
        sizes.append(sum(memory(server)))
    detail = f"{answers[True]:,} answered and {answers[False]:,} shed; {sizes[1] >> 20} MiB"
    for call in calls:
        call.cancel()
    return Figure(
        "memory at ten times overload, 60 s against 20 s", [sizes[1] / sizes[0]], 1.02, True, detail
    )


def run() -> Iterator[Figure]:
    with workspace() as home:
        add_model(home, "hand", "embed", "tokens.py", 64, 3, net="minilm", style="pad")
        add_model(home, "inline", "embed", rows=64, levels=3)
        add_model(home, "preemptive", "embed", rows=64, levels=3, scheduler="preemptive")
        with serve(home) as server:
            bulk, urgent = (
                input_file(home, server.url("grpc"), "hand", [each]) for each in (LONG, SHORT)
            )
            yield from compare(server, bulk)
            yield starvation(server, urgent)
            yield overload(server, bulk)
