"""Races on mixed lengths, and the limit that they would reach if padding cost nothing."""

import statistics
from collections.abc import Sequence

from .callers import send_all
from .rounds import interleave, mixed_lengths, progress, sized
from .serving import token_rows

CALLERS = 64


def race_mixed(
    url: str, names: Sequence[str], rounds: int, requests: int
) -> dict[str, list[float]]:
    """Each model's requests per second in each round. Every round draws new lengths.

    The name "limit" stands for the model "pad" on rows that all have the draw's mean length. It
    computes as many tokens in as many calls, and has no padding.
    """
    progress(f"   ({', '.join(names)})")
    requests = sized(requests, 4)
    draws = [mixed_lengths(requests, seed) for seed in range(rounds + 1)]

    def throughput(name: str, lengths: list[int]) -> float:
        scale = 1.0
        if name == "limit":
            mean = statistics.mean(lengths)
            name, lengths, scale = "pad", [round(mean)] * requests, round(mean) / mean
        return scale * send_all(url, name, token_rows(lengths), CALLERS)

    for name in names:
        throughput(name, draws[0])  # This warms the model up, and lets the planner learn its costs.
    turns = {name: iter(draws[1:]) for name in names}
    return interleave({n: lambda n=n: throughput(n, next(turns[n])) for n in names}, rounds)
