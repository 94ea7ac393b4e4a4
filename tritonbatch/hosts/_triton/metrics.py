"""Reports the engine's totals on Triton's Prometheus endpoint."""

import math
import random
import secrets
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from typing import Any

from ..._engine.engine import Engine
from ..._engine.lone_check import Sharing
from .wire import backend

# Each update is a round trip to the server, so a thread sends what has changed at this interval.
_INTERVAL_SECONDS = 1.0
_DESCRIPTIONS = {
    "batches_total": "Lists of requests received from Triton",
    "calls_total": "Model calls that succeeded",
    "rows_total": "Rows computed, without filler",
    "retries_total": "Extra calls made to isolate a failure",
    "reruns_total": "Extra calls made to check that answers do not depend on their batch",
    "narrowed_batching": "1 if answers depended on their batch, by what may share a call now",
    "out_of_memory_total": "Calls that ran out of memory",
    "input_tokens_total": "Tokens in a generator's prompts",
    "cached_tokens_total": "Those of them that were found in the prefix cache",
    "output_tokens_total": "Tokens that a generator has sent",
    "evictions_total": "Rows that gave up their cache to others, and resumed later",
    "gave_way_seconds_total": "Time spent waiting for more urgent work in other instances",
    "elements_total": "Input elements computed, real or padding",
    "stage_seconds_total": "Time spent in each stage",
    "requests_total": "Requests computed, by priority level",
    "wait_seconds_total": "Time from a request's arrival to its first call, by priority level",
    "refusals_total": "Requests answered with an error, by code",
    "call_limit_elements": "The most elements in a call since memory ran out, or 0 for no limit",
    "live_rows": "Rows between two of their steps, and open sequences",
    "state_bytes": "Memory that their state takes",
    "request_wait_seconds": "Time from a request's arrival to its first call, by priority level",
    "answers_total": "Requests answered after computing, by priority level",
    "latency_seconds_total": "Time from their arrival to their last response, by priority level",
    "waiting_rows": "Rows that the model holds and has yet to compute, by priority level",
    "request_latency_seconds": "Time from a request's arrival to its last response",
    "first_response_seconds": "Time from a stream's arrival to its first response",
    "between_responses_seconds": "Time from one response of a stream to the next",
    "call_rows": "Rows in a call, without filler",
}
_WAIT_BUCKETS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0]
# Each histogram of times, with the attribute of `Stats` that holds them.
_TIMES = {
    "request_wait_seconds": "waits",
    "request_latency_seconds": "latencies",
    "first_response_seconds": "first_responses",
    "between_responses_seconds": "between_responses",
}
_BUCKETS = {**dict.fromkeys(_TIMES, _WAIT_BUCKETS), "call_rows": [2.0**n for n in range(10)]}
# Each value in a histogram is a round trip too. So a series takes this many in an interval, and
# what it has not used adds up to a reserve. Beyond that it takes a random sample of the values.
_VALUES_PER_INTERVAL, _RESERVE = 20, 200
_Labels = tuple[tuple[str, str], ...]


def _readings(
    engine: Engine, waiting_by_level: dict[int, int]
) -> Iterator[tuple[str, _Labels, float]]:
    """Each series' name, labels and value. Names that end in `_total` are counters."""
    stats = engine.stats
    for name in ("batches", "calls", "rows", "retries", "reruns", "out_of_memory"):
        yield f"{name}_total", (), getattr(stats, name)
    for name in ("input_tokens", "cached_tokens", "output_tokens", "evictions"):
        if engine.steps:
            yield f"{name}_total", (), getattr(stats, name)
    if neighbours := engine.neighbours:
        yield "gave_way_seconds_total", (), neighbours.waited_seconds
    labelled: list[tuple[str, str, dict[Any, Any]]] = [
        ("elements", "kind", {"real": stats.real_elements, "padding": stats.padding_elements}),
        ("stage_seconds", "stage", stats.stage_seconds),
        ("requests", "level", stats.waits.counts),
        ("wait_seconds", "level", stats.waits.seconds),
        ("answers", "level", stats.latencies.counts),
        ("latency_seconds", "level", stats.latencies.seconds),
        ("refusals", "code", stats.refusals),
    ]
    for name, label, values in labelled:
        for key, value in values.copy().items():
            yield f"{name}_total", ((label, str(key)),), value
    for sharing in (Sharing.EQUAL_SHAPES, Sharing.ONE_REQUEST):
        yield "narrowed_batching", (("to", sharing.value),), engine.lone_check.sharing is sharing
    limit = engine.planner.memory.elements
    yield "call_limit_elements", (), 0 if limit == math.inf else limit
    config = engine.signature.config
    waiting = Counter(dict.fromkeys([*stats.waits.counts.copy(), str(config.default_level)], 0))
    for level, count in waiting_by_level.items():
        waiting[config.level_label(level)] += count
    for label, count in waiting.items():
        yield "waiting_rows", (("level", label),), count
    if engine.steps:
        rows, size = engine.steps.held()
        yield "live_rows", (), rows
        yield "state_bytes", (), size


class Metrics:
    def __init__(
        self, engine: Engine, version: str, count_waiting: Callable[[], dict[int, int]]
    ) -> None:
        self._engine, self._count_waiting = engine, count_waiting
        # Triton frees a series when any of its users ends, and the others then write to freed
        # memory. So no two instances may have the same labels, not even across a reload.
        own = secrets.token_hex(6)
        self._labels = {"model": engine.signature.config.name, "version": version, "worker": own}
        self._families: dict[str, Any] = {}
        self._series: dict[Any, Any] = {}
        self._reported: dict[Any, float] = {}
        self._reserves: dict[Any, int] = {}
        self._random = random.Random()  # The model may have seeded the shared one.
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._report, name="tritonbatch-metrics", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._stop.set()
        self._thread.join()

    def _report(self) -> None:
        try:
            while not self._stop.wait(_INTERVAL_SECONDS):
                self._flush()
            self._flush()
        except Exception as error:
            self._engine.log.warning(f"metrics are off, because the server refused them: {error}")
        self._series.clear()  # The server wants series deleted before their families.
        self._families.clear()

    def _flush(self) -> None:
        if not self._engine.stats.batches:
            return  # The server may still be loading the model.
        for name, labels, value in _readings(self._engine, self._count_waiting()):
            series = self._metric(name, labels)
            change = float(value - self._reported.get((name, labels), 0))
            if name.endswith("_total") and change > 0:
                series.increment(change)
            elif change and not name.endswith("_total"):
                series.set(float(value))
            self._reported[name, labels] = value
        if hasattr(backend().MetricFamily, "HISTOGRAM"):  # Triton has had them since 24.08.
            stats = self._engine.stats
            self._observe("call_rows", (), stats.recent_call_rows)
            for name, attribute in _TIMES.items():
                for level, times in getattr(stats, attribute).recent.copy().items():
                    self._observe(name, (("level", str(level)),), times)

    def _observe(self, name: str, labels: _Labels, recent: deque[float]) -> None:
        values = [recent.popleft() for _ in range(len(recent))]
        reserve = min(self._reserves.get((name, labels), _RESERVE) + _VALUES_PER_INTERVAL, _RESERVE)
        sample = self._random.sample(values, min(len(values), reserve))
        self._reserves[name, labels] = reserve - len(sample)
        for value in sample:
            self._metric(name, labels).observe(float(value))

    def _metric(self, name: str, labels: _Labels) -> Any:
        if (name, labels) not in self._series:
            buckets = {"buckets": _BUCKETS[name]} if name in _BUCKETS else {}
            series = self._family(name).Metric(labels=self._labels | dict(labels), **buckets)
            self._series[name, labels] = series
        return self._series[name, labels]

    def _family(self, name: str) -> Any:
        if name not in self._families:
            family = backend().MetricFamily
            kind = family.COUNTER if name.endswith("_total") else family.GAUGE
            self._families[name] = family(
                name=f"tritonbatch_{name}",
                description=_DESCRIPTIONS[name],
                kind=family.HISTOGRAM if name in _BUCKETS else kind,
            )
        return self._families[name]
