"""What each of the scheduler's rules of thumb gains, against the same engine without it.

The models sleep for the cost that a real one would have, so the figures do not depend on the
processor.
"""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import tritonbatch as tb
from tritonbatch._engine.definition import Definition, Hooks
from tritonbatch._engine.engine import Engine
from tritonbatch._engine.inline import Inline
from tritonbatch._engine.preemptive import Preemptive
from tritonbatch._engine.records import HostCapabilities
from tritonbatch._networks.optimize import winograd
from tritonbatch._schedule.records import Request
from tritonbatch._spec.config import ModelConfig

from .rounds import Figure, interleave, mixed_lengths, rates, ratio, sized

TENSOR = {"data_type": "TYPE_INT64", "dims": [-1], "allow_ragged_batch": True}
CONFIG = ModelConfig.read(
    {
        "max_batch_size": 32,
        "input": [{"name": "x", **TENSOR}],
        "output": [{"name": "y", "data_type": "TYPE_INT64", "dims": [1]}],
        "dynamic_batching": {"priority_levels": 3, "default_priority_level": 3},
    }
)
CPU, GPU, FREE = (1e-3, 1e-5), (5e-3, 1e-8), (0, 0)  # The seconds for a call, and for an element.
ROUND_TRIP = 55e-6


def is_cancelled(_: Request) -> bool:
    end = time.perf_counter() + ROUND_TRIP
    while time.perf_counter() < end:
        pass
    return False


def throughput(
    cost: tuple[float, float], levels: int = 1, hook_seconds: float = 0, preemptive: bool = False
) -> float:
    """Lists of 32 requests each second, from the load on."""

    def predict(batch: tb.Batch) -> Any:
        if cost != FREE:
            time.sleep(cost[0] + cost[1] * batch["x"].size)
        return {"y": batch["x"][:, :1]}

    def preprocess(rows: tb.Batch) -> Any:
        time.sleep(hook_seconds)
        return rows

    sent: list[Request] = []
    hooks = Hooks(predict=predict, preprocess=preprocess if hook_seconds else None)
    definition = Definition(CONFIG, hooks, options=tb.Options(arrays="numpy"))
    engine = Engine(definition, HostCapabilities(lambda each, *_: sent.append(each), is_cancelled))
    driver = Preemptive(engine) if preemptive else Inline(engine)
    started, lists = time.perf_counter(), sized(20, 2)
    for seed in range(lists):
        inputs = [{"x": np.ones((1, length), np.int64)} for length in mixed_lengths(32, seed)]
        parameters = [{"priority_level": 3 - number % levels} for number in range(32)]
        requests = [
            Request(None, x, time.monotonic(), p) for x, p in zip(inputs, parameters, strict=True)
        ]
        if isinstance(driver, Inline):
            driver.answer(requests)
            continue
        driver.submit(requests)
        while len(sent) < 32 * (seed + 1):
            time.sleep(0.0005)
    rate = lists / (time.perf_counter() - started)
    if isinstance(driver, Preemptive):
        driver.close()
    return rate


@torch.inference_mode(False)
def resnet(uses_winograd: bool) -> Any:
    net = transformers.AutoModel.from_pretrained("microsoft/resnet-50")
    suits = winograd.suits if uses_winograd else lambda _: False
    with mock.patch.object(winograd, "suits", suits):
        return tb.optimized(net)


@torch.inference_mode()
def gain_of_winograd() -> Figure:
    """Unlike the other figures here, this one depends on the processor."""
    torch.set_num_threads(1)
    images = torch.randn(sized(8, 1), 3, 224, 224)
    ways = {str(uses): functools.partial(resnet(uses), images) for uses in (True, False)}
    return ratio("Winograd's convolution, in ResNet-50", *rates(ways, 7).values(), 1.0)


def gain(rule: str, work: Callable[[], float], target: str, without: object) -> Figure:
    def run(patch: contextlib.AbstractContextManager[Any]) -> float:
        with patch:
            return work()

    ways = {
        "with": lambda: run(contextlib.nullcontext()),
        "without": lambda: run(mock.patch(f"tritonbatch.{target}", without)),
    }
    return ratio(rule, *interleave(ways, 3).values(), 1.0)


def run() -> Iterator[Figure]:
    def nothing(*_: object) -> None:
        return None

    yield gain_of_winograd()
    planner = "_schedule.planner.Planner"
    yield gain("cutting calls by cost", lambda: throughput(CPU), f"{planner}.plan", nothing)
    yield gain("trial cuts", lambda: throughput(CPU), f"{planner}._trial", nothing)
    yield gain(
        "filling a call up with less urgent rows",
        lambda: throughput(GPU, levels=3),
        "_schedule.scheduler.Scheduler._add_lower_priority_rows",
        nothing,
    )
    yield gain(
        "not asking a fast model's server about cancellation",
        lambda: throughput(FREE),
        "_engine.cancellation._QUESTION_SHARE",
        1e9,
    )
    yield gain(
        "time slices of several fixed costs",
        lambda: throughput((0.012, 1e-5), preemptive=True),
        "_schedule.slices.SLICE_FIXED_COSTS",
        1,
    )
    yield gain(
        "the same for the slices of a hook",
        lambda: throughput(FREE, hook_seconds=0.011, preemptive=True),
        "_schedule.slices.SLICE_FIXED_COSTS",
        1,
    )
