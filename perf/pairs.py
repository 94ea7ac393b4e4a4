"""A reranker's tokens for long texts, with no server: time and memory must follow the length."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tritonbatch as tb

from .rounds import Figure, interleave, rates, ratio, sized

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
WORDS = ["the", "river", "city", "opens", "old", "market", "near", "every", "winter", "train"]


def text(size: int, seed: int = 0) -> bytes:
    return " ".join(np.random.default_rng(seed).choice(WORDS, size // 4)).encode()[:size]


def decoder() -> Callable[[list[Any]], list[Any]]:
    file = hf_hub_download(NAME, "tokenizer.json")
    return tb.decode.tokens(file, after="query", types="types", truncate=True)


def milliseconds(size: int, passages: int, passage_size: int) -> Callable[[], float]:
    """Each passage is in a call of its own, which is the worst case for a long query."""
    decode, query, passage = decoder(), bytearray(text(size)), text(passage_size, 1)

    def measure() -> float:
        sent, started = bytes(query), time.process_time()  # A new request brings a new object.
        for _ in range(passages):
            decode([(sent, passage)])
        return 1e3 * (time.process_time() - started)

    return measure


def peak_megabytes() -> float:
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def added_megabytes(size: int) -> float:
    """By how much one pair raises this process's peak memory."""
    decode, pair = decoder(), (text(size), text(size, 1))
    decode([(b"a", b"b")])
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = peak_megabytes()
    decode([pair])
    return peak_megabytes() - before


def short_pairs() -> Figure:
    query, passages = text(60), [text(400, seed) for seed in range(32)]
    decode, peer = decoder(), Tokenizer.from_file(hf_hub_download(NAME, "tokenizer.json"))
    peer.enable_truncation(512)

    def by_the_tokenizer() -> list[Any]:
        encoded = peer.encode_batch_fast([(query.decode(), each.decode()) for each in passages])
        return [(np.array(each.ids), np.array(each.type_ids)) for each in encoded]

    found = rates(
        {"ours": lambda: decode([(query, each) for each in passages]), "peer": by_the_tokenizer}
    )
    return ratio("32 short pairs, against the tokenizer's own pairs", found["ours"], found["peer"])


def run() -> Iterator[Figure]:
    large = sized(1 << 20, 1 << 14)  # The default limit on a text is 1 MiB.
    small = large // 10
    times = interleave(
        {
            "small": milliseconds(small, 1, small),
            "large": milliseconds(large, 1, large),
            "one passage": milliseconds(large, 1, 400),
            "many passages": milliseconds(large, 100, 400),
        },
        rounds=7,
    )
    longer = f"a pair of {large:,} bytes each, against a tenth of that"
    shared = f"time for a query of {large:,} bytes with 100 passages, against one"
    for figure in (
        ratio(f"time for {longer}", times["large"], times["small"], 15, "ms"),
        ratio(shared, times["many passages"], times["one passage"], 1.5, "ms"),
    ):
        figure.at_most = True
        yield figure
    for size in (small, large):
        added = float(subprocess.check_output([sys.executable, "-m", "perf.pairs", str(size)]))
        work = f"peak memory for a pair of {size:,} bytes each, against those bytes"
        yield Figure(work, [added * 2**20 / (2 * size)], 100, True, f"{added:.0f} MiB")
    yield short_pairs()


if __name__ == "__main__":
    print(added_megabytes(int(sys.argv[1])))
