"""Urgent requests among saturating bulk work. Callers send tritonclient's `priority=` only."""

import itertools
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tritonclient.grpc as triton

from .callers import Samples, inputs_of
from .decoding import photos
from .rounds import Figure, interleave, mixed_lengths, progress, ratio, sized
from .serving import add_model, serve, token_rows, workspace

URGENT, BULK = 1, 3
SMALL_ROWS, TOKENS = 4, 64  # The size of the small peer's batches, and of an equal bulk row.
BASELINE = "hand"
LABELS = {
    "ours": "the defaults",
    "slices": "with no pauses",
    "inline": "inline with max_list_elements",
    "small": f"hand-written with max_batch_size {SMALL_ROWS}",
}


class Traffic(NamedTuple):
    bulk: Samples
    in_flight: int
    urgent: Mapping[str, np.ndarray]
    urgent_per_second: float
    seconds: float


class Run(NamedTuple):
    p95_ms: float
    bulk_rate: float


def probe(url: str, model: str, traffic: Traffic, seed: int) -> Run:
    """Urgent requests go out at seeded times, whether or not earlier ones have been answered."""
    bulk = itertools.cycle([(inputs_of(each), *each.values()) for each in traffic.bulk])
    finished: list[tuple[float, int]] = []  # When each bulk answer came, and its elements.
    latencies: list[float] = []
    errors, calls, enough = [], [], threading.Event()
    free = threading.Semaphore(traffic.in_flight)

    def send_bulk() -> None:
        while free.acquire() and not enough.is_set():
            inputs, array = next(bulk)

            def answered(result: Any, error: Any, size: int = array.size) -> None:
                if not enough.is_set():
                    errors.extend(filter(None, [error]))
                    finished.append((time.perf_counter(), size))
                free.release()

            calls.append(client.async_infer(model, inputs, answered, priority=BULK))

    def send_urgent() -> None:
        def answered(result: Any, error: Any, sent: float = time.perf_counter()) -> None:
            errors.extend(filter(None, [error]))
            latencies.append(1000 * (time.perf_counter() - sent))

        client.async_infer(model, urgent, answered, priority=URGENT)

    urgent, seconds = inputs_of(traffic.urgent), sized(traffic.seconds, 3)
    count = round(seconds * traffic.urgent_per_second)
    with triton.InferenceServerClient(url.removeprefix("grpc://")) as client:
        sender = threading.Thread(target=send_bulk)
        sender.start()
        began = time.perf_counter() + 1
        for moment in np.sort(np.random.default_rng(seed).uniform(0, seconds, count)):
            time.sleep(max(0, began + moment - time.perf_counter()))
            send_urgent()
        while len(latencies) < count:
            time.sleep(0.01)
        enough.set()
        free.release()
        sender.join()
        for call in calls:
            call.cancel()
        client.infer(model, urgent, priority=BULK)  # When this is answered, the model is idle.
    if errors:
        raise errors[0]
    # Answers come in lumps. The slope through all of them does not depend on where a lump fell.
    times, sizes = np.array([each for each in finished if each[0] > began]).T
    return Run(float(np.percentile(latencies, 95)), float(np.polyfit(times, sizes.cumsum(), 1)[0]))


def race(url: str, names: Sequence[str], traffic: Traffic, rounds: int) -> dict[str, list[Run]]:
    progress(f"   ({', '.join(names)})")
    for name in names:
        if name in ("ours", "slices"):  # They learn their costs first.
            probe(url, name, traffic._replace(seconds=traffic.seconds / 2), 99)
    seeds = {name: itertools.count() for name in names}
    return interleave(
        {n: lambda n=n: probe(url, n, traffic, next(seeds[n])) for n in names}, rounds
    )


def compare(
    work: str, ours: list[Run], peer: list[Run], targets: tuple[float, float] | None = None
) -> Iterator[Figure]:
    (our_p95, our_rate), (peer_p95, peer_rate) = (
        map(list, zip(*r, strict=True)) for r in (ours, peer)
    )
    lower, kept = targets or (None, None)
    figure = ratio(f"{work}: urgent p95, times lower", peer_p95, our_p95, lower)
    figure.detail = f"{np.median(our_p95):.0f} against {np.median(peer_p95):.0f} ms"
    yield figure
    yield ratio(f"{work}: bulk throughput", our_rate, peer_rate, kept)


def text() -> Iterator[Figure]:
    with workspace() as home:
        for name, rows in ((BASELINE, 64), ("small", SMALL_ROWS)):
            add_model(
                home, name, "embed", "tokens.py", rows, 3, net="minilm", style="pad", optimized=1
            )
        add_model(home, "inline", "embed", rows=64, levels=3, max_list_elements=SMALL_ROWS * TOKENS)
        add_model(home, "slices", "embed", rows=64, levels=3, max_retries=0)
        add_model(home, "ours", "embed", rows=64, levels=3)
        (urgent,) = token_rows([12])
        with serve(home, supply_strategy=True) as server:
            for kind, lengths in (("equal", [TOKENS]), ("mixed", mixed_lengths(128))):
                equal = kind == "equal"
                names = [name for name in (BASELINE, *LABELS) if equal or name != "slices"]
                traffic = Traffic(token_rows(lengths), 128, urgent, 3, 12)
                found = race(server.url("grpc"), names, traffic, 4 if equal else 2)
                targets = {"ours": (30, 0.88), "slices": (15, 0.85)} if equal else {}
                for name in names[1:]:
                    work = f"MiniLM, {kind} lengths, {LABELS[name]}, against hand-written batching"
                    yield from compare(work, found[name], found[BASELINE], targets.get(name))
                for name, target in (("ours", None), ("inline", (1, 0.95))):
                    work = f"MiniLM, {kind} lengths, {LABELS[name]}, against {LABELS['small']}"
                    yield from compare(work, found[name], found["small"], target)


def images() -> Iterator[Figure]:
    with workspace() as home:
        add_model(home, BASELINE, "image_class", "image.py", 32, 3, style="batch", optimized=1)
        add_model(home, "ours", "image_class", rows=32, levels=3)
        files = [{"image": np.array([[file]], object)} for file in photos(8)]
        with serve(home, supply_strategy=True) as server:
            traffic = Traffic(files, 64, files[0], 1, 18)
            found = race(server.url("grpc"), (BASELINE, "ours"), traffic, 2)
    work = f"JPEGs into ResNet-50, {LABELS['ours']}, against hand-written batching"
    yield from compare(work, found["ours"], found[BASELINE], (10, 0.85))


def run() -> Iterator[Figure]:
    yield from text()
    yield from images()
