"""The memory that one call adds at its peak, with `tb.unpadded` and without. There is no server."""

import multiprocessing
import os
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import tritonbatch as tb

from .peers.tokens import NAMES
from .rounds import Figure, mixed_lengths, sized


def status_bytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


@torch.inference_mode()
def peaks(name: str, auto_class: str, lengths: list[int]) -> list[int]:
    """The growth of resident memory during a call without padding, and during one with it."""
    import transformers

    net = getattr(transformers, auto_class).from_pretrained(NAMES[name], use_cache=False)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(1000, 30000, mask.shape, generator=torch.Generator().manual_seed(0))
    found = []
    for contender in (tb.unpadded(net), net):
        # The first call brings in the weights, and the buffers that the matrix library keeps.
        contender(ids, attention_mask=mask)
        Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the earlier peak.
        before = status_bytes("VmRSS")
        contender(ids, attention_mask=mask)
        found.append(status_bytes("VmHWM") - before)
    return found


def run() -> Iterator[Figure]:
    rows = sized(32, 8)
    cases = {
        "MiniLM, mixed lengths": ("minilm", "AutoModel", mixed_lengths(rows)),
        "MiniLM, one padded position": ("minilm", "AutoModel", [64] * (rows - 1) + [63]),
        "distilgpt2 with logits": ("distilgpt2", "AutoModelForCausalLM", mixed_lengths(rows // 4)),
    }
    # In this process malloc returns every tensor to the system as soon as it is freed.
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pending = {work: pool.submit(peaks, *case) for work, case in cases.items()}
        for work, result in pending.items():
            ours, padded = result.result()
            detail = f"{ours / 2**20:.0f} against {padded / 2**20:.0f} MiB"
            work = f"peak memory of a call, {work}, against padded"
            yield Figure(work, [ours / padded], 1, at_most=True, detail=detail)
