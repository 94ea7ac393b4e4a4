"""What the end-to-end benchmarks share: a repository of contenders, input files and rounds."""

import contextlib
import dataclasses
import itertools
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from tritonbatch._cli.tools import perf_analyzer
from tritonbatch._cli.tools.perf_analyzer import Load
from tritonbatch._cli.tools.server import Server
from tritonbatch.client import Client

from .rounds import interleave, progress

EXAMPLES = Path(__file__).parents[1] / "model_repository"
PEERS = Path(__file__).parent / "peers"


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A scratch folder. Models get one thread, which leaves a core to the server and the load."""
    one = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, one):
        yield Path(scratch)


def add_model(
    home: Path,
    name: str,
    example: str,
    peer: str = "",
    rows: int = 0,
    levels: int = 0,
    **parameters: object,
) -> None:
    """Copies an example. A peer gets the same config, with its own model.py."""
    folder = Path(shutil.copytree(EXAMPLES / example, home / "models" / name))
    if peer:
        shutil.copy(PEERS / peer, folder / "1" / "model.py")
    text = (folder / "config.pbtxt").read_text()
    if rows:
        text = re.sub(r"max_batch_size: \d+", f"max_batch_size: {rows}", text)
    if levels:
        block = f"dynamic_batching {{ priority_levels: {levels} default_priority_level: {levels} }}"
        text = text.replace("dynamic_batching { }", block)
    for key, value in parameters.items():
        text += f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
    (folder / "config.pbtxt").write_text(text)


def serve(home: Path) -> Server:
    flags = ["--disable-auto-complete-config", "--model-control-mode=explicit", "--load-model=*"]
    return Server(home / "models", flags=[*flags, "--exit-timeout-secs=2"])


def token_rows(lengths: Sequence[int]) -> list[dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    return [{"input_ids": random.integers(1000, 30000, (1, length))} for length in lengths]


def input_file(
    home: Path, url: str, model: str, samples: Sequence[Mapping[str, np.ndarray]]
) -> Path:
    with Client(url, model) as client:
        path = home / f"input{len(list(home.glob('input*')))}.json"
        return perf_analyzer.write_input(path, list(map(dict, samples)), client._config)


def require_same_answers(
    places: Sequence[tuple[str, str]], samples: Sequence[Mapping[str, np.ndarray]], output: str
) -> None:
    """A race means nothing unless the contenders, each a URL and a name, compute the same."""
    answers = []
    for url, model in places:
        with Client(url, model) as client:
            answers.append(np.concatenate([each[output] for each in client.infer(samples)]))
        np.testing.assert_allclose(answers[-1], answers[0], atol=1e-4, err_msg=model)


def race(
    loads: Mapping[str, Load], rounds: int, seconds: float = 10, files: Sequence[Path] = ()
) -> dict[str, list[float]]:
    """Requests per second in each round, after one round of warm-up.

    With `files`, each round sends the next of them, where a load has not chosen its own.
    """
    progress(f"   ({', '.join(loads)})")

    def contender(load: Load) -> Callable[[], float]:
        own = not files or load.input_file not in files
        turns = itertools.cycle([load.input_file] if own else files)

        def throughput() -> float:
            this = dataclasses.replace(load, input_file=next(turns))
            return perf_analyzer.measure([this], seconds)[0].throughput

        throughput()
        return throughput

    return interleave({name: contender(load) for name, load in loads.items()}, rounds)


def memory(server: Server) -> tuple[int, int]:
    """Private bytes of the server and its models, and bytes of its shared memory."""
    root = psutil.Process(server.process.pid)
    sizes = [each.memory_info() for each in (root, *root.children(recursive=True))]
    resident = sum(size.rss - size.shared for size in sizes)  # the system may drop mapped files
    shared = sum(each.stat().st_size for each in Path("/dev/shm").glob(f"{server.memory_prefix}*"))
    return resident, shared
