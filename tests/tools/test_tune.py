"""`tritonbatch tune`: its edits, its search on a known curve, and the command on a real server."""

import itertools
import math

import pytest
from harness import ROOT, model_files, write_model

from tritonbatch._cli.tools.search import Point, Search
from tritonbatch._cli.tools.setting import Setting, choices, rewritten
from tritonbatch.testing._pbtxt import read_config

NEW = Setting(24, 700, 3, 2, 16, 4096)
BATCHING = {"max_batch_size": 4, "dynamic_batching": {}}
LAID_OUT = """\
# max_batch_size: 1 was too small
max_batch_size : 8  # count: 5
input [ { name: "x#" data_type: TYPE_FP32 dims: [ -1 ] } ]
dynamic_batching {
  default_queue_policy { max_queue_size: 9 }
  max_queue_delay_microseconds: 5
}
instance_group [
  {
    kind: KIND_CPU
  }
]
parameters: { key: "max_rows" value: { string_value: "4" } }
"""


def test_only_the_setting_changes_in_a_config():
    configs = [*ROOT.glob("configs/*/config.pbtxt"), *ROOT.glob("model_repository/*/config.pbtxt")]
    texts = [text for each in configs if "dynamic_batching" in (text := each.read_text())]
    assert len(texts) > 10
    for text in (*texts, LAID_OUT, LAID_OUT.replace("\n", "\r\n"), "max_batch_size: 4"):
        changed = rewritten(text, NEW)
        assert Setting.of(changed) == NEW
        assert rewritten(text, Setting.of(text)) == text
        assert [each.partition("#")[2] for each in changed.splitlines() if "#" in each] == [
            each.partition("#")[2] for each in text.splitlines() if "#" in each
        ]
    assert "max_queue_size: 9" in rewritten(LAID_OUT, NEW)


def test_batching_is_tried_first_where_it_is_missing_and_no_sample_is_shut_out():
    first, _, sizes, *_ = choices({"max_batch_size": 64}, 50, 2, 0, True, least_rows=20)
    text = "max_batch_size: 64"
    assert rewritten(text, Setting.of(text)._replace(**first[0])).endswith("dynamic_batching { }\n")
    assert sizes == [{"max_batch_size": 32}, {"max_batch_size": 128}]


def curve(setting, callers):
    """A server whose calls cost 8 ms and 1 ms for each row, and which gains from two instances."""
    rows = min(callers / setting.instances, setting.max_batch_size, setting.max_rows or math.inf)
    seconds = 0.008 + 0.001 * max(rows, 1) + setting.delay_microseconds / 1e6
    throughput = rows * setting.instances**0.5 / seconds
    latency_ms = 1000 * callers / throughput
    return Point(setting, callers, throughput, 0.9 * latency_ms, latency_ms)


@pytest.mark.parametrize("p95_ms", [20, 60, 400])
def test_the_search_comes_near_a_grid_s_best_in_a_fraction_of_its_settings(p95_ms):
    today, options = Setting(4, 0, 1, 0, 0, 0), choices(BATCHING, p95_ms, 2, 64, True)
    search = Search(curve, p95_ms)
    found = search.climb(search.best_of(today, 8, probes=4), options)
    grid = [
        today._replace(**{key: each[key] for each in changes for key in each})
        for changes in itertools.product(*options[:3], [{}, *options[3]])
    ]
    points = (curve(setting, callers) for setting in grid for callers in range(1, 600))
    best = max(point.throughput for point in points if point.p95_ms <= p95_ms)
    assert found.p95_ms <= p95_ms
    assert not search.is_cut_short
    assert 0.9 * best <= found.throughput <= best
    assert len({point.setting for point in search.points}) <= len(grid) / 4


def test_the_search_skips_settings_that_fail_and_ends_when_time_is_up():
    today, options = Setting(4, 0, 1, 0, 0, 0), choices(BATCHING, 60, 2, 64, True)
    search = Search(lambda s, callers: None if s.instances > 1 else curve(s, callers), 60)
    assert search.climb(search.best_of(today, 8, probes=4), options).setting[:3:2] == (128, 1)
    search = Search(curve, 60, lambda: len(search.points) < 5)
    search.climb(search.best_of(today, 8, probes=4), options)
    assert search.is_cut_short
    assert len(search.points) <= 8
    assert len({point.setting for point in search.points[4:]}) == 1


def test_a_setting_that_was_lucky_once_is_not_advised():
    def measure(setting, callers):
        if setting == lucky and not confirming:
            return Point(setting, callers, 10_000, 300, 370)
        return curve(setting, callers)

    today, options = Setting(4, 0, 1, 0, 0, 0), choices(BATCHING, 400, 2, 0, True)
    lucky = today._replace(max_batch_size=128, max_rows=16)
    search, confirming = Search(measure, 400), False
    first = search.best_of(today, 8, probes=4)
    found = search.climb(first, options[1:])
    assert found.setting == lucky
    confirming = True
    before, best = search.confirm(first, found)
    assert (before.setting, best.setting) == (today, lucky._replace(max_rows=0))


def test_instances_that_gain_only_with_smaller_batches_are_found():
    def measure(setting, callers):
        two = 120 if setting.max_batch_size == 8 else 95
        throughput = two if setting.instances == 2 else 100
        latency_ms = 1000 * callers / throughput
        return Point(setting, callers, throughput, latency_ms, latency_ms)

    search = Search(measure, 200)
    first = search.best_of(Setting(32, 0, 1, 0, 0, 0), 8, probes=4)
    found = search.climb(first, choices(BATCHING, 200, 2, 0, True))
    assert found.setting == Setting(8, 0, 2, 1, 0, 0)
    # No more than 24 callers fit the latency, so 128 rows are no different from 32.
    assert {point.setting.max_batch_size for point in search.points} == {8, 32}


def test_one_narrow_miss_of_the_latency_does_not_rule_a_setting_out():
    trials = iter([(95, 200, 302), (120, 180, 280)])
    search = Search(lambda setting, callers: Point(setting, callers, *next(trials)), 300)
    assert search.best_of(NEW, 20, probes=2, to_beat=100).throughput == 120


def test_fewer_callers_are_tried_before_a_setting_is_said_to_miss_even_when_time_is_up():
    search = Search(curve, 20, has_time=lambda: False)
    assert search.meets(search.best_of(Setting(4, 0, 1, 0, 0, 0), 64, probes=1))


def test_one_caller_is_tried_where_latency_hardly_falls_with_the_callers():
    def measure(setting, callers):
        latency_ms = 55 if callers == 1 else 105  # Others wait for the call that is running.
        return Point(setting, callers, 1000 * callers / latency_ms, latency_ms, latency_ms)

    search = Search(measure, 100)
    assert search.best_of(NEW, 200, probes=2).callers == 1
    assert len(search.points) <= 10


def test_each_instance_gets_a_caller_where_one_call_nearly_fills_the_latency():
    def measure(setting, callers):
        latency_ms = 80 * math.ceil(callers / setting.instances)
        return Point(setting, callers, 1000 * callers / latency_ms, latency_ms, latency_ms)

    search = Search(measure, 100)
    first = search.best_of(Setting(0, 0, 1, 0, 0, 0), 1, probes=4)
    found = search.climb(first, choices({}, 100, 0, 0, True))
    assert (found.setting.instances, found.callers) == (3, 3)


def test_the_command_advises_and_edits_only_when_asked(command, tmp_path):
    body = """
    options = tb.Options(arrays="numpy")
    def predict(self, batch):
        time.sleep(0.03)
        return {"y": batch["x"]}
    """
    # A call of this model outlasts the windows that so short a time limit would give.
    files = model_files("x FP32 [1]", "y FP32 [1]", body.replace("0.03", "0.15"), max_batch_size=8)
    model = write_model(tmp_path / "slow", *files)
    status, text = command("tune", "slow", "--p95-ms=1", "--time-limit=10", "--write")
    assert (status, "No setting that was tried meets a p95 of 1 ms" in text) == (1, True), text
    assert "Skipped" not in text
    assert (model / "config.pbtxt").read_text() == files[0]

    files = model_files("x FP32 [1]", "y FP32 [1]", body, max_batch_size=2, batching="")
    model = write_model(tmp_path / "m", *files)
    (model / "config.pbtxt").write_text(files[0], newline="\r\n")
    status, text = command("tune", "m", "--p95-ms=400", "--time-limit=30", "--write")
    assert (status, "The config has been changed." in text) == (0, True), text
    changed = read_config(model).text
    assert (model / "config.pbtxt").read_bytes() == changed.replace("\n", "\r\n").encode()
    assert Setting.of(changed) != Setting.of(files[0])
    assert "torch_threads" not in text
    for line in set(changed.splitlines()) - set(files[0].splitlines()):
        assert f"+ {line}" in text
    assert (tmp_path / "tune/latency.png").read_bytes().startswith(b"\x89PNG")


def test_mistakes_are_named(command, tmp_path):
    command("new", "wide")
    config = tmp_path / "wide/config.pbtxt"
    config.write_text(config.read_text(), "utf-16")
    assert "UTF-16" in command("tune", "wide", "--p95-ms=5")[1]
    command("new", "models/chain", "--template", "ensemble")
    assert "Tune each of its steps" in command("tune", "models/chain", "--p95-ms=5")[1]
    assert "absent" in command("tune", "absent", "--p95-ms=5")[1]
    assert command("tune", "models/chain", "--p95-ms=0")[0] == 2
    assert command("tune", "models/chain")[0] == 2
