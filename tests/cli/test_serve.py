import itertools
import os
import signal
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import tritonclient.grpc as grpc
from harness import model_files, port_flags, serving, until, write_model

from tritonbatch._cli.tools.server import Server, _command
from tritonbatch.client import Client, InferenceError

SERVE = [sys.executable, "-m", "tritonbatch", "serve", "models", "--disable-auto-complete-config"]
PLAIN = model_files(
    "x FP32 [1]", "y FP32 [1]", "def predict(self, b): return {'y': b['x']}", batching=""
)


def alive(processes):
    return [each for each in processes if each.is_running() and each.status() != "zombie"]


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_it_listens_on_loopback_passes_flags_and_leaves_nothing(tmp_path, ending, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    write_model(tmp_path / "models" / "m", *PLAIN)
    with serving([*SERVE, "--id=mine"], tmp_path) as (process, url), Client(url, "m") as client:
        assert client.infer({"x": 3})["y"].item() == 3
        assert client._grpc.get_server_metadata().name == "mine"
        children = psutil.Process(process.pid).children(recursive=True)
        listening = [c.laddr.ip for c in children[0].net_connections() if c.status == "LISTEN"]
        assert [address.removeprefix("::ffff:") for address in listening] == ["127.0.0.1"] * 3
        (scratch,) = tmp_path.glob("tritonbatch_*")
        assert list(Path("/dev/shm").glob(f"{scratch.name}*"))
        process.send_signal(ending)
        assert process.wait(60) == (0 if ending == signal.SIGINT else -ending)
    until(lambda: not alive(children))
    assert not list(Path("/dev/shm").glob(f"{scratch.name}*"))


@pytest.mark.parametrize(
    ("config", "source", "words"),
    [
        (
            PLAIN[0],
            "\n\nimport no_such_module",
            ["m: ModuleNotFoundError", "no_such_module", "line 3"],
        ),
        (PLAIN[0].replace('"x"', '"x" optional: true'), PLAIN[1], ["tb.Input(default=...)"]),
        ("dynamic_batching { 2,4,8 }", PLAIN[1], ["1:20: Expected identifier"]),
    ],
    ids=["import", "declaration", "syntax"],
)
def test_a_failed_load_is_explained_in_a_few_lines(command, tmp_path, config, source, words):
    write_model(tmp_path / "models" / "m", config, source)
    status, text = command(*SERVE[3:], *port_flags())
    assert status == 1
    assert len(text.splitlines()) <= 6, text
    assert all(word in text for word in words), text


def test_what_a_model_says_while_it_loads_is_shown_and_triton_s_tables_are_not(tmp_path, capfd):
    body = """
    options = tb.Options(arrays="numpy")
    def load(self):
        import logging, warnings, triton_python_backend_utils as pb
        print("| printed 犬")
        warnings.warn("warned")
        logging.getLogger("tritonbatch").warning("no CUDA kernel")
        pb.Logger.log_info("logged")
    def predict(self, b): return {'y': b['x']}
    """
    write_model(tmp_path / "models" / "m", *model_files("x FP32 [1]", "y FP32 [1]", body))
    with serving(SERVE, tmp_path):
        shown = capfd.readouterr().err
    for words in ("| printed 犬", "UserWarning: warned", "tritonbatch: no CUDA kernel", "logged"):
        assert words in shown
    assert "+---" not in shown


STEPS = """
options = tb.Options(arrays="numpy", until="done")
def predict(self, batch):
    time.sleep(0.02)
    done = (batch["x"] > 0) | (HERE / "go").exists()
    return {"pid": [os.getpid()] * len(done), "done": done}
"""
STREAM = model_files(
    "x FP32 [1]",
    "pid INT64 [1]",
    STEPS,
    batching="",
    extra="model_transaction_policy { decoupled: true }",
)


def test_when_a_model_s_process_dies_its_requests_end_and_it_comes_back(tmp_path):
    write_model(tmp_path / "models" / "m", *STREAM)
    with serving([*SERVE, "--model-control-mode=explicit"], tmp_path) as (process, url):
        with grpc.InferenceServerClient(url.removeprefix("grpc://")) as control:
            control.load_model("m")
        with Client(url, "m") as client, pytest.raises(InferenceError):
            stream = client.stream({"x": 0})
            os.kill(killed := next(stream)["pid"].item(), signal.SIGKILL)
            list(stream)
        assert "Ready" in process.stdout.readline()
        with Client(url, "m", retries=8) as client:
            assert next(client.stream({"x": 1}))["pid"].item() != killed


def test_a_stop_waits_for_open_streams_as_long_as_the_exit_timeout_says(tmp_path):
    folder = write_model(tmp_path / "models" / "m", *STREAM)
    assert Server(tmp_path, flags=["--exit-timeout-secs=120"]).stop_seconds > 120
    with serving([*SERVE, "--exit-timeout-secs=120"], tmp_path) as (process, url):
        with Client(url, "m") as client:
            stream = client.stream({"x": 0})
            next(stream)
            process.send_signal(signal.SIGTERM)
            assert len(list(itertools.islice(stream, 100))) == 100
            (folder / "go").touch()
            list(stream)
        assert process.wait(60) == 0


def test_mistakes_are_named(command, tmp_path, monkeypatch):
    assert "not a folder" in command("serve", "nowhere")[1]
    assert (
        "Serve the folder that holds it" in command("serve", write_model(tmp_path / "m", *PLAIN))[1]
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, text = command("serve", ".", *port_flags(), "--grpc-port", taken.getsockname()[1])
    assert (status, "--grpc-port" in text) == (1, True)
    assert "no-such-flag" in command("serve", ".", *port_flags(), "--no-such-flag")[1]
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "no bash on PATH" in command("serve", ".", *port_flags())[1]


@pytest.fixture
def put_on_path(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    def put(script):
        (tmp_path / "tritonserver").write_text(script)
        (tmp_path / "tritonserver").chmod(0o755)

    return put


# Like Triton, it announces each service before it binds the port.
SLOW_TO_BIND = f"""#!{sys.executable}
import re, signal, socket, sys, time
signal.signal(signal.SIGINT, signal.SIG_DFL)  # A job in the background inherits that it is ignored.
for service in ("GRPCInferenceService", "HTTPService", "Metrics Service"):
    print("Started", service, "at 127.0.0.1", flush=True)
sockets = []
for port in re.findall("-port=([0-9]+)", " ".join(sys.argv)):
    time.sleep(0.3)
    sockets.append(socket.create_server(("127.0.0.1", int(port))))
signal.pause()
"""


def test_ready_means_that_every_port_is_open(tmp_path, put_on_path):
    put_on_path(SLOW_TO_BIND)
    with Server(tmp_path) as server:
        found = psutil.Process(server.process.pid).net_connections()
        assert {c.laddr.port for c in found if c.status == "LISTEN"} == {*server.ports.values()}


def test_it_gets_ready_with_a_silent_log(tmp_path):
    write_model(tmp_path / "models" / "m", *PLAIN)
    with serving([*SERVE, "--log-info=false"], tmp_path) as (_, url), Client(url, "m") as client:
        assert client.infer({"x": 3})["y"].item() == 3


def test_a_tritonserver_on_path_comes_first(command, put_on_path):
    put_on_path('#!/bin/sh\necho "error: from PATH $*"\nexit 1\n')
    text = command("serve", ".", *port_flags())[1]
    assert "from PATH" in text
    assert "--http-address=127.0.0.1" in text


# It imports tritonbatch without torch, and answers with the level that it sees.
SEES_ITS_LEVEL = """
import json, numpy as np, tritonbatch
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        levels = [json.loads(each.parameters()).get("priority_level", 0) for each in requests]
        return [pb.InferenceResponse([pb.Tensor("y", np.full((1, 1), n, "f"))]) for n in levels]
"""


@pytest.mark.parametrize("on_path", [False, True], ids=["embedded", "on PATH"])
def test_it_supplies_the_strategy_and_writes_nothing(tmp_path, put_on_path, monkeypatch, on_path):
    levels = "dynamic_batching { priority_levels: 3 default_priority_level: 2"
    config = PLAIN[0].replace("dynamic_batching {", levels)
    write_model(tmp_path / "models" / "m", config, SEES_ITS_LEVEL)
    flags = []
    if on_path:
        (program, *flags), environment = _command(tmp_path / "installed")
        put_on_path(f'#!/bin/sh\nexec {program} "$@"\n')
        monkeypatch.setenv("LD_LIBRARY_PATH", environment["LD_LIBRARY_PATH"])
        monkeypatch.setenv("LD_PRELOAD", environment.get("LD_PRELOAD", ""))
    x = grpc.InferInput("x", [1, 1], "FP32").set_data_from_numpy(np.ones((1, 1), "f"))
    with (
        serving([*SERVE, *flags], tmp_path) as (_, url),
        grpc.InferenceServerClient(url.removeprefix("grpc://")) as client,
    ):
        assert client.infer("m", [x], priority=3).as_numpy("y").item() == 3
        assert not list(tmp_path.glob("[mi]*/**/batchstrategy.so"))


def test_the_server_s_other_backends_and_its_own_strategy_stay(command, tmp_path, put_on_path):
    put_on_path("#!/bin/sh\nfor last; do :; done\necho error: $(cd ${last#*=}; ls -d */*)\n")
    for file in ("backends/python/stub", "backends/onnx/library"):
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()
    serve = ["serve", ".", *port_flags(), "--backend-directory=backends"]
    assert "error: onnx/library python/batchstrategy.so python/stub" in command(*serve)[1]
    (tmp_path / "backends/python/batchstrategy.so").write_text("theirs")
    put_on_path("#!/bin/sh\nfor last; do :; done\necho error: $(cat ${last#*=}/python/*.so)\n")
    assert "error: theirs" in command(*serve)[1]


def test_a_misplaced_model_py_does_not_hang(command, tmp_path):
    """Triton's stub segfaults here, before any Python runs: its destructor reads the shared memory
    that it has not yet opened. The server then waits for it for ever."""
    folder = write_model(tmp_path / "models" / "m", *PLAIN)
    (folder / "1" / "model.py").rename(folder / "model.py")
    status, text = command("serve", "models", *port_flags())
    assert (status, "model file not found" in text) == (1, True), text
