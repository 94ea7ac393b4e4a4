"""MiniLM where there is little or no padding to save, so that only our own costs can show."""

import statistics
from collections.abc import Iterator

from tritonbatch.testing._samples import draw_lengths

from .callers import race_samples
from .rounds import Figure, mixed_lengths, ratio
from .serving import (
    add_model,
    add_unwrapped,
    require_same_answers,
    serve,
    token_rows,
    workspace,
)

ROUNDS = 17


def run() -> Iterator[Figure]:
    with workspace() as home:
        add_model(home, "ours", "embed")
        add_unwrapped(home, "unwrapped", "embed")
        for style in ("loop", "pad"):
            add_model(home, style, "embed", "tokens.py", net="minilm", style=style, optimized=1)
        with serve(home) as server:
            url = server.url("grpc")
            places = [(url, name) for name in ("loop", "ours", "unwrapped", "pad")]
            require_same_answers(places, token_rows(mixed_lengths(8)), "embedding")
            for work, lengths, callers, peers in (
                ("equal lengths", [64] * 33, 33, ("unwrapped", "loop", "pad")),
                ("short queries", draw_lengths("uniform:4,16", 161), 64, ("pad",)),
                ("one request at a time", mixed_lengths(24), 1, ("unwrapped", "loop")),
            ):
                found = race_samples(url, ("ours", *peers), token_rows(lengths), callers, ROUNDS)
                ours, work = found.pop("ours"), f"MiniLM, {work}, against"
                if unwrapped := found.pop("unwrapped", None):
                    yield ratio(f"{work} the plain network", ours, unwrapped, 1.0)
                better = max(found, key=lambda name: statistics.median(found[name]))
                label = {"loop": "the loop", "pad": "pad-to-longest"}[better]
                yield ratio(f"{work} {label} on the same network", ours, found[better], 0.99)
