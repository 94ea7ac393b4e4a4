"""`tritonbatch tune`, against measuring every combination of the choices that it has."""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator

from tritonbatch._cli import tune
from tritonbatch._cli.tools.rig import Rig, serving_copy
from tritonbatch._cli.tools.search import PROBES, Point, Search
from tritonbatch._cli.tools.setting import Setting
from tritonbatch._cli.tools.workload import DEFAULT_LENGTHS
from tritonbatch._spec.pbtxt import ConfigFile, read_config

from .rounds import Figure, interleave, progress, sized
from .serving import EXAMPLES

LATENCIES_MS = {"tiny": 20, "embed": 300}
# On a shared machine, one setting of `tiny` can give twice the throughput a minute later.
ROUNDS = {"tiny": 15, "embed": 3}
INPUT = argparse.Namespace(samples=None, lengths=DEFAULT_LENGTHS)
TIME_LIMIT = 300  # The command's default.


def grid(config: ConfigFile, rig: Rig, p95_ms: float) -> list[Point]:
    """The best points of the three best settings. Each is measured as `tune` measures it."""
    seconds, today = tune.probe_seconds(p95_ms, TIME_LIMIT), Setting.of(config.text)
    search = Search(lambda setting, callers: rig.measure(setting, callers, seconds), p95_ms)
    layouts, sizes, delays, budgets = tune.choices_for(config, rig, p95_ms)
    combinations = list(itertools.product(layouts, sizes, delays, [{}, *budgets]))
    progress(f"   ({len(combinations)} settings)")
    search.best_of(today, 8, probes=4)
    for changes in sized(combinations, combinations[:2]):
        setting = today._replace(**{key: each[key] for each in changes for key in each})
        search.best_of(setting, search.leaders(1)[0].callers, PROBES)
    return search.leaders(3)


def final_rates(rig: Rig, points: list[Point], p95_ms: float, rounds: int) -> list[list[float]]:
    """New and longer measurements of each point's setting. Beyond the latency, a rate is 0."""
    seconds = 2 * tune.probe_seconds(p95_ms, TIME_LIMIT)
    search = Search(lambda setting, callers: rig.measure(setting, callers, seconds), p95_ms)

    def rate(start: Point) -> float:
        point = search.best_of(start.setting, start.callers, probes=3)
        return point.throughput if search.meets(point) else 0.0

    rates = interleave({str(p.setting): lambda p=p: rate(p) for p in points}, rounds)
    return [rates[str(point.setting)] for point in points]


def run() -> Iterator[Figure]:
    for name, p95_ms in LATENCIES_MS.items():
        config = read_config(EXAMPLES / name)
        started = time.monotonic()
        with serving_copy(EXAMPLES / name, config.text, INPUT) as rig:
            *_, chosen = tune.tune(config, rig, p95_ms, started, sized(TIME_LIMIT, 20))
        tuned = time.monotonic()
        with serving_copy(EXAMPLES / name, config.text, INPUT) as rig:
            leaders = grid(config, rig, p95_ms)
            ours, theirs = tuned - started, time.monotonic() - tuned
            found, *others = final_rates(rig, [chosen, *leaders], p95_ms, ROUNDS[name])
        best, rates = max(zip(leaders, others, strict=True), key=lambda x: statistics.median(x[1]))
        medians = statistics.median(found), statistics.median(rates)
        detail = f"{medians[0]:,.1f} ({chosen.setting}) against {medians[1]:,.1f} ({best.setting})"
        work = f"tune on {name} at a p95 of {p95_ms} ms"
        ratios = [each / medians[1] for each in found]
        yield Figure(f"{work}: throughput, against a grid's best", ratios, 0.9, detail=detail)
        detail = f"{ours:.0f} against {theirs:.0f} s"
        yield Figure(f"{work}: time, against the grid's", [ours / theirs], 0.2, True, detail)
