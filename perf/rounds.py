"""Interleaved rounds, and the figures that come of them."""

import math
import os
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


def is_quick() -> bool:
    """Whether this run only tries the benchmarks out, at sizes too small to measure anything."""
    return bool(os.environ.get("PERF_QUICK"))


def sized(full: T, quick: T) -> T:
    return quick if is_quick() else full


@dataclass
class Figure:
    work: str
    values: list[float]  # one for each round
    target: float | None = None
    at_most: bool = False
    detail: str = ""
    unit: str = "x"

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.median <= self.target if self.at_most else self.median >= self.target

    @property
    def interval(self) -> tuple[float, float] | None:
        """Holds the true median with at least 95% confidence, however the rounds are distributed.

        Each round falls below that median as often as a coin shows heads, so the binomial
        distribution says how many may be left out at each end. It takes at least six rounds.
        """
        values, count = sorted(self.values), len(self.values)
        rank = 0
        while sum(math.comb(count, below) for below in range(rank + 1)) / 2**count <= 0.025:
            rank += 1
        return (values[rank - 1], values[-rank]) if rank else None

    def cells(self) -> list[str]:
        target = (
            "" if self.target is None else f"{'at most ' * self.at_most}{self.target:g}{self.unit}"
        )
        verdict = {None: "", True: "met", False: "MISSED"}[self.met]
        spread, resolved = "", ""
        if self.interval:
            low, high = self.interval
            spread = f"{low:.2f} to {high:.2f}"
            resolved = "yes" if 0.95 * self.median <= low and high <= 1.05 * self.median else "no"
            if self.target is not None and low < self.target < high:
                verdict += ", within noise"
        elif len(self.values) > 1:
            spread = (
                f"({len(self.values)} rounds: {min(self.values):.2f} to {max(self.values):.2f})"
            )
            resolved = "no"
        median = f"{self.median:.2f}{self.unit}"
        return [self.work, median, spread, resolved, target, verdict, self.detail]


HEADING = ["Work", "Median", "95% interval", "Tells 5% apart", "Target", "", "Detail"]


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Every contender's result in every round. The order turns, so that drift favours none."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(sized(rounds, min(rounds, 2))):
        turn = number % len(names)
        for name in names[turn:] + names[:turn]:
            results[name].append(contenders[name]())
    return results


def rates(
    functions: Mapping[str, Callable[[], Any]], rounds: int = 15, seconds: float = 0.1
) -> dict[str, list[float]]:
    """Calls per second of each function, in each round."""

    def rate(function: Callable[[], Any]) -> float:
        function()
        started, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - started) < seconds:
            function()
            calls += 1
        return calls / elapsed

    return interleave({name: lambda f=f: rate(f) for name, f in functions.items()}, rounds)


def ratio(
    work: str, ours: list[float], peer: list[float], target: float | None = None, unit: str = "/s"
) -> Figure:
    detail = f"{statistics.median(ours):,.1f} against {statistics.median(peer):,.1f} {unit}"
    return Figure(work, [a / b for a, b in zip(ours, peer, strict=True)], target, detail=detail)


def mixed_lengths(count: int, seed: int = 0) -> list[int]:
    return (
        np.clip(np.random.default_rng(seed).lognormal(3.2, 1.0, count), 3, 256).astype(int).tolist()
    )


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
