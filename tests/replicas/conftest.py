"""Two real servers behind HAProxy, which runs the config that users get."""

import contextlib
import os
import shutil
import subprocess

import pytest
from harness import ROOT, model_files, until, write_model
from tls import make_certificate

from tritonbatch._cli.tools.server import Server, free_ports
from tritonbatch.client import Client, InferenceError

MARKED = """
inputs = {"x": tb.Input(lengths="n")}
outputs = {"y": tb.Output(like="x")}
options = tb.Options(arrays="numpy", scheduler="%s", group_by=("add",))
def check(self, request):
    note({}, first=int(request["x"][0, 0]), **request.parameters)
def predict(self, batch):
    time.sleep(0.005)
    if (batch["x"] == -999).any():
        raise RuntimeError("CUDA error: device-side assert triggered")
    if (batch["x"] < 0).any():
        wait_for("go")
    y = batch["x"] + batch["n"][:, None] + batch.parameters.get("add", 0)
    return {"y": y, "replica": [HERE.parent.name] * len(y)}
"""
STEPS = """
state = {"taken": tb.State(dims=(1,), dtype="INT64", initial=0)}
options = tb.Options(arrays="numpy", until="done")
def predict(self, batch):
    time.sleep(0.01)
    value = batch["start"] - batch["taken"]
    return {"value": value, "taken": batch["taken"] + 1, "done": value[:, 0] <= 1}
"""
SUMS = """
state = {"sum": tb.State(dims=(1,), dtype="INT64", initial=0)}
options = tb.Options(arrays="numpy")
def predict(self, batch):
    total = batch["sum"] + batch["x"]
    return {"sum": total, "total": total, "replica": [HERE.parent.name] * len(total)}
"""
SCHEDULERS = ("inline", "preemptive")


def write_repository(folder):
    levels = "priority_levels: 3 default_priority_level: 3"
    for name in SCHEDULERS:
        tensors = "x INT64 [-1]", "y INT64 [-1]; replica BYTES [1]"
        write_model(folder / name, *model_files(*tensors, MARKED % name, batching=levels))
    decoupled = "model_transaction_policy { decoupled: true }"
    files = model_files("start INT64 [1]", "value INT64 [1]", STEPS, batching="", extra=decoupled)
    write_model(folder / "steps", *files)
    oldest = "sequence_batching { max_sequence_idle_microseconds: 60000000 oldest {"
    oldest += " max_candidate_sequences: 64 } }"
    tensors = "x INT64 [1]", "total INT64 [1]; replica BYTES [1]"
    write_model(folder / "sums", *model_files(*tensors, SUMS, batching=None, extra=oldest))


class Fleet:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.ca_file, key = make_certificate(folder)
        (folder / "both.pem").write_text(self.ca_file.read_text() + key.read_text())
        ports = free_ports(8)
        self._ports = {"first": ports[:3], "second": ports[3:6]}
        self.urls = {"https": f"https://127.0.0.1:{ports[6]}"}
        self.urls["grpcs"] = f"grpcs://127.0.0.1:{ports[7]}"
        self.replicas = {}
        places = {"HTTPS_ADDRESS": ports[6], "GRPCS_ADDRESS": ports[7]}
        for name, (http, grpc, _) in self._ports.items():
            write_repository(folder / name)
            places |= {f"{name.upper()}_HTTP": http, f"{name.upper()}_GRPC": grpc}
        environment = os.environ | {key: f"127.0.0.1:{port}" for key, port in places.items()}
        environment["CERTIFICATE"] = str(folder / "both.pem")
        assert shutil.which("haproxy"), "there is no haproxy; `make test-replicas` installs it"
        command = ["haproxy", "-db", "-f", ROOT / "configs/deploy/haproxy.cfg"]
        proxy = stack.enter_context(subprocess.Popen(command, env=environment))
        stack.callback(proxy.kill)

    def restore(self):
        """Starts each replica that is not running, and waits until the proxy uses both."""
        flags = ["--disable-auto-complete-config", "--exit-timeout-secs=15"]
        for name, ports in self._ports.items():
            if name not in self.replicas or self.replicas[name].process.poll() is not None:
                server = Server(self.folder / name, ports, flags, supply_strategy=True)
                self.replicas[name] = self._stack.enter_context(server)
        until(lambda: self._answering() == {b"first", b"second"})

    def _answering(self):
        with contextlib.suppress(InferenceError), self.client("grpcs", "inline") as client:
            return {client.infer({"x": [0]})["replica"].item() for _ in range(4)}

    def client(self, protocol, model, kind=Client, **options):
        return kind(self.urls[protocol], model, ca_file=self.ca_file, **options)


@pytest.fixture(scope="session")
def _fleet(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Fleet(tmp_path_factory.mktemp("replicas"), stack)


@pytest.fixture
def fleet(_fleet):
    _fleet.restore()
    return _fleet


@pytest.fixture(params=["grpcs", "https"])
def protocol(request):
    return request.param


@pytest.fixture(params=SCHEDULERS)
def scheduler(request):
    return request.param
