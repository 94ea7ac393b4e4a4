"""Models are reloaded and resized under traffic, with metrics on, on a server of their own."""

import py_compile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import SERVER_FLAGS, Served, Triton, calls_in, model_files, until, write_model

from tritonbatch._cli.tools.server import Server

BODY = """
options = tb.Options(scheduler=%r, arrays=%r)
def predict(self, batch):
    return {"y": batch["x"] + 0.25}
"""


def rows_by_worker(model):
    found = (each for each in model.metrics() if each.name == "tritonbatch_rows_total")
    return Counter({each.labels["worker"]: each.value for each in found})


def workers(model):
    return {each.labels["worker"] for each in model.metrics()}


@pytest.mark.parametrize("options", [("inline", "torch"), ("preemptive", "numpy")], ids=str)
def test_reloading_and_resizing_under_traffic_lose_nothing(tmp_path, options):
    def call(first):
        for value in range(first, 2**20, 6):
            fractions.add(model.infer({"x": [value]})["y"].item() - value)
            if enough.wait(0.02):
                return

    def reload(file, old, new):
        path = model.directory / file
        path.write_text(path.read_text().replace(old, new))
        triton.control.load_model(model.name)

    fractions, enough = set(), threading.Event()
    group = "instance_group { kind: KIND_CPU count: 1 }"
    files = model_files("x FP64 [1]", "y FP64 [1]", BODY % options, batching="", extra=group)
    flags = [*SERVER_FLAGS, "--exit-timeout-secs=18"]
    with Server(tmp_path, flags=flags) as server, ThreadPoolExecutor(6) as pool:
        triton = Triton(server)
        model = Served(triton, triton.load(*files))
        callers = [pool.submit(call, first) for first in range(6)]
        try:
            first = until(lambda: workers(model))
            reload("1/model.py", "0.25", "0.5")
            until(lambda: workers(model) and not workers(model) & first)
            reload("config.pbtxt", "count: 1", "count: 2")
            until(lambda: len(workers(model)) == 2)
            reload("config.pbtxt", "count: 2", "count: 1")
            until(lambda: len(workers(model)) == 1)
        finally:
            enough.set()
        for caller in callers:
            caller.result()
        assert fractions == {0.25, 0.5}
        reload("config.pbtxt", "count: 1", "count: 2")
        before = rows_by_worker(model)  # It may still show an instance that is ending.
        model.execute([{"x": [1]}] * 20)
        until(lambda: len(workers(model)) == 2 and (rows_by_worker(model) - before).total() >= 20)
    assert server.process.returncode == 0, server.log[-3000:]


HOLDING = """
options = tb.Options(arrays="numpy")
def predict(self, batch):
    note({}, pid=os.getpid())
    wait_for("go")
    return {"y": batch["x"]}
def finalize(self):
    (HERE / "go").touch()
    super().finalize()
"""


@pytest.mark.parametrize("mode", ["explicit", "poll"])
def test_lowering_the_instance_count_loses_no_request_that_is_held(tmp_path, mode):
    def lower():
        (folder / "config.pbtxt").write_text(config.replace("count: 2", "count: 1"))
        return triton.control.load_model("m") if mode == "explicit" else None

    group, levels = "instance_group { kind: KIND_CPU count: 2 }", "priority_levels: 2"
    config, source = model_files(
        "x FP32 [1]",
        "y FP32 [1]",
        HOLDING,
        max_batch_size=1,
        batching=f"{levels} default_priority_level: 2",
        extra=group,
    )
    # A note within the model's folder would make Triton reload all of it, whatever we do.
    source = source.replace("Path(__file__).parents[1]", f"Path({str(tmp_path)!r})")
    folder = write_model(tmp_path / "models" / "m", config, source)
    py_compile.compile(folder / "1" / "model.py")
    flags = [*SERVER_FLAGS[1:], f"--model-control-mode={mode}"]
    flags.append("--load-model=m" if mode == "explicit" else "--repository-poll-secs=1")
    with Server(folder.parent, flags=flags) as server, ThreadPoolExecutor(40) as pool:
        triton = Triton(server)
        model, holders, pending = Served(triton, folder), set(), []
        while len(holders) < 2:
            pending.append(pool.submit(model.client.infer, {"x": [1]}))
            time.sleep(0.05)
            holders |= {each["pid"] for each in calls_in(tmp_path)}
        lowering = pool.submit(lower)
        time.sleep(4)  # An instance that Triton ends at once would be gone by now.
        (tmp_path / "go").touch()
        assert [each.result(30)["y"].item() for each in pending] == [1] * len(pending)
        lowering.result(60)
        until(lambda: not all(map(psutil.pid_exists, holders)))
        assert model.infer({"x": [2]})["y"].item() == 2
        assert ("finishes a list before it takes the next" in server.log) == (mode == "poll")
