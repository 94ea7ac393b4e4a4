"""Measures one model on a real server, under one setting after another."""

import argparse
import contextlib
import tempfile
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

_LEAST_REQUESTS = 10  # In a measurement of a slow model.


class Rig:
    """
    Attributes:
        requests: The samples that the model gets.
        problems: Why a setting could not be measured, for each such setting.
    """

    def __init__(
        self, server: Server, folder: Path, text: str, options: argparse.Namespace
    ) -> None:
        self._folder, self._text = folder, text
        self._address = server.url("grpc").removeprefix("grpc://")
        self._loaded: Setting | None = Setting.of(text)
        self._last: perf_analyzer.Result | None = None  # Since the model was loaded.
        self.problems: dict[Setting, str] = {}
        file = server.repository.parent / "input.json"
        self._load, self.requests = prepare_load(options, server.url("grpc"), folder.name, file)

    def latency_alone_ms(self) -> float:
        """Under the setting that is loaded. This also warms the model up."""
        (self._last,) = perf_analyzer.measure([replace(self._load, requests=3)], 1)
        return self._last.p50_ms

    def measure(self, setting: Setting, callers: int, seconds: float) -> Point | None:
        load = replace(self._load, concurrency=callers)
        try:
            if setting != self._loaded:
                self._reload(setting)
            if self._last is None:
                warm_up = replace(load, requests=3 * callers)
                (self._last,) = perf_analyzer.measure([warm_up], seconds)
            # perf_analyzer gives up on a model that is slower than its windows of time.
            if 4 * (self._last.p50_ms / 1e3 + setting.delay_microseconds / 1e6) >= seconds:
                load = replace(load, requests=max(3 * callers, _LEAST_REQUESTS))
            (result,) = perf_analyzer.measure([load], seconds)
        except (InferenceServerException, ToolError) as error:
            self.problems[setting] = " ".join(str(error).partition("\n\nAt:")[0].split())
            return None
        self._last = result
        return Point(setting, callers, result.throughput, result.p50_ms, result.p95_ms)

    def _reload(self, setting: Setting) -> None:
        self._loaded = self._last = None
        (self._folder / "config.pbtxt").write_text(rewritten(self._text, setting), "utf-8")
        with tritonclient.grpc.InferenceServerClient(self._address) as control:
            # Unloading first keeps two sets of instances from being in memory at once.
            control.unload_model(self._folder.name)
            control.load_model(self._folder.name)
        self._loaded = setting


@contextlib.contextmanager
def serving_copy(model: Path, text: str, options: argparse.Namespace) -> Iterator[Rig]:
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
        with explaining_errors(Server(folder.parent, flags=flags, supply_strategy=True)) as server:
            yield Rig(server, folder, text, options)
