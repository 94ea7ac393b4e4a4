"""Writes small models, and runs them on the stand-in or on a real Triton through one interface."""

import contextlib
import fcntl
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import tritonclient.grpc
import urllib3

from tritonbatch._cli.tools.server import free_ports
from tritonbatch.client import Client, InferenceError
from tritonbatch.testing import Request

ROOT = Path(__file__).parents[1]
SERVER_FLAGS = ["--model-control-mode=explicit", "--disable-auto-complete-config"]
SERVER_FLAGS.append("--exit-timeout-secs=2")  # An idle HTTP connection would hold up the end.
# Long enough for all requests of one test to reach the same list.
GATHER = "max_queue_delay_microseconds: 250000"

_SOURCE = """
import fcntl, json, os, time, traceback
from pathlib import Path
import numpy as np{torch}
import tritonbatch as tb

HERE = Path(__file__).parents[1]

def is_rerun():
    '''Whether the library is running rows again, only to check their answers.'''
    names = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    return not {{"_rerun", "_passes"}}.isdisjoint(names)

def note(batch, **more):
    if is_rerun():
        return
    entry = {{name: list(value.shape) for name, value in batch.items()}}
    with open(HERE / "calls", "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps({{**entry, **more}}), file=file)

def wait_for(name):
    deadline = time.monotonic() + 60
    while not (HERE / name).exists() and time.monotonic() < deadline:
        time.sleep(0.002)

class TritonPythonModel({base}):
{body}
"""


def is_before(release):
    """Whether the Triton under test is older. `--triton` sets it, through the `release` fixture."""
    return os.environ.get("TESTED_RELEASE", "24.10") < release


def needs(release, feature):
    if is_before(release):
        pytest.skip(f"Triton has had {feature} since {release}")


def _tensor(kind, spec):
    """For example "x FP32 [-1, 4] optional: true"."""
    name, dtype, dims, rest = re.fullmatch(r"(\S+) (\S+) (\[.*?\])(.*)", spec).groups()
    if kind == "input" and "-1" in dims and "allow_ragged_batch" not in rest:
        rest += " allow_ragged_batch: true"
    dtype = dtype.replace("BYTES", "STRING")
    return f'{kind} {{ name: "{name}" data_type: TYPE_{dtype} dims: {dims} {rest} }}'


def model_files(
    inputs,
    outputs,
    body,
    *,
    max_batch_size=100,
    batching=GATHER,
    extra="",
    base="tb.Model",
    arrays="numpy",
):
    """A model loads in a seventh of the time without torch. So it gets NumPy arrays, unless its
    body mentions torch or `arrays` is "torch"."""
    lines = ['backend: "python"', f"max_batch_size: {max_batch_size}"]
    lines += [_tensor("input", spec.strip()) for spec in inputs.split(";")]
    lines += [_tensor("output", spec.strip()) for spec in outputs.split(";") if spec]
    if batching is not None:
        lines.append(f"dynamic_batching {{ {batching} }}")
    if "instance_group" not in extra:
        lines.append("instance_group { kind: KIND_CPU }")
    if arrays == "numpy" and base == "tb.Model" and not re.search("torch|arrays=", body + extra):
        lines.append('parameters { key: "arrays" value { string_value: "numpy" } }')
    body = textwrap.indent(textwrap.dedent(body), "    ")
    source = _SOURCE.format(base=base, body=body, torch=", torch" * ("torch" in body))
    return "\n".join([*lines, extra, ""]), source


def write_model(directory, config, source):
    (directory / "1").mkdir(parents=True)
    (directory / "config.pbtxt").write_text(config)
    (directory / "1" / "model.py").write_text(source)
    return directory


def calls_in(directory, *, keep=False):
    """What the model has passed to `note`. The next look starts afresh, unless `keep` is true.

    The model may be writing just now, so both sides lock the file, and it is never replaced.
    """
    if not (directory / "calls").exists():
        return []
    with open(directory / "calls", "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        calls = [json.loads(line) for line in file]
        if not keep:
            file.truncate(0)
    return calls


def until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return found


def ramp(*shape, dtype=np.float32, start=1):
    return np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def same(found, expected):
    assert not isinstance(found, Exception), found
    expected = np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_array_equal(found, expected)


def failed(result, code, *words):
    assert isinstance(result, InferenceError), result
    assert result.code == code or getattr(result, "code_is_lost", False), result
    for word in words:
        assert word in result.message, result


def port_flags():
    return [
        f"--{name}-port={port}"
        for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True)
    ]


@contextlib.contextmanager
def serving(command, folder):
    """Runs a `tritonbatch serve` command. Yields its process and its gRPC URL."""
    with subprocess.Popen(
        [*command, *port_flags()], cwd=folder, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process, re.search(r"grpc://[\d.:]+", process.stdout.readline())[0]
        finally:
            process.send_signal(signal.SIGINT)


class Triton:
    """A running server that loads models on request."""

    def __init__(self, server):
        self.server = server
        self.control = tritonclient.grpc.InferenceServerClient(self.address("grpc"))
        self._names = (f"m{number}" for number in itertools.count())

    def address(self, protocol):
        return self.server.url(protocol).partition("//")[2]

    def load(self, config, source, name=None):
        directory = write_model(
            self.server.repository / (name or next(self._names)), config, source
        )
        self.control.load_model(directory.name)
        return directory

    @contextlib.contextmanager
    def copy_of(self, folder):
        """Serves a copy of a model's folder under the same name, until the block ends."""
        directory = shutil.copytree(folder, self.server.repository / folder.name)
        try:
            self.control.load_model(folder.name)
            yield directory
        finally:
            self.control.unload_model(folder.name)
            until(lambda: self.state(folder.name) == "UNAVAILABLE")
            shutil.rmtree(directory)

    def state(self, name):
        index = self.control.get_model_repository_index().models
        return next(each.state for each in index if each.name == name)


class Series(NamedTuple):
    name: str
    labels: dict
    value: float


class Served:
    """A model on a real server, with the interface of `LocalModel`."""

    def __init__(self, triton, directory, protocol="grpc"):
        self.triton = triton
        self.directory = directory
        self.name = directory.name
        self.url = triton.server.url(protocol)
        self.client = Client(self.url, self.name)

    def _one(self, request):
        request = request if isinstance(request, Request) else Request(request)
        try:
            return self.client.infer(
                request.inputs,
                request.priority,
                parameters=request.parameters,
                outputs=request.outputs,
            )
        except InferenceError as error:
            error.code_is_lost = self.url.startswith("http") and is_before("23.12")
            return error

    def execute(self, requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            pending = []
            for request in requests:
                pending.append(pool.submit(self._one, request))
                time.sleep(0.003)
            return [each.result(60) for each in pending]

    def infer(self, request):
        result = self._one(request)
        if isinstance(result, InferenceError):
            raise result
        return result

    def calls(self):
        return calls_in(self.directory)

    def log(self):
        return self.triton.server.log

    def metrics(self):
        """The library's series for this model on the Prometheus endpoint."""
        url = f"{self.triton.server.url('metrics')}/metrics"
        # A connection that is kept open would hold up the server's shutdown.
        text = urllib3.request("GET", url, headers={"Connection": "close"}).data.decode()
        lines = re.findall(rf'(?m)^(tritonbatch_\w+){{(.*model="{self.name}".*)}} (\S+)', text)
        return [
            Series(name, dict(re.findall(r'(\w+)="([^"]*)"', labels)), float(value))
            for name, labels, value in lines
        ]
