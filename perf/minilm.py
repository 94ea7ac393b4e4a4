"""MiniLM on token ids of mixed lengths, through Triton, against hand-written models and ONNX
Runtime."""

import functools
import statistics
import time
from collections.abc import Callable, Iterator

import torch

from .lengths import race_mixed
from .peers import tokens
from .rounds import Figure, interleave, mixed_lengths, rates, ratio, sized
from .serving import add_model, require_same_answers, serve, token_rows, workspace

# Triton starts on the first request at once, and the others then make three full lists.
REQUESTS = 97
LAYERS, WIDTH = 6, 384
CHUNK_SIZES = (2, 3, 4, 6, 8)  # A size of 1 is the loop, which is in the race too.


@torch.inference_mode()
def best_chunk_size(net: str) -> int:
    """The size at which the sorting peer is fastest here, on lists as long as Triton's."""
    embed = tokens.load(net)
    lists = [
        [torch.from_numpy(row["input_ids"][0]) for row in token_rows(mixed_lengths(32, seed))]
        for seed in range(sized(4, 1))
    ]

    def seconds(rows: list[torch.Tensor], size: int) -> float:
        started = time.thread_time()
        tokens.embed_chunks(embed, rows, size)
        return time.thread_time() - started

    seconds(lists[0], max(CHUNK_SIZES))
    turns = {str(size): iter(lists) for size in CHUNK_SIZES}
    trials = {size: lambda size=size: seconds(next(turns[size]), int(size)) for size in turns}
    found = interleave(trials, len(lists))
    return int(min(found, key=lambda size: statistics.mean(found[size])))


def largest_product() -> Callable[[list[int]], float]:
    """The requests per second that rows of these lengths would get, if all of their matrix products
    ran at the rate of one large product, by the faster of torch's kernel and oneDNN's."""
    side = sized(2048, 64)
    left, right = torch.randn(2, side, side)
    packed = torch.ops.mkldnn._reorder_linear_weight(right, side)
    ways = {
        "torch": functools.partial(torch.nn.functional.linear, left, right),
        "oneDNN": lambda: torch.ops.mkldnn._linear_pointwise(left, packed, None, "none", [], ""),
    }
    found = rates(ways, 3)
    fastest = max(found, key=lambda name: max(found[name]))

    def throughput(lengths: list[int]) -> float:
        products = sum(LAYERS * n * (12 * WIDTH**2 + 2 * n * WIDTH) for n in lengths)
        (rate,) = rates({fastest: ways[fastest]}, 1, sized(0.8, 0.01))[fastest]
        return len(lengths) * rate * side**3 / products

    return throughput


def run() -> Iterator[Figure]:
    torch.set_num_threads(1)
    sizes = {net: best_chunk_size(net) for net in ("minilm", "onnx")}
    with workspace() as home:
        add_model(home, "ours", "embed")
        add_model(
            home, "optimized_loop", "embed", "tokens.py", net="minilm", style="loop", optimized=1
        )
        add_model(home, "pad", "embed", "tokens.py", net="minilm", style="pad")
        for net, size in sizes.items():
            for style in ("loop", "chunks"):
                name = f"{net}_{style}"
                add_model(home, name, "embed", "tokens.py", net=net, style=style, chunk_size=size)
        with serve(home) as server:
            url = server.url("grpc")
            places = [(url, each.name) for each in (home / "models").iterdir()]
            require_same_answers(places, token_rows(mixed_lengths(8)), "embedding")

            names = ("ours", "onnx_loop", "onnx_chunks")
            found = race_mixed(url, names, 12, REQUESTS, product=largest_product())
            ours, work = found["ours"], "MiniLM, mixed lengths, against"
            yield ratio(f"{work} the ONNX Runtime loop", ours, found["onnx_loop"], 1.2)
            chunks = f"ONNX Runtime on sorted chunks of {sizes['onnx']}"
            yield ratio(f"{work} {chunks}", ours, found["onnx_chunks"], 1.0)
            yield ratio(f"{work} one large matrix product", ours, found["product"], 0.85)

            # These peers are slow, and so far behind that fewer rounds are enough.
            names = ("ours", "minilm_loop", "optimized_loop", "minilm_chunks", "pad")
            found = race_mixed(url, names, 6, REQUESTS)
            ours, loop = found["ours"], found["minilm_loop"]
            yield ratio(f"{work} the torch loop", ours, loop)
            yield ratio(f"{work} a loop over the optimized network", ours, found["optimized_loop"])
            yield ratio("That loop, against the torch loop", found["optimized_loop"], loop)
            chunks = f"torch on sorted chunks of {sizes['minilm']}"
            yield ratio(f"{work} {chunks}", ours, found["minilm_chunks"])
            yield ratio(f"{work} pad-to-longest", ours, found["pad"])
