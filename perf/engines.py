"""Starts the engines that `make build/peers/installed` has built, and converts models for them."""

import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tenacity
import urllib3

PEERS = Path(__file__).parents[1] / "build" / "peers"
_PROGRAMS, _LLAMA = PEERS / "env" / "bin", PEERS / "llama-build" / "bin"


def _environment() -> dict[str, str]:
    """Each engine is told its threads by its own setting. With CI set, OpenVINO reports nothing."""
    return {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")} | {"CI": "true"}


def _made(name: str, *command: object) -> Path:
    """Runs the command with the path as its last argument, unless an earlier run has made it."""
    if not (path := PEERS / "models" / name).exists():
        path.parent.mkdir(exist_ok=True)
        words = [str(each) for each in (*command, path)]
        subprocess.run(words, check=True, capture_output=True, env=_environment())
    return path


def gguf(folder: Path, name: str, kind: str) -> Path:
    converter = (_PROGRAMS / "python", PEERS / "llama.cpp" / "convert_hf_to_gguf.py")
    return _made(f"{name}-{kind}.gguf", *converter, folder, "--outtype", kind, "--outfile")


def openvino_int8(folder: Path, name: str) -> Path:
    options = ("--task", "text-generation-with-past", "--weight-format", "int8")
    return _made(name, _PROGRAMS / "optimum-cli", "export", "openvino", "-m", folder, *options)


def ctranslate2_whisper(source: str) -> Path:
    files = ("--copy_files", "tokenizer.json", "preprocessor_config.json")
    converter = _PROGRAMS / "ct2-transformers-converter"
    return _made(source.replace("/", "-"), converter, "--model", source, *files, "--output_dir")


@contextlib.contextmanager
def library(engine: str, *settings: object) -> Iterator[Callable[[Any], tuple[float, Any]]]:
    """Yields a function that gives the seconds and the result of some work. See
    peers/engines.py."""
    script = Path(__file__).parent / "peers" / "engines.py"
    command = [_PROGRAMS / "python", "-P", script, engine, json.dumps(settings, default=str)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=_environment(), **pipes) as process:

        def run(work: Any) -> tuple[float, Any]:
            print(json.dumps(work), file=process.stdin, flush=True)
            return tuple(json.loads(process.stdout.readline()))

        yield run


@contextlib.contextmanager
def llama_server(model: Path, threads: int, callers: int) -> Iterator[str]:
    """Yields its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    sizes = ("--threads", threads, "--parallel", callers, "--ctx-size", 640 * callers)
    address = ("--host", "127.0.0.1", "--port", port, "--threads-http", callers + 2)
    words = (_LLAMA / "llama-server", "--model", model, *sizes, *address, "--cache-ram", 0)
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, words)), env=_environment(), **quiet) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            patience = {"stop": tenacity.stop_after_delay(120), "wait": tenacity.wait_fixed(0.1)}
            for attempt in tenacity.Retrying(**patience):
                with attempt:
                    assert urllib3.request("GET", f"{url}/health", retries=False).status == 200
            yield url
        finally:
            process.terminate()
