"""The engine's own cost with no server: how it grows, and what decoding and BYTES outputs add."""

import importlib.util
import io
import json
import math
import resource
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import orjson
from PIL import Image

import tritonbatch as tb
from tritonbatch import _kernel
from tritonbatch._cli.tools.server import embedded_root
from tritonbatch._engine.definition import Definition, Hooks
from tritonbatch._engine.engine import Engine
from tritonbatch._engine.inline import Inline
from tritonbatch._engine.preemptive import Preemptive
from tritonbatch._engine.records import HostCapabilities, Outputs
from tritonbatch._schedule.records import Request
from tritonbatch._spec.config import ModelConfig
from tritonbatch._tensors.layout import Layout
from tritonbatch.hosts._triton.heap import exempt_loaded_objects
from tritonbatch.hosts._triton.wire import speed_up_serialising

from .rounds import Figure, interleave, mixed_lengths

Execute = Callable[[list[np.ndarray]], list[Outputs]]


def model(
    types: tuple[str, str], dims: tuple[int, int], predict: Any, declared: tb.Input, **options: Any
) -> Execute:
    """A function from the requests' only input to their responses."""
    x, y = (
        {"name": name, "data_type": kind, "dims": [size], "allow_ragged_batch": True}
        for name, kind, size in zip("xy", types, dims, strict=True)
    )
    config = ModelConfig.read({"max_batch_size": 100_000, "input": [x], "output": [y]})
    chosen = tb.Options(max_rows=128, max_queue_rows=100_000, **options)
    responses: list[Any] = []
    finished, expected = threading.Event(), [0]

    def send(_: Request, response: Any, is_final: bool) -> None:
        responses.append(response)
        if len(responses) == expected[0]:
            finished.set()

    definition = Definition(
        config, Hooks(predict=predict), {"x": declared}, {"y": tb.Output()}, chosen
    )
    engine = Engine(definition, HostCapabilities(send, copies_outputs=True))
    inline = Inline(engine)
    exempt_loaded_objects()  # An instance in Triton does the same.
    policy = Preemptive(engine) if chosen.scheduler == "preemptive" else None

    def execute(inputs: list[np.ndarray]) -> list[Outputs]:
        requests = [Request(None, {"x": each}, time.monotonic(), {}) for each in inputs]
        responses.clear()
        finished.clear()
        expected[0] = len(requests)
        if policy:
            policy.submit(requests)
            finished.wait()
        else:
            responses.extend(inline.answer(requests).values())
        assert all(isinstance(each, dict) for each in responses), responses[0]
        return responses

    return execute


def cpu_ratio(work: str, ours: Callable[[], Any], peer: Callable[[], Any], most: float) -> Figure:
    def seconds(function: Callable[[], Any]) -> float:
        started, calls = time.process_time(), 0
        while (spent := time.process_time() - started) < 0.1:
            function()
            calls += 1
        return spent / calls

    found = interleave({"ours": lambda: seconds(ours), "peer": lambda: seconds(peer)}, 12)
    ratios = [a / b for a, b in zip(found["ours"][1:], found["peer"][1:], strict=True)]
    return Figure(
        work,
        ratios,
        most,
        at_most=True,
        detail=f"{1000 * min(found['ours']):.3g} ms against {1000 * min(found['peer']):.3g}",
    )


def growth(scheduler: str) -> Iterator[Figure]:
    kinds = ("TYPE_INT64", "TYPE_INT64")
    execute = model(kinds, (-1, 1), lambda b: {"y": b["x"].sum(1)}, tb.Input(), scheduler=scheduler)
    rows = np.ones((32_000, 8), np.int64)
    requests = [np.ones((1, length), np.int64) for length in mixed_lengths(6400)]
    for what, many, few in (
        ("rows", [rows], [rows[:3200]]),
        ("requests", requests, requests[:640]),
    ):
        work = f"CPU for ten times the {what}, {scheduler}"
        yield cpu_ratio(work, lambda x=many: execute(x), lambda x=few: execute(x), 12)


def own_time(count: int, target: float) -> Figure:
    """The engine around a model that does nothing, against the kernel calls that do its work."""
    rows = [np.ones((1, length), np.int64) for length in mixed_lengths(count)]
    result = np.zeros((count, 32), np.float32)
    x = {"name": "x", "data_type": "TYPE_INT64", "dims": [-1], "allow_ragged_batch": True}
    y = {"name": "y", "data_type": "TYPE_FP32", "dims": [32]}
    config = ModelConfig.read({"max_batch_size": 128, "input": [x], "output": [y]})
    hooks = Hooks(predict=lambda batch: {"y": result[: len(batch["x"])]})
    inputs = {"x": tb.Input(mask="m", bounds=(0, 9))}
    definition = Definition(config, hooks, inputs, {}, tb.Options(arrays="numpy"))
    engine = Engine(definition, HostCapabilities(None, lambda _: False, True))
    inline = Inline(engine)
    layout, sent = Layout(engine.signature.received), [{"x": each} for each in rows]
    requests = [Request(None, each, math.inf, {}) for each in sent]
    shapes = np.array([[1, 32]] * count)

    def kernel_calls() -> None:
        layout.checking.inspect(sent)
        layout.trusting.collate(sent, 1 << 30)
        _kernel.split(result, shapes, False, False, None, True)

    assert all(isinstance(each, dict) for each in inline.answer(requests).values())
    work = f"the engine's time for {count} requests, against its kernel calls"
    return cpu_ratio(work, lambda: inline.answer(requests), kernel_calls, target)


def decoding_json() -> Iterator[Figure]:
    random = np.random.default_rng(0)
    records = [{"id": n, "text": "a few words " * 3, "tags": ["a", "b"]} for n in range(2000)]
    declared = tb.Input(decode=tb.decode.json())
    predict = lambda batch: {"y": [len(each) for each in batch["x"].flat]}  # noqa: E731
    execute = model(("TYPE_STRING", "TYPE_INT64"), (1, 1), predict, declared)
    for kind, value in (("records", records), ("numbers", random.random((100, 100)).tolist())):
        texts = [json.dumps(value).encode()] * 8
        inputs = [np.array([[text]], object) for text in texts]
        yield cpu_ratio(
            f"CPU for JSON of {kind}, from request to response, against orjson alone",
            lambda x=inputs: execute(x),
            lambda x=texts: list(map(orjson.loads, x)),
            2,
        )


def text_outputs() -> Figure:
    """Both sides end in the function with which Triton's stub serialises a BYTES tensor."""
    root = embedded_root()
    assert root, "this needs the server extra"
    path = root / "tritonserver/backends/python/triton_python_backend_utils.py"
    spec = importlib.util.spec_from_file_location("stub", path)
    assert spec and spec.loader
    stub = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(stub)
    words = [[f"word{row + n}" for n in range(200)] for row in range(128)]
    predict = lambda batch: {"y": words[: len(batch["x"])]}  # noqa: E731
    execute = model(("TYPE_INT64", "TYPE_STRING"), (1, 200), predict, tb.Input())
    plain = stub.serialize_byte_tensor
    speed_up_serialising(stub)
    return cpu_ratio(
        "CPU for a BYTES output of [512, 200], against a plain model",
        lambda: stub.serialize_byte_tensor(execute([np.ones((512, 1), np.int64)])[0]["y"]),
        lambda: plain(np.array(words * 4, object)),
        1,
    )


def extra_mebibytes(kind: str) -> float:
    """Run in a process of its own, since the peak of a process never falls."""
    if kind == "PNG":
        file = io.BytesIO()
        Image.new("1", (4000, 4000)).save(file, "PNG")
        decoder, items = tb.decode.image(), [file.getvalue()] * 40
    else:
        decoder, items = tb.decode.json(), [b"[" + b"[]," * 349_000 + b"[]]"] * 32
    predict = lambda batch: {"y": [0] * len(batch["x"])}  # noqa: E731
    kinds, declared = ("TYPE_STRING", "TYPE_INT64"), tb.Input(decode=decoder)
    execute = model(kinds, (1, 1), predict, declared, max_bytes=64 << 20)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    execute([np.array(items, object)[:, None]])
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def run() -> Iterator[Figure]:
    yield from (own_time(1, 3), own_time(128, 4))
    for scheduler in ("inline", "preemptive"):
        yield from growth(scheduler)
    yield from decoding_json()
    yield text_outputs()
    for kind, what in (("PNG", "40 PNGs of 4000x4000"), ("JSON", "32 JSON documents of 1 MiB")):
        code = f"from perf.engine import extra_mebibytes; print(extra_mebibytes({kind!r}))"
        peak = float(subprocess.check_output([sys.executable, "-c", code]))
        yield Figure(f"extra memory for {what}, with max_bytes at 64 MiB", [peak], unit=" MiB")
