"""Settles the CUDA path on a real card, within ten minutes: `make check-gpu`.

It runs the GPU tests, compute-sanitizer on the library's kernel, and the benchmarks, and prints one
table. Each part has a process and a time limit of its own, so one that fails hides no other.
With `cpu`, it is a rehearsal on the pretend device and at small sizes, which measures nothing.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import torch

from tritonbatch._cli.tools.report import table

from .rounds import Figure, progress

TESTS, IS_REAL = Path(sys.argv[1]), "cpu" not in sys.argv
# The tests run beside the sanitizer, and then the sections one by one. That leaves the build 90 s.
TEST_SECONDS = 240 if IS_REAL else 900
SECTION_SECONDS = {"collate": 30, "MiniLM": 50, "BERT-large": 60, "Llama": 130}
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"] + [
    "--require-gpu"
] * IS_REAL


class Run(NamedTuple):
    has_passed: bool
    lines: list[str]
    ending: str  # Its last words, and where the rest are.


def run(name: str, command: list[str], seconds: int) -> Run:
    progress(f"== {name}")
    started, log = time.monotonic(), Path(f"{name}.log").resolve()
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as file:
        limited = ["timeout", "--signal=KILL", str(seconds), *command]
        status = subprocess.call(limited, stdout=file, stderr=file, env=environment)
    lines = log.read_text(errors="replace").strip().splitlines() or [""]
    last = f"stopped after {seconds} s" if time.monotonic() - started > seconds else lines[-1]
    return Run(status == 0, lines, last.strip("= ")[:100] + f"; see {log}" * (status != 0))


def verdict(work: str, done: Run) -> list[str]:
    return [work, "", "", "passed" if done.has_passed else "FAILED", done.ending]


def sanitized() -> list[str]:
    work, nvcc = "compute-sanitizer on the collate kernel", shutil.which("nvcc") or ""
    places = os.pathsep.join([os.environ["PATH"], str(Path(nvcc).resolve().parent)])
    if not (IS_REAL and (sanitizer := shutil.which("compute-sanitizer", path=places))):
        return [work, "", "", "NOT RUN", "it is not on PATH" if IS_REAL else "there is no GPU"]
    # The profiler cannot run under it, and the tests that kill a context do so on purpose.
    tests = [str(TESTS / "test_gpu.py"), "-k", "not cpu and not transfers and not context"]
    command = [sanitizer, "--error-exitcode=1", "--kernel-name", "kns=pad_blocks", *PYTEST, *tests]
    return verdict(work, run("sanitizer", command, TEST_SECONDS))


def measured(section: str, seconds: int) -> list[list[str]]:
    command = [sys.executable, "-m", "perf.gpu", section, *([] if IS_REAL else ["cpu"])]
    done = run(section, command, seconds)
    figures = (Figure(**json.loads(line)) for line in done.lines if line.startswith('{"work"'))
    rows = [[cells[n] for n in (0, 1, 4, 5, 6)] for cells in map(Figure.cells, figures)]
    return rows if done.has_passed else [*rows, verdict(f"the benchmark of {section}", done)]


def main() -> int:
    if IS_REAL and not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU. To rehearse, add GPU=cpu")
    with ThreadPoolExecutor() as pool:
        sanitizing = pool.submit(sanitized)
        rows = [verdict("the GPU tests", run("tests", [*PYTEST, str(TESTS)], TEST_SECONDS))]
        rows.append(sanitizing.result())
    rows += [row for each in SECTION_SECONDS.items() for row in measured(*each)]
    card = torch.cuda.get_device_name() if IS_REAL else "A rehearsal, whose figures mean nothing"
    print(f"{card}; torch {torch.__version__}, transformers {version('transformers')}\n")
    print(table([["Work", "Median", "Target", "", "Detail"], *rows]))
    return any(row[3] == "FAILED" for row in rows)


if __name__ == "__main__":
    sys.exit(main())
