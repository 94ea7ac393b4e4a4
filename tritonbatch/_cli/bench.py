"""Measure throughput and latency with NVIDIA's perf_analyzer.

Give one model, or two to compare. With --url they are names on a running server. Without it they
are folders, and a server is started for them.

  tritonbatch bench models/embed models/embed_loop
  tritonbatch bench embed --url grpc://127.0.0.1:8001 --samples texts.jsonl --priorities 1:1,3:7
"""

import argparse
import contextlib
import dataclasses
import importlib.util
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from .._errors import ToolError
from .tools.server import Server, logged_error

if TYPE_CHECKING:
    from .tools.perf_analyzer import Load, Result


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
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--lengths",
        default="lognormal:3.2,1.0,3,256",
        help="sizes of generated input: N, uniform:LOW,HIGH or lognormal:MEAN,SIGMA,LOW,HIGH "
        "(default: %(default)s)",
    )
    source.add_argument("--samples", type=Path, metavar="PATH", help="real input, as for `check`")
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
def _serving(options: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, list[str]]]:
    """The URL, and the models' names there."""
    from ..testing._pbtxt import read_config

    if options.url:
        yield options.url, options.models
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
    repository.mkdir()
    # A neighbour that a model names may be a step of its ensemble, or a model that it calls.
    texts = [
        file.read_text(errors="replace")
        for folder in folders
        for file in (folder / "config.pbtxt", *folder.glob("[0-9]*/*.py"))
    ]
    neighbours = [
        config.parent
        for folder in folders
        for config in folder.parent.glob("*/config.pbtxt")
        if any(f"{quote}{config.parent.name}{quote}" in text for text in texts for quote in "\"'")
    ]
    for name, folder in {each.name: each for each in (*neighbours, *folders)}.items():
        (repository / name).symlink_to(folder)
    print("Starting Triton ...", file=sys.stderr, flush=True)
    with Server(repository, supply_strategy=True) as server:
        try:
            yield server.url("grpc"), names
        except ToolError as error:
            raise ToolError(logged_error(str(error), server.log)[0]) from None


def _first_load(options: argparse.Namespace, url: str, model: str, path: Path) -> "Load":
    """Writes the model's input, and makes sure that the model answers it."""
    from .._spec.config import ERROR_OUTPUT
    from ..client import Client, InferenceError
    from ..testing import _samples as samples
    from .tools.perf_analyzer import Load, write_input

    headers = dict(options.header)
    try:
        with Client(url, model, headers=headers) as client:
            config = client._config
            if options.samples:
                requests = samples.read_samples(options.samples, config)
            else:
                requests = samples.generate(config, samples.draw_lengths(options.lengths, 256))
            by_size = sorted(requests, key=lambda each: sum(array.size for array in each.values()))
            for level in options.priorities or [0]:
                for request in (by_size[0], by_size[-1]):
                    if config.sequences and not config.decoupled:
                        with client.sequence() as sequence:
                            sequence.infer(request, last=True)
                    elif not config.sequences:
                        list(client.stream(request, level))
            if ERROR_OUTPUT in config.outputs:  # perf_analyzer would count a refusal as an answer
                client.infer(requests)
    except (InferenceError, ValueError) as error:
        made = not options.samples and getattr(error, "code", "") in ("INVALID_ARG", "INTERNAL")
        advice = (
            f". The input was generated by --lengths {options.lengths}; --samples gives your own"
        )
        raise ToolError(f"model '{model}': {error}{advice if made else ''}") from None
    return Load(
        url,
        model,
        write_input(path, requests, config),
        1,
        headers=headers,
        streams=config.decoupled,
    )


def _divided(load: "Load", callers: int, shares: dict[int, int] | None) -> list["Load"]:
    shares = shares or {0: 1}
    total = sum(shares.values())
    return [
        dataclasses.replace(
            load, priority=level, concurrency=max(1, round(callers * share / total))
        )
        for level, share in shares.items()
    ]


def _rows(points: list[list[list["Result"]]]) -> list[list[str]]:
    """A row for each number of callers and level, with the models side by side."""
    names = [results[0].model for results in points[0]]
    heading = ["callers", "priority"]
    for name, (result, *_) in zip(names, points[0], strict=True):
        heading += [f"{name}: per s", "p50 ms", "p95 ms", "p99 ms"]
        heading += ["first ms", "responses per s"] * (result.first_response_ms is not None)
    rows = [heading + [f"{names[0]} / {name}" for name in names[1:]]]
    for point in points:
        for results in zip(*point, strict=True):
            first = results[0]
            row = [str(first.concurrency), str(first.priority or "default")]
            for each in results:
                figures = (each.throughput, each.p50_ms, each.p95_ms, each.p99_ms)
                streamed = (each.first_response_ms, each.responses_per_second)
                row += [f"{n:.1f}" for n in (*figures, *streamed) if n is not None]
            rows.append(
                row + [f"{first.throughput / each.throughput:.2f}x" for each in results[1:]]
            )
    return rows


def run(options: argparse.Namespace) -> int:
    from ..testing import _samples as samples
    from .tools import perf_analyzer, report

    samples.draw_lengths(options.lengths, 1)
    if options.samples and not options.samples.exists():
        raise ToolError(f"there is no {options.samples}")
    perf_analyzer.find()
    points: list[list[list[Result]]] = []
    with tempfile.TemporaryDirectory() as scratch, _serving(options, Path(scratch)) as (url, names):
        loads = [
            _first_load(options, url, name, Path(scratch, f"{i}.json"))
            for i, name in enumerate(names)
        ]
        options.output.mkdir(parents=True, exist_ok=True)
        total = len(options.concurrency) * len(loads)
        for callers in options.concurrency:
            points.append([])
            for load in loads:
                step = sum(map(len, points)) + 1
                print(
                    f"[{step}/{total}] {load.model}, {callers} at once", file=sys.stderr, flush=True
                )
                mixed = _divided(load, callers, options.priorities)
                points[-1].append(perf_analyzer.measure(mixed, options.seconds))
    results = [result for point in points for results in point for result in results]
    text = report.table(_rows(points))
    print(text)
    (options.output / "results.md").write_text(text + "\n")
    document = {
        "format": 1,
        "results": [{k: v for k, v in vars(each).items() if v is not None} for each in results],
    }
    (options.output / "results.json").write_text(json.dumps(document, indent=2) + "\n")
    if importlib.util.find_spec("matplotlib"):
        report.plot_latency(results, options.output / "latency.png")
    else:
        print("There is no plot. For one, run: pip install matplotlib", file=sys.stderr)
    print(f"The results are in {options.output}/", file=sys.stderr)
    return 0
