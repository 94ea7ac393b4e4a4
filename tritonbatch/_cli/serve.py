"""Serve a model repository with Triton.

Runs tritonserver from PATH, or else the one in NVIDIA's nvidia-pytriton wheel, until Ctrl-C.
It listens on 127.0.0.1. Any other flag goes to the server, as in --http-address=0.0.0.0.
Models that use tritonbatch get the batch strategy, and nothing is written into the repository.
"""

import argparse
import contextlib
import re
import sys
from pathlib import Path

from .._errors import ToolError
from .tools.server import Server, unescaped

_RECORD = re.compile(r"([IWE])\d{4} \S+ \d+ \S+\] ")
_HARMLESS = re.compile(r"CUDA|Cuda|cuda|NVML|DCGM|pinned system memory")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repository", type=Path, metavar="REPOSITORY", help="a folder of models")
    for name, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        parser.add_argument(
            f"--{name}-port", type=int, default=port, metavar="N", help="default: %(default)s"
        )
    parser.add_argument("--verbose", action="store_true", help="show Triton's whole start-up log")


def run(options: argparse.Namespace) -> int:
    ready = False
    verbose = options.verbose or any(flag.startswith("--log-verbose") for flag in options.flags)

    def echo(line: str) -> None:
        record = _RECORD.match(line)
        # While it starts, Triton prints pages of tables, and complains if there is no GPU.
        notable = record and record[1] == "W" and not _HARMLESS.search(line)
        if ready or verbose or notable or (record and "tritonbatch: " in line):
            print(unescaped(line), end="", file=sys.stderr, flush=True)

    ports = (options.http_port, options.grpc_port, options.metrics_port)
    print(f"Loading the models in {options.repository} ...", file=sys.stderr, flush=True)
    with Server(options.repository, ports, options.flags, echo, supply_strategy=True) as server:
        ready = True
        with contextlib.suppress(KeyboardInterrupt):
            urls = f"{server.url('http')}, {server.url('grpc')}, {server.url('metrics')}/metrics"
            print(f"Ready: {urls}. Ctrl-C stops it.", flush=True)
            if status := server.process.wait():
                raise ToolError(f"the server ended with status {status}")
    return 0
