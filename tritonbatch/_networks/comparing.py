"""Tells rounding from a wrong answer, and times ways of computing against each other."""

import math
import operator
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch

Name = TypeVar("Name")

_MOST_ROUNDS = 7


def are_same(ones: list[Any], others: list[Any]) -> bool:
    """Whether two lists hold the very same objects. `==` would compare the values of tensors."""
    return len(ones) == len(others) and all(map(operator.is_, ones, others))


def is_close(
    found: torch.Tensor, expected: torch.Tensor, precision: torch.dtype, strictness: float = 1
) -> bool:
    """Allows for rounding in the type `precision`, relative to the largest value."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    tolerance = {torch.bfloat16: 0.06, torch.float16: 0.01, torch.int8: 0.01}.get(precision, 1e-4)
    if found.is_cuda:  # A GPU may multiply FP32 matrices with the precision of FP16.
        tolerance = max(tolerance, 0.005)
    finite = expected.isfinite()  # A network may hide some logits with an infinity.
    if not finite.any() or not torch.equal(found.isfinite(), finite):
        return torch.equal(found, expected)
    found, expected = found[finite].float(), expected[finite].float()
    return bool((found - expected).abs().max() <= tolerance / strictness * expected.abs().max())


def race(
    ways: Mapping[Name, Callable[[], object]],
    device: torch.device,
    seconds: float,
    before_each: Callable[[], object] = lambda: None,
) -> dict[Name, float]:
    """The best time of each way. They take turns, so that a busy moment favours none.

    The first round only warms them up, unless it alone takes twice the `seconds` allowed.
    """
    best, spent = dict.fromkeys(ways, math.inf), 0.0
    for number in range(_MOST_ROUNDS):
        for name, way in ways.items():
            before_each()
            taken = _seconds_of(way, device)
            best[name], spent = min(best[name], taken), spent + taken
        if spent > (seconds if number else 2 * seconds):
            break
    return best


def _seconds_of(way: Callable[[], object], device: torch.device) -> float:
    """Triton loads several models at once. Where that can be told, their time does not count."""
    own_before, started = time.thread_time(), time.perf_counter()
    way()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    passed, own = time.perf_counter() - started, time.thread_time() - own_before
    is_one_thread = device.type == "cpu" and torch.get_num_threads() == 1
    return min(passed, own) if is_one_thread and own else passed  # A coarse clock may give zero.
