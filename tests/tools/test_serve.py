import os
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
from harness import model_files, port_flags, serving, until, write_model

from tritonbatch._cli.tools.server import Server
from tritonbatch.client import Client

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


def test_mistakes_are_named(command, tmp_path):
    assert "not a folder" in command("serve", "nowhere")[1]
    assert (
        "Serve the folder that holds it" in command("serve", write_model(tmp_path / "m", *PLAIN))[1]
    )
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, text = command("serve", ".", *port_flags(), "--grpc-port", taken.getsockname()[1])
    assert (status, "--grpc-port" in text) == (1, True)
    assert "no-such-flag" in command("serve", ".", *port_flags(), "--no-such-flag")[1]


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


def test_a_misplaced_model_py_does_not_hang(command, tmp_path):
    folder = write_model(tmp_path / "models" / "m", *PLAIN)
    (folder / "1" / "model.py").rename(folder / "model.py")
    status, text = command("serve", "models", *port_flags())
    assert (status, "model file not found" in text) == (1, True), text
