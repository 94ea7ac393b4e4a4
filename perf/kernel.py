"""`tb.collate` and the planner, with no server."""

import dataclasses
import itertools
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

import tritonbatch as tb
from tritonbatch import _kernel
from tritonbatch._schedule.cost import Cost

from .rounds import Figure, mixed_lengths, rates, ratio

MASKED = {"x": tb.Input(mask="mask")}


def numpy_loop(rows: list[np.ndarray]) -> tuple[torch.Tensor, torch.Tensor]:
    lengths = [len(row) for row in rows]
    data = np.zeros((len(rows), max(lengths)), np.int64)
    for index, row in enumerate(rows):
        data[index, : len(row)] = row
    mask = np.arange(data.shape[1]) < np.array(lengths)[:, None]
    return torch.from_numpy(data), torch.from_numpy(mask)


def torch_padding(rows: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
    data = pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([row.shape[0] for row in rows], device=data.device)
    return data, torch.arange(data.shape[1], device=data.device) < lengths[:, None]


def token_requests(count: int) -> list[dict[str, np.ndarray]]:
    return [{"x": np.arange(length)[None]} for length in mixed_lengths(count)]


def audio_requests(width: int = 80) -> list[dict[str, np.ndarray]]:
    lengths = np.random.default_rng(0).integers(200, 1501, 32)
    return [{"x": np.ones((1, length, width), np.float32)} for length in lengths]


def extra_memory() -> float:
    """The rise in a fresh process's peak memory during one collate, in padded batches."""

    def kilobytes(field: str) -> int:
        with open("/proc/self/status") as file:
            return next(int(line.split()[1]) for line in file if line.startswith(field))

    requests = audio_requests(800)
    tb.collate(token_requests(2), MASKED)
    before = kilobytes("VmRSS")
    batch = tb.collate(requests, MASKED)
    return (kilobytes("VmHWM") - before) * 1024 / batch["x"].nbytes


def growth(work: str, small: Callable[[], Any], large: Callable[[], Any]) -> Figure:
    found = rates({"small": small, "large": large}, seconds=0.2)
    return Figure(work, ratio("", found["small"], found["large"]).values, 12, at_most=True)


def run() -> Iterator[Figure]:
    requests = token_requests(64)
    rows = [request["x"][0] for request in requests]
    tensors = [torch.from_numpy(row) for row in rows]
    for expected in (numpy_loop(rows), torch_padding(tensors)):
        assert all(map(torch.equal, tb.collate(requests, MASKED).values(), expected))
    found = rates(
        {
            "ours": lambda: tb.collate(requests, MASKED),
            "numpy": lambda: numpy_loop(rows),
            "torch": lambda: torch_padding(tensors),
        }
    )
    yield ratio("collate 64 token rows, against a NumPy loop", found["ours"], found["numpy"], 3)
    yield ratio("collate 64 token rows, against pad_sequence", found["ours"], found["torch"], 10)

    audio, wide = audio_requests(), audio_requests(800)
    source = tb.collate(audio)["x"].numpy().copy()
    target = source.copy()

    def on_threads(threads: int) -> None:
        _kernel.set_threads(threads)
        tb.collate(audio)

    found = rates(
        {
            "one": lambda: on_threads(1),
            "ours": lambda: on_threads(torch.get_num_threads()),
            "memcpy": lambda: np.copyto(target, source),
        }
    )
    _kernel.set_threads(torch.get_num_threads())
    yield ratio("collate 32 spectrograms, against memcpy", found["ours"], found["memcpy"], 0.9)
    yield ratio("the same on one thread", found["one"], found["memcpy"])

    many = token_requests(640)
    yield growth(
        "time to collate ten times the rows",
        lambda: tb.collate(requests, MASKED),
        lambda: tb.collate(many, MASKED),
    )
    # The smaller batch fits the processor's cache and the larger does not, which slows memcpy too.
    work = "time to collate ten times the bytes"
    yield growth(work, lambda: tb.collate(audio), lambda: tb.collate(wide))
    large = tb.collate(wide)["x"].numpy().copy()
    spare = large.copy()
    copying = growth(
        "the same for memcpy", lambda: np.copyto(target, source), lambda: np.copyto(spare, large)
    )
    yield dataclasses.replace(copying, target=None)
    turns = itertools.cycle([audio_requests() for _ in range(10)])
    kept = deque((tb.collate(next(turns)) for _ in range(10)), maxlen=10)
    yield growth(
        f"{work}, neither in cache",
        lambda: kept.append(tb.collate(next(turns))),
        lambda: tb.collate(wide),
    )
    cutter = _kernel.Cutter([(1, 1, 8, False, True)], np.inf, np.inf, np.inf, [], [])
    items = [SimpleNamespace(count=1, size=(length,)) for length in mixed_lengths(10_000)]
    few = items[:1000]
    yield growth(
        "time to plan ten times the rows",
        lambda: cutter.cut(few, Cost(2e-3, 2e-4), np.inf, np.inf),
        lambda: cutter.cut(items, Cost(2e-3, 2e-4), np.inf, np.inf),
    )
    code = "from perf.kernel import extra_memory; print(extra_memory())"
    peak = float(subprocess.check_output([sys.executable, "-c", code]))
    yield Figure("extra memory, in padded batches", [peak], 1.5, at_most=True)
