"""Interleaved rounds, and the figures that come of them."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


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

    def cells(self) -> list[str]:
        spread = f"{min(self.values):.2f} to {max(self.values):.2f}" if len(self.values) > 1 else ""
        target = (
            "" if self.target is None else f"{'at most ' * self.at_most}{self.target:g}{self.unit}"
        )
        verdict = {None: "", True: "met", False: "MISSED"}[self.met]
        return [self.work, f"{self.median:.2f}{self.unit}", spread, target, verdict, self.detail]


HEADING = ["Work", "Median", "Range", "Target", "", "Detail"]


def interleave(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Every contender's result in every round. The order turns, so that drift favours none."""
    names = list(contenders)
    results: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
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
