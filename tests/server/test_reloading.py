"""Models are reloaded and resized under traffic, with metrics on, on a server of their own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import SERVER_FLAGS, Served, Triton, calls_in, model_files, until

from tritonbatch._cli.tools.server import Server

BODY = """
options = tb.Options(scheduler=%r, arrays=%r)
def predict(self, batch):
    return {"y": batch["x"] + 0.25}
"""


@pytest.fixture
def own_triton(tmp_path):
    (tmp_path / "models").mkdir()
    with Server(tmp_path / "models", flags=SERVER_FLAGS) as server:
        yield Triton(server)


def total(model, name):
    return sum(each.value for each in model.metrics() if each.name == f"tritonbatch_{name}_total")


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
        before = total(model, "rows")
        model.execute([{"x": [1]}] * 20)
        until(lambda: len(workers(model)) == 2 and total(model, "rows") >= before + 20)
    assert server.process.returncode == 0, server.log[-3000:]


def test_an_instance_that_is_ended_while_it_holds_requests_hangs_no_reload(own_triton):
    triton = own_triton
    body = """
    options = tb.Options(scheduler="preemptive", arrays="numpy")
    def predict(self, batch): return wait_for("go") or {"y": batch["x"]}
    def execute(self, requests): return super().execute(requests) or note({}, pid=os.getpid())
    def finalize(self):
        import threading
        threading.Timer(0.2, (HERE / "go").touch).start()
        super().finalize()
    """
    group = "instance_group { kind: KIND_CPU count: 2 }"
    config, source = model_files("x FP32 [1]", "y FP32 [1]", body, max_batch_size=1, extra=group)
    # A change to a file of the model's folder would make Triton reload all of it.
    notes = triton.server.repository.parent / "resized"
    notes.mkdir()
    source = source.replace("Path(__file__).parents[1]", f"Path({str(notes)!r})")
    model = Served(triton, triton.load(config, source))
    triton.control.load_model(model.name)
    assert "also touch model.py" in model.log()
    with ThreadPoolExecutor(8) as pool:
        holders = set()
        while len(holders) < 2:
            pool.submit(model.client.infer, {"x": [1]}, timeout=4)
            holders |= {each["pid"] for each in until(lambda: calls_in(notes))}
        (model.directory / "config.pbtxt").write_text(config.replace("count: 2", "count: 1"))
        triton.control.load_model(model.name, client_timeout=30)
    assert model.infer({"x": [2]})["y"].item() == 2
    assert "ended this instance while it held" in model.log()
