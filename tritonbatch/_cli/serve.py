"""Serve a model repository with Triton.

Runs tritonserver from PATH, or else the one in NVIDIA's nvidia-pytriton wheel, until Ctrl-C.
It listens on 127.0.0.1. Any other flag goes to the server, as in --http-address=0.0.0.0.
Models that use tritonbatch get the batch strategy, and nothing is written into the repository.
If the process of such a model dies, the server is started again.
If a tritonserver on PATH has its backends outside /opt/tritonserver, pass --backend-directory.
"""

import argparse
import re
import sys
from pathlib import Path

import urllib3

from .._errors import ToolError
from . import openai
from .tools.server import LOOPBACK, Server, has_ended, unescaped

_WATCH_SECONDS = 0.5
_GRACE_SECONDS = 5  # Before a restart, the other models have so long to finish their requests.
_RECORD = re.compile(r"([IWE])\d{4} \S+ \d+ (\S+)\] ")
_NO_GPU = re.compile(r"CUDA|Cuda|cuda|NVML|DCGM|pinned system memory")
_TRITON_S_OWN = re.compile(r"Error: Failed to initialize NVML|error: creating server|Signal \(")
_STUB_TRACEBACK = re.compile(r"At:$|  .*\(\d+\): \S+$")  # A failed load is explained afterwards.


class _Echo:
    """Shows the server's log. While it starts, Triton prints pages of tables and complains if there
    is no GPU, so until then this shows only other warnings and what the models write."""

    def __init__(self, shows_all: bool) -> None:
        self.shows_all = shows_all
        self._is_in_table = False

    def __call__(self, line: str) -> None:
        if record := _RECORD.match(line):
            self._is_in_table = not line[record.end() :].strip()
            is_shown = ".py:" in record[2] or (record[1] == "W" and not _NO_GPU.search(line))
        else:
            self._is_in_table &= line[0] in "+|"
            is_own = self._is_in_table or _TRITON_S_OWN.match(line) or _STUB_TRACEBACK.match(line)
            is_shown = bool(line.strip()) and not is_own
        if is_shown or self.shows_all:
            print(unescaped(line) if record else line, end="", file=sys.stderr, flush=True)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("repository", type=Path, metavar="REPOSITORY", help="a folder of models")
    for name, port in (("http", 8000), ("grpc", 8001), ("metrics", 8002)):
        parser.add_argument(
            f"--{name}-port", type=int, default=port, metavar="N", help="default: %(default)s"
        )
    parser.add_argument("--verbose", action="store_true", help="show Triton's whole start-up log")
    openai.add_flags(parser, default_port=None)


def run(options: argparse.Namespace) -> int:
    if options.openai_port is None:
        if options.api_key:
            raise ToolError("got --api-key, which guards only --openai-port, expected that too")
        return _serve(options, [])
    with openai.front_end(options, _grpc_url(options)) as (url, _):
        return _serve(options, [f"OpenAI's API at {url}"])


def _grpc_url(options: argparse.Namespace) -> str:
    """That of the server which is about to start."""
    server = Server(options.repository, flags=options.flags)
    if (server.flag("--allow-grpc") or "true").lower() not in ("true", "1", "on"):
        raise ToolError("got --openai-port with gRPC switched off, expected it to be on")
    host = server.flag("--grpc-address") or LOOPBACK
    return f"grpc://{LOOPBACK if host == '0.0.0.0' else host}:{options.grpc_port}"


def _serve(options: argparse.Namespace, other_urls: list[str]) -> int:
    is_verbose = options.verbose or any(flag.startswith("--log-verbose") for flag in options.flags)
    echo = _Echo(is_verbose)
    ports = (options.http_port, options.grpc_port, options.metrics_port)
    print(f"Loading the models in {options.repository} ...", file=sys.stderr, flush=True)
    flags = options.flags
    while True:
        with Server(options.repository, ports, flags, echo, supply_strategy=True) as server:
            echo.shows_all = True
            try:
                urls = [server.url("http"), server.url("grpc"), f"{server.url('metrics')}/metrics"]
                print(f"Ready: {', '.join([*urls, *other_urls])}. Ctrl-C stops it.", flush=True)
                if not (dead := _watch(server)):
                    return 0
            except KeyboardInterrupt:
                return 0
            # Triton neither starts the process again nor ends the requests that it held.
            print(
                f"The process of {dead[0]} has died. Starting again ...",
                file=sys.stderr,
                flush=True,
            )
            flags = _with_loaded_models(server, options.flags)
            server.stop_seconds = _GRACE_SECONDS
        echo.shows_all = is_verbose


def _watch(server: Server) -> list[str]:
    """Waits until the server ends, or a model's process dies. Returns the models that have."""
    while not (dead := server.dead_models()):
        if has_ended(server.process, _WATCH_SECONDS):
            if status := server.process.wait():
                raise ToolError(f"the server ended with status {status}")
            break
    return dead


def _with_loaded_models(server: Server, flags: list[str]) -> list[str]:
    """Under explicit control, the models that clients have loaded must come back too."""
    if (server.flag("--model-control-mode") or "").lower() != "explicit":
        return flags
    try:
        url = f"{server.url('http')}/v2/repository/index"
        index = urllib3.request("POST", url, json={"ready": True}, timeout=5).json()
        names = {each["name"] for each in index}
    except (urllib3.exceptions.HTTPError, ValueError, TypeError):
        return flags
    words = zip(["", *flags], flags, strict=False)
    others = [word for last, word in words if "--load-model" not in (last, word.partition("=")[0])]
    return [*others, *(f"--load-model={name}" for name in sorted(names))]
