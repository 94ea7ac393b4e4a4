"""Priority between the instances of one server: on a pretend clock, and on the real server."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from harness import SERVER_FLAGS, Served, Triton, calls_in, model_files, until

from tritonbatch._cli.tools.server import Server
from tritonbatch._schedule.board import Board, Owner, dead_models
from tritonbatch._schedule.neighbours import Neighbours


@pytest.fixture
def clock(monkeypatch):
    """Every process computes all the time, unless its id is in `stalled`."""
    clock = SimpleNamespace(now=100.0, stalled=set(), monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: vars(clock).update(now=clock.now + 1.01 * seconds)
    clock.clock_gettime = lambda number: 0 if ~(number >> 3) in clock.stalled else clock.now
    monkeypatch.setattr("tritonbatch._schedule.neighbours.time", clock)
    return clock


@pytest.fixture
def join(tmp_path):
    joined = []

    def join(level, threads=4, gpu="", cores=0b1111, server="board"):
        owner = Owner(len(joined) + 1, threads, gpu, f"m{len(joined)}", cores)
        joined.append(Neighbours(Board.join(tmp_path / server, owner), 1.0))
        joined[-1].announce(level)
        return joined[-1]

    yield join
    for each in joined:
        each.close()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("ours", "theirs", "waits"),
    [
        ({}, {}, True),
        ({}, {"level": 3}, False),
        ({"level": 0}, {}, True),
        ({"threads": 2}, {"threads": 2}, False),
        ({}, {"cores": 0b11110000}, False),
        ({}, {"gpu": "cuda:0"}, False),
        ({"gpu": "cuda:0", "threads": 1}, {"gpu": "cuda:0", "threads": 1}, True),
        ({"gpu": "cuda:0"}, {"gpu": "cuda:1"}, False),
        ({}, {"server": "another"}, False),
    ],
    ids=str,
)
def test_only_less_urgent_work_that_competes_gives_way(clock, join, ours, theirs, waits):
    bulk, urgent = join(**{"level": 3} | ours), join(**{"level": 1} | theirs)
    assert (bulk.give_way() > 0.9, urgent.give_way()) == (waits, 0)


def test_bulk_work_keeps_an_eighth_of_the_time_under_a_flood(clock, join):
    bulk, urgent, started = join(3), join(1), clock.now
    for _ in range(1000):
        urgent.announce(1)
        bulk.give_way()
        clock.now += 0.01
    assert 1 / 9 < 10 / (clock.now - started) < 1 / 7


def test_an_idle_stalled_or_hanging_instance_holds_nobody_up(clock, join):
    bulk, urgent = join(3), join(1)
    urgent.announce_idle()
    assert bulk.give_way() < 0.01
    urgent.announce(1)
    clock.stalled.add(2)
    assert bulk.give_way() < 0.05
    clock.stalled.clear()
    clock.now += 6
    assert bulk.give_way() == 0


def test_busy_instances_of_one_level_share_the_cores(clock, join):
    def share():
        clock.now += 0.01
        return own.thread_share()

    own, other = join(2), join(3)
    assert share() == 4
    other.announce(2)
    assert share() == 2
    join(2), join(2), join(2)
    assert share() == 1


def test_a_process_that_dies_is_known_until_its_model_is_loaded_again(tmp_path):
    path, owner = tmp_path / "board", Owner(1, 1, "", "chat", 1)
    code = "import os, pathlib; from tritonbatch._schedule.board import Board, Owner\n"
    code += f"Board.join(pathlib.Path('{path}'), {owner}); os._exit(0)"
    living = Board.join(path, owner._replace(model="embed"))
    subprocess.run([sys.executable, "-c", code], check=True)
    assert dead_models(path) == ["chat"]
    again = Board.join(path, owner)
    assert dead_models(path) == []
    living.close(), again.close()


# Row 100 computes until the file "go" exists. Each call of other rows is noted.
BODY = """
options = tb.Options(arrays="numpy", instance_threads=1024, max_rows=1, max_wait_ms=60_000)
def predict(self, batch):
    note({}, value=int(batch["x"][0, 0]), pid=os.getpid())
    while batch["x"][0, 0] == 100 and not (HERE / "go").exists():
        pass
    return {"y": batch["x"]}
def execute(self, requests):
    return super().execute(requests) or note({}, taken=True)
"""


@pytest.mark.parametrize("ending", ["finishes", "dies"])
def test_bulk_work_waits_for_another_model_s_urgent_work_on_the_real_server(tmp_path, ending):
    levels = "priority_levels: 3 default_priority_level: 2"
    files = model_files("x INT64 [1]", "y INT64 [1]", BODY, batching=levels)
    with Server(tmp_path, flags=SERVER_FLAGS) as server, ThreadPoolExecutor(2) as pool:
        triton = Triton(server)
        first, second = (Served(triton, triton.load(*files)) for _ in range(2))
        pool.submit(first.client.infer, {"x": [100]}, 1, timeout=3)
        (pid,) = until(lambda: [e["pid"] for e in calls_in(first.directory) if "pid" in e])
        assert second.client.infer({"x": [1]}, 1)["y"].item() == 1
        second.calls()
        bulk = pool.submit(second.client.infer, {"x": [3]}, 3)
        assert until(second.calls) == [{"taken": True}]
        with pytest.raises(TimeoutError):
            bulk.result(0.3)
        if ending == "dies":
            os.kill(pid, signal.SIGKILL)
        else:
            (first.directory / "go").touch()
        assert bulk.result(30)["y"].item() == 3
        name = "tritonbatch_gave_way_seconds_total"
        until(lambda: any(each.name == name and each.value > 0.2 for each in second.metrics()))
        probe = subprocess.run([sys.executable, "-m", "tritonbatch", "probe"], capture_output=True)
        if ending == "dies":
            assert (probe.returncode, b"of m0, version 1" in probe.stderr) == (1, True)
            server.stop_seconds = 0
        assert server.dead_models() == ["m0, version 1"] * (ending == "dies")
