"""Reports the runner's totals on Triton's Prometheus endpoint."""

import threading
from collections.abc import Iterator
from typing import Any

from ..._run.job import Log
from ..._run.stats import Stats
from .wire import backend

# Each update is a round trip to the server, so a thread sends what has changed at this interval.
_INTERVAL_SECONDS = 1.0
_DESCRIPTIONS = {
    "batches": "Lists of requests received from Triton",
    "calls": "Model calls that succeeded",
    "rows": "Rows computed, without filler",
    "retries": "Extra calls made to isolate a failure",
    "elements": "Input elements computed, real or padding",
    "stage_seconds": "Time spent in each stage",
    "requests": "Requests computed, by priority level",
    "wait_seconds": "Time from execute to a request's first call, by priority level",
    "refusals": "Requests answered with an error, by code",
}


def _totals(stats: Stats) -> Iterator[tuple[str, tuple[tuple[str, str], ...], float]]:
    for name in ("batches", "calls", "rows", "retries"):
        yield name, (), getattr(stats, name)
    labelled: list[tuple[str, str, dict[Any, Any]]] = [
        ("elements", "kind", {"real": stats.real_elements, "padding": stats.padding_elements}),
        ("stage_seconds", "stage", stats.stage_seconds),
        ("requests", "level", stats.started),
        ("wait_seconds", "level", stats.wait_seconds),
        ("refusals", "code", stats.refusals),
    ]
    for name, label, values in labelled:
        for key, value in values.copy().items():
            yield name, ((label, str(key)),), value


class Metrics:
    def __init__(self, stats: Stats, model: str, version: str, log: Log) -> None:
        self._stats = stats
        self._labels = {"model": model, "version": version}
        self._log = log
        self._families: dict[str, Any] = {}
        self._counters: dict[Any, Any] = {}
        self._reported: dict[Any, float] = {}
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
            self._log.warning(f"metrics are off, because the server refused them: {error}")
        self._counters.clear()  # the server wants counters deleted before their families
        self._families.clear()

    def _flush(self) -> None:
        if not self._stats.batches:
            return  # the server may still be loading the model
        for name, labels, total in _totals(self._stats):
            key = (name, labels)
            if key not in self._counters:
                self._counters[key] = self._family(name).Metric(
                    labels={**self._labels, **dict(labels)}
                )
            if (change := total - self._reported.get(key, 0)) > 0:
                self._counters[key].increment(float(change))
                self._reported[key] = total

    def _family(self, name: str) -> Any:
        if name not in self._families:
            family = backend().MetricFamily
            self._families[name] = family(
                name=f"tritonbatch_{name}_total",
                description=_DESCRIPTIONS[name],
                kind=family.COUNTER,
            )
        return self._families[name]
