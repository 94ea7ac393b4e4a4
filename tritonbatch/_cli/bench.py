"""Measure throughput and latency with NVIDIA's perf_analyzer.

Give one model, or two to compare. With --url they are names on a running server. Without it they
are folders, and a server is started for them.

  tritonbatch bench models/embed models/embed_loop
  tritonbatch bench embed --url grpc://127.0.0.1:8001 --samples texts.jsonl --priorities 1:1,3:7
"""

import argparse
import contextlib
import dataclasses
import json
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._errors import ToolError
from .tools.server import Server, explaining_errors
from .tools.workload import add_input_flags, check_input_flags, link_models, prepare_load

if TYPE_CHECKING:
    from .tools.perf_analyzer import Load, Result

_METRICS_SECONDS = 1.05  # A model sends its metrics once a second.


def _counts(text: str) -> list[int]:
    words = text.split(",")
    if not all(word.strip().isdecimal() and int(word) > 0 for word in words):
        raise argparse.ArgumentTypeError(f"got '{text}', expected numbers from 1 up, as in 1,8,32")
    return [int(word) for word in words]


def _shares(text: str) -> dict[int, int]:
    pairs = [part.split(":") for part in text.split(",")]
    if any(len(pair) != 2 for pair in pairs):
        raise argparse.ArgumentTypeError(f"got '{text}', expected LEVEL:SHARE pairs, as in 1:1,3:7")
    return {_counts(level)[0]: _counts(share)[0] for level, share in pairs}


def _seconds(text: str) -> float:
    if not 0.1 <= float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"got {text}, expected 0.1 to 3600")
    return float(text)


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not colon:
        raise argparse.ArgumentTypeError(f"got '{text}', expected NAME:VALUE")
    return name.strip(), value.strip()


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a model's folder, or its name with --url")
    add("--url", help="a running server: grpc://host:port or http://host:port")
    add("--ca-file", metavar="PEM", help="the certificates to trust for grpcs:// or https://")
    add("--metrics-url", metavar="URL", help="with --url: http://host:8002, for rows and padding")
    add_input_flags(parser)
    add(
        "--concurrency",
        type=_counts,
        default="1,4,16,64",
        metavar="N,N",
        help="default: %(default)s",
    )
    add(
        "--priorities",
        type=_shares,
        metavar="LEVEL:SHARE,...",
        help="divide the callers among levels",
    )
    add(
        "--seconds",
        type=_seconds,
        default=5,
        metavar="S",
        help="for each point (default: %(default)s)",
    )
    add(
        "--header",
        type=_header,
        action="append",
        default=[],
        metavar="NAME:VALUE",
        help="may be repeated",
    )
    add(
        "--output",
        type=Path,
        default="bench",
        metavar="DIR",
        help="for the results (default: %(default)s)",
    )


@contextlib.contextmanager
def _serving(
    options: argparse.Namespace, scratch: Path
) -> Iterator[tuple[str, str | None, list[str]]]:
    """The server's URL, that of its metrics, and the models' names there."""
    from .._spec.pbtxt import read_config

    if options.url:
        yield options.url, options.metrics_url, options.models
        return
    folders = [Path(each).resolve() for each in options.models]
    for folder in folders:
        if not folder.is_dir():
            raise ToolError(f"{folder} is not a folder. For a model on a running server, add --url")
        read_config(folder)
    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        raise ToolError("the models' folders have the same name, and Triton needs two. Rename one")
    repository = scratch / "repository"
    link_models(folders, repository)
    print("Starting Triton ...", file=sys.stderr, flush=True)
    flags = ["--exit-timeout-secs=2"]  # Triton may wait for streams that perf_analyzer has left.
    with explaining_errors(Server(repository, flags=flags, supply_strategy=True)) as server:
        yield server.url("grpc"), server.url("metrics"), names


class _CallWatcher:
    """Tells how full and how padded the calls were, from the library's metrics."""

    def __init__(self, url: str | None, model: str) -> None:
        self._url, self._model = url, model
        self._before = self._totals()

    def _totals(self) -> dict[str, float]:
        from .tools.totals import read_totals

        return read_totals(self._url, self._model) if self._url else {}

    def since_last(self) -> dict[str, float]:
        """The figures for a result. A model that has no such metrics gets none."""
        if self._url:
            time.sleep(_METRICS_SECONDS)
        before, self._before = self._before, self._totals()
        new = defaultdict(float, {k: value - before.get(k, 0) for k, value in self._before.items()})
        if new["calls_total"] <= 0:
            return {}
        padding, real = new["elements_total:padding"], new["elements_total:real"]
        return {
            "rows_per_call": new["rows_total"] / new["calls_total"],
            "padding_share": padding / max(padding + real, 1),
        }


def _divided(load: "Load", callers: int, shares: dict[int, int] | None) -> list["Load"]:
    shares = shares or {0: 1}
    total = sum(shares.values())
    return [
        dataclasses.replace(
            load, priority=level, concurrency=max(1, round(callers * share / total))
        )
        for level, share in shares.items()
    ]


_COLUMNS = {
    "throughput": ("per s", ".1f"),
    "p50_ms": ("p50 ms", ".1f"),
    "p95_ms": ("p95 ms", ".1f"),
    "p99_ms": ("p99 ms", ".1f"),
    "first_response_ms": ("first ms", ".1f"),
    "responses_per_second": ("responses per s", ".1f"),
    "rows_per_call": ("rows in a call", ".1f"),
    "padding_share": ("padding", ".0%"),
}


def _rows(points: list[list[list["Result"]]]) -> list[list[str]]:
    """A row for each number of callers and level, with the models side by side."""
    lines = [results for point in points for results in zip(*point, strict=True)]
    columns = [["callers", *(str(line[0].concurrency) for line in lines)]]
    columns.append(["priority", *(str(line[0].priority or "default") for line in lines)])
    first, *others = models = list(zip(*lines, strict=True))
    for results in models:
        for key, (title, form) in _COLUMNS.items():
            values = [getattr(each, key) for each in results]
            if any(value is not None for value in values):
                title = f"{results[0].model}: {title}" if key == "throughput" else title
                columns.append([title, *("" if v is None else format(v, form) for v in values)])
    for results in others:
        ratios = (a.throughput / b.throughput for a, b in zip(first, results, strict=True))
        columns.append([f"{first[0].model} / {results[0].model}", *(f"{r:.2f}x" for r in ratios)])
    return [list(row) for row in zip(*columns, strict=True)]


def _sweep(options: argparse.Namespace, scratch: Path) -> list[list[list["Result"]]]:
    """For each number of callers and each model, a result for each level."""
    from .tools import perf_analyzer

    points: list[list[list[Result]]] = []
    levels = list(options.priorities or [0])
    connection = {"headers": dict(options.header), "ca_file": options.ca_file}
    with _serving(options, scratch) as (url, metrics_url, names):
        loads = [
            prepare_load(options, url, name, scratch / f"{i}.json", levels, **connection)[0]
            for i, name in enumerate(names)
        ]
        options.output.mkdir(parents=True, exist_ok=True)
        watchers = [_CallWatcher(metrics_url, name) for name in names]
        total = len(options.concurrency) * len(loads)
        for callers in options.concurrency:
            points.append([])
            for load, watcher in zip(loads, watchers, strict=True):
                step = sum(map(len, points)) + 1
                print(f"[{step}/{total}] {load.model}, {callers} at once", file=sys.stderr)
                mixed = _divided(load, callers, options.priorities)
                results = perf_analyzer.measure(mixed, options.seconds)
                calls: dict[str, Any] = watcher.since_last()
                points[-1].append([dataclasses.replace(each, **calls) for each in results])
    return points


def run(options: argparse.Namespace) -> int:
    from .tools import perf_analyzer, report

    check_input_flags(options, None if options.url else Path(options.models[0]))
    perf_analyzer.find()
    with tempfile.TemporaryDirectory() as scratch:
        points = _sweep(options, Path(scratch))
    results = [result for point in points for results in point for result in results]
    text = report.table(_rows(points))
    print(text)
    (options.output / "results.md").write_text(text + "\n")
    document = {
        "format": 1,
        "results": [{k: v for k, v in vars(each).items() if v is not None} for each in results],
    }
    (options.output / "results.json").write_text(json.dumps(document, indent=2) + "\n")
    report.plot_latency(results, options.output / "latency.png")
    print(f"The results are in {options.output}/", file=sys.stderr)
    return 0
