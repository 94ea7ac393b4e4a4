"""MiniLM with no server, against OpenVINO and ONNX Runtime on sorted chunks of their best size."""

import contextlib
import functools
import pydoc_data.topics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch.nn.utils.rnn import pad_sequence

import tritonbatch as tb

from . import engines
from .rounds import Figure, interleave, mixed_lengths, ratio, sized

NAME, ROWS, LIST = "sentence-transformers/all-MiniLM-L6-v2", 128, 32
CHUNK_SIZES = (2, 4, 8)
Engine = Callable[[Any], tuple[float, Any]]


def text_rows(seed: int) -> list[list[int]]:
    """Pieces of Python's own manual, since the loss of INT8 depends on real text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    ids = tokenizer.encode(" ".join(pydoc_data.topics.topics.values())[:200_000], verbose=False)
    lengths = mixed_lengths(sized(ROWS, 8), seed)
    starts = np.random.default_rng(seed).integers(1, len(ids) - 300, len(lengths))
    return [[ids[0], *ids[at : at + n - 2], ids[-1]] for at, n in zip(starts, lengths, strict=True)]


def ours(dtype: Any) -> Engine:
    """It takes the rows in the order in which they come."""
    net = tb.optimized(transformers.AutoModel.from_pretrained(NAME), dtype=dtype)

    @torch.inference_mode()
    def embed(work: Any) -> tuple[float, Any]:
        (rows, size), found, started = work, [], time.perf_counter()
        for first in range(0, len(rows), size):
            ids = pad_sequence([torch.tensor(each) for each in rows[first : first + size]], True)
            hidden = net(input_ids=ids, attention_mask=(mask := ids != 0)).last_hidden_state
            found.append((mask[:, None].float() @ hidden)[:, 0])
        return time.perf_counter() - started, torch.cat(found)

    return embed


def least_cosine(found: Any, expected: Any) -> float:
    return torch.cosine_similarity(torch.as_tensor(found), expected).min().item()


def race(threads: int, all_of: dict[str, Engine], rows: Any) -> Iterator[Figure]:
    def rate(name: str, size: int) -> float:
        time.sleep(0.1)  # The last contender's threads spin for a while.
        return len(rows) / all_of[name]((rows, size))[0]

    expected = all_of["ours"]((rows, LIST))[1]
    cosines = {name: least_cosine(each((rows, 4))[1], expected) for name, each in all_of.items()}
    best = {
        name: LIST
        if name.startswith("ours")
        else max(CHUNK_SIZES, key=functools.partial(rate, name))
        for name in all_of
    }
    for work, sizes, target in (
        ("batched", best, 1.2),
        ("row by row", dict.fromkeys(best, 1), 1.0),
    ):
        found = interleave({n: functools.partial(rate, n, sizes[n]) for n in all_of}, 3)
        for peer in (each for each in all_of if not each.startswith("ours")):
            own = "ours in INT8" if "INT8" in peer else "ours"
            title = f"MiniLM, {threads} threads, {work}, {own} against {peer}"
            figure = ratio(title, found[own], found[peer], target, "rows/s")
            figure.detail += f"; least cosines {cosines[own]:.4f} and {cosines[peer]:.4f}"
            yield figure
        title = f"MiniLM, {threads} threads, {work}, ours in BF16 against ours"
        yield ratio(title, found["ours in BF16"], found["ours"], unit="rows/s")


def run() -> Iterator[Figure]:
    file, rows = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), text_rows(0)
    own = {"ours": ours(None), "ours in INT8": ours("int8"), "ours in BF16": ours("bf16")}
    for threads in (1, 2):
        torch.set_num_threads(threads)
        peers = {
            "ONNX Runtime": engines.library("onnx_runtime", file, threads),
            "OpenVINO": engines.library("openvino_encoder", file, threads),
            "OpenVINO INT8": engines.library("openvino_encoder", file, threads, text_rows(1)[:48]),
        }
        with contextlib.ExitStack() as stack:
            started = {name: stack.enter_context(each) for name, each in peers.items()}
            yield from race(threads, own | started, rows)
