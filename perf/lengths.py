"""Races on mixed lengths, and the limit that they would reach if padding cost nothing."""

import statistics
from collections.abc import Callable, Sequence

from .callers import send_all
from .rounds import interleave, mixed_lengths, progress, sized
from .serving import token_rows

CALLERS = 64


def race_mixed(
    url: str,
    names: Sequence[str],
    rounds: int,
    requests: int,
    **others: Callable[[list[int]], float],
) -> dict[str, list[float]]:
    """Each model's requests per second in each round. Every round draws new lengths.

    The name "limit" stands for the model "ours" on rows that all have the draw's mean length. It
    computes as many tokens in as many calls, and has no padding. Each of the `others` is a function
    from the lengths to requests per second.
    """
    names = [*names, *others]
    progress(f"   ({', '.join(names)})")
    requests = sized(requests, 4)
    draws = [mixed_lengths(requests, seed) for seed in range(rounds + 1)]

    def throughput(name: str, lengths: list[int]) -> float:
        if name in others:
            return others[name](lengths)
        scale = 1.0
        if name == "limit":
            mean = statistics.mean(lengths)
            name, lengths, scale = "ours", [round(mean)] * requests, round(mean) / mean
        return scale * send_all(url, name, token_rows(lengths), CALLERS)

    for name in names:
        throughput(name, draws[0])  # This warms the model up, and lets the planner learn its costs.
    turns = {name: iter(draws[1:]) for name in names}
    return interleave({n: lambda n=n: throughput(n, next(turns[n])) for n in names}, rounds)
