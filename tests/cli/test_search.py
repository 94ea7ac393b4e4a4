"""The search behind `tritonbatch tune`, on seeded models of a server, against a whole grid."""

import functools
import itertools
import math
import random
import statistics

import pytest

from tritonbatch._cli.tools.search import Point, Search
from tritonbatch._cli.tools.setting import Setting, choices

CORES = 4
TODAY = Setting(4, 0, 1, 0, 0, 0)
CALLERS = sorted({round(1.07**power) for power in range(103)})


class Server:
    """A closed queue in front of instances. Its costs and its latency limit are drawn by a seed."""

    def __init__(self, seed):
        draw = random.Random(seed)
        self.call_ms = 10 ** draw.uniform(0, 2)
        self.row_ms = self.call_ms * 10 ** draw.uniform(-2, 0.5)
        self.rows_in_cache = draw.choice([8, 16, 64, 1000])
        self.thread_gain = draw.uniform(0.2, 1)
        self.tail = draw.uniform(1, 1.9)  # Of the latency, once callers wait for one another.
        self.p95_ms = (self.call_ms + self.row_ms) * 10 ** draw.uniform(0, 1.7)
        config = {"max_batch_size": 4, "dynamic_batching": {}}
        self.choices = choices(config, self.p95_ms, CORES, 0, True)

    def measure(self, setting, callers):
        busy = min(setting.instances, callers)
        threads = setting.instance_threads or CORES
        speed = threads**self.thread_gain * min(1, CORES / (busy * threads))
        rows = min(callers / busy, setting.max_batch_size)
        calls = math.ceil(rows / (setting.max_rows or rows))
        spill = max(1, rows / calls / self.rows_in_cache) ** 0.3
        list_ms = (calls * self.call_ms + rows * self.row_ms * spill) / speed
        if rows < setting.max_batch_size:
            list_ms += setting.delay_microseconds / 1000
        latency_ms = list_ms * callers / (busy * rows)
        p95_ms = latency_ms * (self.tail if callers > setting.instances else 1)
        return Point(setting, callers, 1000 * callers / latency_ms, latency_ms, p95_ms)

    def most(self, setting):
        """The setting's true throughput within the latency."""
        points = (self.measure(setting, callers) for callers in CALLERS)
        return max((each.throughput for each in points if each.p95_ms <= self.p95_ms), default=0)

    @functools.cached_property
    def grid(self):
        *required, budgets = self.choices
        return [
            TODAY._replace(**{key: each[key] for each in changes for key in each})
            for changes in itertools.product(*required, [{}, *budgets])
        ]

    @functools.cached_property
    def best(self):
        return max(map(self.most, self.grid))

    def tuned(self, measure=None, has_time=lambda: True):
        """The search, and the point that it advises."""
        search = Search(measure or self.measure, self.p95_ms, has_time)
        first = search.best_of(TODAY, 8, probes=4)
        return search, search.confirm(first, search.climb(first, self.choices))[1]


SERVERS = [Server(seed) for seed in range(60)]


def test_it_comes_near_a_grid_s_best_in_a_fraction_of_its_settings():
    shares, tried = [], []
    for server in SERVERS:
        search, advised = server.tuned()
        assert advised.p95_ms <= server.p95_ms
        assert not search.is_cut_short
        tried.append(len({point.setting for point in search.points}) / len(server.grid))
        shares.append(server.most(advised.setting) / server.best)
    assert statistics.mean(tried) <= 1 / 4
    assert statistics.mean(shares) >= 0.97
    assert min(shares) >= 0.8


def test_noise_and_lucky_measurements_do_not_mislead_it():
    def noisy(server, setting, callers):
        luck = 3 if draw.random() < 0.03 else draw.lognormvariate(0, 0.03)
        _, _, throughput, p50_ms, p95_ms = server.measure(setting, callers)
        return Point(setting, callers, throughput * luck, p50_ms, p95_ms / min(luck, 1.1))

    draw, shares = random.Random(0), []
    for server in SERVERS:
        _, advised = server.tuned(functools.partial(noisy, server))
        assert server.most(advised.setting) >= 0.9 * server.most(TODAY)
        shares.append(server.most(advised.setting) / server.best)
    assert statistics.median(shares) >= 0.95


def test_settings_that_fail_are_skipped():
    for server in SERVERS:
        _, advised = server.tuned(
            lambda setting, callers, s=server: (
                s.measure(setting, callers) if setting.instances == 1 else None
            )
        )
        allowed = [each for each in server.grid if each.instances == 1]
        assert advised.setting.instances == 1
        assert server.most(advised.setting) >= 0.8 * max(map(server.most, allowed))


def test_with_no_time_for_other_settings_it_still_finds_callers_that_meet_the_latency():
    for server in SERVERS:
        search = Search(server.measure, server.p95_ms, has_time=lambda: False)
        first = search.best_of(TODAY, 200, probes=1)
        assert search.meets(first)
        assert search.climb(first, server.choices) is first
        assert search.is_cut_short
        assert len(search.points) <= 10


@pytest.mark.parametrize("allowed", [1, 4, 9])
def test_at_the_deadline_it_measures_no_more_and_advises_what_it_has_seen(allowed):
    def measure(setting, callers):
        asked.append(setting)
        if len(asked) > allowed:
            raise TimeoutError
        return server.measure(setting, callers)

    for server in SERVERS:
        asked = []
        search, advised = server.tuned(measure)
        assert (len(asked), search.is_cut_short) == (allowed + 1, True)
        assert advised in search.points
