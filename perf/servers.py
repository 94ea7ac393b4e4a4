"""Starts PyTriton, TorchServe and infinity on loopback, for benchmarks and for tests."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import urllib3

from tritonbatch._cli.tools.server import LOOPBACK, free_ports, with_library_path

TOKEN = "local-benchmark"
# PyTriton asks for its token on the statistics calls that perf_analyzer makes.
PYTRITON_HEADERS = {"triton-grpc-protocol-triton-access-token": TOKEN}


@contextlib.contextmanager
def _running(
    command: Sequence[str], home: Path, probes: Mapping[str, bytes], grace: float
) -> Iterator[None]:
    """Runs a server until the block ends, and then gives it `grace` seconds to clean up.

    It is ready when each URL answers with its text.
    """
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    # Without this, PyTriton's stub may load the system's libpython beside another Python's library.
    environment = with_library_path([sysconfig.get_config_var("LIBDIR")])
    environment |= {"PATH": path, "TMPDIR": str(home), "TEMP": str(home)}
    log = home / "server.log"
    with log.open("w") as file:
        process = subprocess.Popen(
            command, cwd=home, env=environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        deadline = time.monotonic() + 180
        while not all(_answers(url, text) for url, text in probes.items()):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"the server did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.2)
        yield
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            process.send_signal(signal.SIGINT)
            process.wait(grace)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _answers(url: str, text: bytes) -> bool:
    try:
        reply = urllib3.request(
            "GET", url, retries=False, timeout=5, headers={"Connection": "close"}
        )
    except urllib3.exceptions.HTTPError:
        return False
    return reply.status == 200 and text in reply.data


@contextlib.contextmanager
def pytriton(script: Path, home: Path, models: Sequence[str]) -> Iterator[dict[str, str]]:
    """Runs a script that takes two ports and a token. Yields a URL for each protocol."""
    http, grpc = free_ports(2)
    probes = {f"http://{LOOPBACK}:{http}/v2/models/{name}/ready": b"" for name in models}
    with _running([sys.executable, str(script), str(http), str(grpc), TOKEN], home, probes, 40):
        yield {"http": f"http://{LOOPBACK}:{http}", "grpc": f"grpc://{LOOPBACK}:{grpc}"}


@contextlib.contextmanager
def infinity(
    program: Path, home: Path, engine: str, model: str, batch_sizes: Sequence[int]
) -> Iterator[str]:
    """Serves the model once for each batch size, which is also its name. Yields the URL."""
    (port,) = free_ports(1)
    command = ["env", "DO_NOT_TRACK=1", "INFINITY_ANONYMOUS_USAGE_STATS=0", f"INFINITY_HOME={home}"]
    command += [str(program), "v2", f"--host={LOOPBACK}", f"--port={port}", "--log-level=warning"]
    command += [f"--engine={engine}", "--device=cpu", "--dtype=float32"]
    command += ["--no-model-warmup", "--no-trust-remote-code"]
    if engine == "optimum":  # By default it would give other answers.
        command += ["--pooling-method=mean", "--onnx-do-not-prefer-quantized"]
    for size in batch_sizes:
        command += [f"--model-id={model}", f"--served-model-name={size}", f"--batch-size={size}"]
    with _running(command, home, {f"http://{LOOPBACK}:{port}/health": b""}, 3):
        yield f"http://{LOOPBACK}:{port}/embeddings"


@contextlib.contextmanager
def torchserve(home: Path, models: Mapping[str, Sequence[Path]], settings: str) -> Iterator[str]:
    """Serves each model's files, the first being its handler. Yields the URL before the name."""
    for name, files in models.items():
        folder = home / "store" / name
        (folder / "MAR-INF").mkdir(parents=True)
        for file in files:
            shutil.copy(file, folder)
        (folder / "model.yaml").write_text(f"minWorkers: 1\nmaxWorkers: 1\n{settings}\n")
        model = {"modelName": name, "modelVersion": "1", "handler": files[0].name}
        manifest = {"runtime": "python", "model": {**model, "configFile": "model.yaml"}}
        (folder / "MAR-INF" / "MANIFEST.json").write_text(json.dumps(manifest))
    ports = free_ports(5)
    lines = ["disable_system_metrics=true", "job_queue_size=1000"]
    for service, port in zip(("inference", "management", "metrics"), ports, strict=False):
        lines.append(f"{service}_address=http://{LOOPBACK}:{port}")
    for service, port in zip(("inference", "management"), ports[3:], strict=True):
        lines += [f"grpc_{service}_address={LOOPBACK}", f"grpc_{service}_port={port}"]
    (home / "config.properties").write_text("\n".join(lines))
    command = [
        str(Path(sys.executable).with_name("torchserve")),
        "--start",
        "--foreground",
        "--ncs",
    ]
    command += [
        "--disable-token-auth",
        "--ts-config",
        "config.properties",
        "--model-store",
        "store",
    ]
    command += ["--models", *(f"{name}={name}" for name in models)]
    probes = {f"http://{LOOPBACK}:{ports[1]}/models/{name}": b'"READY"' for name in models}
    with _running(command, home, probes, 1):
        yield f"http://{LOOPBACK}:{ports[0]}/predictions/"
