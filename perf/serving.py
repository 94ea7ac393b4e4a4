"""What the end-to-end benchmarks share: a repository of contenders, input files and rounds."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import psutil

from tritonbatch._cli.tools import perf_analyzer
from tritonbatch._cli.tools.perf_analyzer import Load
from tritonbatch._cli.tools.server import Server
from tritonbatch.client import Client

from .rounds import Figure, interleave, progress

EXAMPLES = Path(__file__).parents[1] / "model_repository"
PEERS = Path(__file__).parent / "peers"
SPEECH = Path(__file__).parents[1] / "tests" / "data" / "speech.flac"
WORDS = "the a of and to in is was for on with by from ship river city night story water road music"

# Every contender inherits these. One thread for a model leaves a core to the server and the load.
# The malloc settings are those that tritonbatch otherwise makes for its own models alone.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "ORT_INTRA_OP_NUM_THREADS": "1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """A scratch folder, and the same environment for every process that is started meanwhile."""
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict(os.environ, ENVIRONMENT):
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


def add_pretrained(home: Path, name: str, source: str, *flags: str) -> None:
    """Writes a model as `tritonbatch new --from` does."""
    command = ["new", str(home / "models" / name), "--from", source, *flags]
    subprocess.run([sys.executable, "-m", "tritonbatch", *command], check=True, capture_output=True)


def edit_model(home: Path, name: str, file: str, old: str, new: str) -> None:
    path = home / "models" / name / file
    text = path.read_text()
    if old not in text:
        raise ValueError(f"{path} does not contain {old!r}")
    path.write_text(text.replace(old, new))


def add_unwrapped(home: Path, name: str, example: str) -> None:
    """Copies an example, and takes `tb.optimized` out of it."""
    add_model(home, name, example)
    edit_model(home, name, "1/model.py", "tb.optimized(", "(")


def serve(home: Path, supply_strategy: bool = False) -> Server:
    flags = ["--disable-auto-complete-config", "--model-control-mode=explicit", "--load-model=*"]
    return Server(
        home / "models", flags=[*flags, "--exit-timeout-secs=2"], supply_strategy=supply_strategy
    )


def token_rows(lengths: Sequence[int]) -> list[dict[str, np.ndarray]]:
    random = np.random.default_rng(0)
    return [{"input_ids": random.integers(1000, 30000, (1, length))} for length in lengths]


def sentence(words: int, seed: int) -> str:
    """Common words, each of which is one token."""
    return " ".join(np.random.default_rng(seed).choice(WORDS.split(), words))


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


def race(loads: Mapping[str, Load], rounds: int, seconds: float = 10) -> dict[str, list[float]]:
    """Requests per second by perf_analyzer in each round, after one round of warm-up."""
    progress(f"   ({', '.join(loads)})")
    contenders = {
        name: lambda load=load: perf_analyzer.measure([load], seconds)[0].throughput
        for name, load in loads.items()
    }
    interleave(contenders, 1)
    return interleave(contenders, rounds)


class Memory(NamedTuple):
    """In bytes."""

    private: int  # Of the server and its models.
    of_models: int  # The part of that in the models' own processes.
    shared: int


def memory(server: Server) -> Memory:
    root = psutil.Process(server.process.pid)
    sizes = [each.memory_info() for each in (root, *root.children(recursive=True))]
    private = [size.rss - size.shared for size in sizes]  # The system may drop mapped files.
    shared = sum(each.stat().st_size for each in Path("/dev/shm").glob(f"{server.memory_prefix}*"))
    return Memory(sum(private), sum(private[1:]), shared)


def add_files(home: Path, name: str, config: str, source: str) -> None:
    (home / "models" / name / "1").mkdir(parents=True)
    (home / "models" / name / "config.pbtxt").write_text(config)
    (home / "models" / name / "1" / "model.py").write_text(source)


def memory_figures(work: str, early: Memory, late: Memory) -> Iterator[Figure]:
    """Compares what `memory` gave after a fifth of a soak, and at its end."""
    kinds = ("memory", "the models' part of it", "shared memory")
    for kind, before, after in zip(kinds, early, late, strict=True):
        detail = f"{after / 2**20:.1f} against {before / 2**20:.1f} MiB"
        text = f"{work}: {kind} at the end, against after a fifth"
        yield Figure(text, [after / before], 1.02, True, detail)
