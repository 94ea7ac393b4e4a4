"""Measures one model on a real server, under one setting after another."""

import argparse
import contextlib
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import tritonclient.grpc
from tritonclient.utils import InferenceServerException

from ..._errors import ToolError
from . import perf_analyzer
from .search import Point
from .server import Server, explaining_errors
from .setting import Setting, rewritten
from .workload import link_models, prepare_load

_LONGEST_LOAD_SECONDS = 3600
_LEAST_REQUESTS = 10  # In a measurement of a slow model.


class Rig:
    """
    Attributes:
        requests: The samples that the model gets.
        deadline: When a load or a measurement is broken off with TimeoutError, by `time.monotonic`.
        problems: Why a setting could not be measured, for each such setting.
    """

    def __init__(
        self, server: Server, folder: Path, text: str, options: argparse.Namespace, deadline: float
    ) -> None:
        self._folder, self._text = folder, text
        self._address = server.url("grpc").removeprefix("grpc://")
        self._loaded: Setting | None = Setting.of(text)
        self._last: perf_analyzer.Result | None = None  # Since the model was loaded.
        self.deadline = deadline
        self.problems: dict[Setting, str] = {}
        file = server.repository.parent / "input.json"
        self._load, self.requests = prepare_load(
            options, server.url("grpc"), folder.name, file, timeout=self._seconds_left()
        )

    def _seconds_left(self) -> float:
        return min(max(self.deadline - time.monotonic(), 0.01), _LONGEST_LOAD_SECONDS)

    def measure_alone(self) -> Point:
        """A quick look at one caller, under today's setting. This also warms the model up."""
        (result,) = perf_analyzer.measure([replace(self._load, requests=3)], 1, self.deadline)
        self._last = result
        return Point(Setting.of(self._text), 1, result.throughput, result.p50_ms, result.p95_ms)

    def measure(self, setting: Setting, callers: int, seconds: float) -> Point | None:
        load = replace(self._load, concurrency=callers)
        try:
            if setting != self._loaded:
                self._reload(setting)
            if self._last is None:
                warm_up = replace(load, requests=3 * callers)
                (self._last,) = perf_analyzer.measure([warm_up], seconds, self.deadline)
            # perf_analyzer gives up on a model that is slower than its windows of time.
            if 4 * (self._last.p50_ms / 1e3 + setting.delay_microseconds / 1e6) >= seconds:
                load = replace(load, requests=max(3 * callers, _LEAST_REQUESTS))
            (result,) = perf_analyzer.measure([load], seconds, self.deadline)
        except (InferenceServerException, ToolError) as error:
            if time.monotonic() >= self.deadline:
                raise TimeoutError from None
            self.problems[setting] = " ".join(str(error).partition("\n\nAt:")[0].split())
            return None
        self._last = result
        return Point(setting, callers, result.throughput, result.p50_ms, result.p95_ms)

    def _reload(self, setting: Setting) -> None:
        self._loaded = self._last = None
        (self._folder / "config.pbtxt").write_text(rewritten(self._text, setting), "utf-8")
        with tritonclient.grpc.InferenceServerClient(self._address) as control:
            # Unloading first keeps two sets of instances from being in memory at once.
            for change in (control.unload_model, control.load_model):
                change(self._folder.name, client_timeout=self._seconds_left())
        self._loaded = setting


@contextlib.contextmanager
def serving_copy(
    model: Path, text: str, options: argparse.Namespace, deadline: float = math.inf
) -> Iterator[Rig]:
    """Serves the model from a folder of links, so that only a copy of its config is changed."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "repository", model.name)
        link_models([model], folder.parent)
        folder.unlink()
        folder.mkdir()
        (folder / "config.pbtxt").write_text(text, "utf-8")
        for each in model.iterdir():
            if each.name != "config.pbtxt":
                (folder / each.name).symlink_to(each)
        flags = ["--model-control-mode=explicit", "--load-model=*", "--exit-timeout-secs=2"]
        sources = [
            each for neighbour in folder.parent.iterdir() for each in neighbour.glob("*/*.py")
        ]
        if not any(b"auto_complete_config" in each.read_bytes() for each in sources):
            flags.append("--disable-auto-complete-config")  # It imports each model twice.
        server = Server(folder.parent, flags=flags, supply_strategy=True, deadline=deadline)
        with explaining_errors(server):
            try:
                yield Rig(server, folder, text, options, deadline)
            finally:
                if time.monotonic() >= deadline:
                    server.process.kill()  # It would first finish the load or the requests.
                    server.process.wait()
