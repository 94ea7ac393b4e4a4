"""MiniLM on token ids of mixed lengths, through Triton, against hand-written models."""

import statistics
import time
from collections.abc import Iterator

import torch

from .lengths import race_mixed
from .peers import tokens
from .rounds import Figure, interleave, mixed_lengths, ratio, sized
from .serving import add_model, add_unwrapped, require_same_answers, serve, token_rows, workspace

# Triton starts on the first request at once, and the others then make three full lists.
REQUESTS = 97
CHUNK_SIZES = (2, 3, 4, 6, 8)  # A size of 1 is the loop, which is in the race too.


@torch.inference_mode()
def best_chunk_size() -> int:
    """The size at which the sorting peer is fastest here, on lists as long as Triton's."""
    embed = tokens.load("minilm")
    lists = [
        [torch.from_numpy(row["input_ids"][0]) for row in token_rows(mixed_lengths(32, seed))]
        for seed in range(sized(4, 1))
    ]

    def seconds(rows: list[torch.Tensor], size: int) -> float:
        started = time.thread_time()
        tokens.embed_chunks(embed, rows, size)
        return time.thread_time() - started

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    seconds(lists[0], max(CHUNK_SIZES))
    turns = {str(size): iter(lists) for size in CHUNK_SIZES}
    trials = {size: lambda size=size: seconds(next(turns[size]), int(size)) for size in turns}
    found = interleave(trials, len(lists))
    torch.set_num_threads(threads)
    return int(min(found, key=lambda size: statistics.mean(found[size])))


def run() -> Iterator[Figure]:
    size = best_chunk_size()
    with workspace() as home:
        add_model(home, "ours", "embed")
        add_unwrapped(home, "padded", "embed")
        for style in ("loop", "pad", "chunks"):
            add_model(home, style, "embed", "tokens.py", net="minilm", style=style, chunk_size=size)
        with serve(home) as server:
            url = server.url("grpc")
            places = [(url, name) for name in ("loop", "ours", "padded", "pad", "chunks")]
            require_same_answers(places, token_rows(mixed_lengths(8)), "embedding")

            found = race_mixed(url, ("ours", "limit", "chunks"), 12, REQUESTS)
            work = "MiniLM, mixed lengths, unpadded, against"
            yield ratio(f"{work} the no-padding limit", found["ours"], found["limit"], 0.92)
            yield ratio(f"{work} sorted chunks of {size}", found["ours"], found["chunks"], 1.4)

            # These peers are slow, and so far behind that fewer rounds are enough.
            found = race_mixed(url, ("ours", "padded", "loop", "pad"), 6, REQUESTS)
            yield ratio(f"{work} the loop", found["ours"], found["loop"])
            yield ratio(f"{work} pad-to-longest", found["ours"], found["pad"])
            work = "MiniLM, mixed lengths, padded, against"
            yield ratio(f"{work} the loop", found["padded"], found["loop"], 1.3)
            yield ratio(f"{work} pad-to-longest", found["padded"], found["pad"], 4)
