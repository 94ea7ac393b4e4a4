"""The GPU path: `make perf-gpu`. It needs only torch and NumPy.

`python -m perf.gpu cpu` is a dry run of this file's own logic at small sizes. It measures nothing.
"""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import tritonbatch as tb
from tritonbatch._cli.tools.report import table
from tritonbatch._engine.definition import Definition, Hooks
from tritonbatch._engine.engine import Engine
from tritonbatch._engine.inline import Inline
from tritonbatch._engine.records import HostCapabilities
from tritonbatch._schedule.records import Request
from tritonbatch._spec.config import ModelConfig

from . import gpu_minilm
from .kernel import MASKED, numpy_loop, token_requests, torch_padding
from .rounds import HEADING, Figure, rates, ratio

DEVICE = torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda:0")
REAL = DEVICE.type == "cuda"


def race(**functions: Callable[[], Any]) -> dict[str, list[float]]:
    def finished(function: Callable[[], Any]) -> None:
        function()
        if REAL:
            torch.cuda.synchronize(DEVICE)

    waited = {name: lambda f=f: finished(f) for name, f in functions.items()}
    return rates(waited, 11, 0.3) if REAL else rates(waited, 2, 0.01)


def engine_for(predict: Callable[..., Any], output: dict[str, Any]) -> Callable[..., list[Any]]:
    """What `execute` does between reading the requests and building the responses."""
    ids = {"name": "x", "data_type": "TYPE_INT64", "dims": [-1], "allow_ragged_batch": True}
    config = ModelConfig.read({"max_batch_size": 64, "input": [ids], "output": [output]})
    outputs = {"y": tb.Output(like="x" if -1 in output["dims"] else None)}
    definition = Definition(config, Hooks(predict=predict), MASKED, outputs, None, DEVICE)
    engine = Engine(definition, HostCapabilities(copies_outputs=True))
    inline = Inline(engine)

    def execute(sent: list[dict[str, np.ndarray]]) -> list[Any]:
        requests = [Request(None, inputs, 0.0, {}) for inputs in sent]
        responses = inline.answer(requests)
        return [responses[request]["y"] for request in requests]

    return execute


def round_trip() -> Iterator[Figure]:
    requests = token_requests(64)
    rows = [request["x"][0] for request in requests]
    execute = engine_for(
        lambda batch: {"y": batch["x"]}, {"name": "y", "data_type": "TYPE_INT64", "dims": [-1]}
    )

    def per_request() -> list[np.ndarray]:
        data, _ = torch_padding([torch.from_numpy(row).to(DEVICE) for row in rows])
        return [data[i : i + 1, : len(row)].cpu().numpy() for i, row in enumerate(rows)]

    def one_copy() -> list[np.ndarray]:
        data, _ = (each.to(DEVICE) for each in numpy_loop(rows))
        back = data.cpu().numpy()
        return [back[i : i + 1, : len(row)] for i, row in enumerate(rows)]

    for peer in (per_request, one_copy):
        assert all(map(np.array_equal, execute(requests), peer()))
    found = race(ours=lambda: execute(requests), a=per_request, b=one_copy)
    yield ratio(
        "64 token rows in and out, against a copy per request", found["ours"], found["a"], 5
    )
    yield ratio("the same, against NumPy padding and one copy", found["ours"], found["b"], 1.5)


def bandwidth() -> Iterator[Figure]:
    lengths = np.random.default_rng(0).integers(1400, 1501, 64)
    hosted = [{"x": np.ones((1, n, 512 if REAL else 8), np.float32)} for n in lengths]
    resident = [{"x": torch.from_numpy(each["x"]).to(DEVICE)} for each in hosted]
    source = tb.collate(resident, device=DEVICE)["x"]
    pinned = source.cpu().pin_memory() if REAL else source.clone()
    target = torch.empty_like(source)

    def ten(function: Callable[[], Any]) -> Callable[[], None]:
        """Back to back, as batches come on a busy server."""

        def repeated() -> None:
            for _ in range(10):
                function()

        return repeated

    found = race(
        ours=ten(lambda: tb.collate(hosted, device=DEVICE)),
        pinned=ten(lambda: target.copy_(pinned, non_blocking=True)),
        kernel=ten(lambda: tb.collate(resident, device=DEVICE)),
        device=ten(lambda: target.copy_(source)),
    )
    yield ratio(
        "a large batch from the host, against a pinned copy", found["ours"], found["pinned"], 0.85
    )
    yield ratio(
        "a large batch on the device, against a device copy", found["kernel"], found["device"], 0.8
    )


def encoder() -> Iterator[Figure]:
    width, layers, kind = (768, 12, torch.float16) if REAL else (24, 1, torch.float32)
    layer = torch.nn.TransformerEncoderLayer(
        width, 12, 4 * width, activation="gelu", batch_first=True
    )
    net = torch.nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)
    net, words = net.to(DEVICE, kind).eval(), torch.nn.Embedding(30522, width).to(DEVICE, kind)

    @torch.inference_mode()
    def embed(ids: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return net(words(ids), src_key_padding_mask=None if mask is None else ~mask)[:, 0].float()

    requests = token_requests(64)
    rows = [request["x"][0] for request in requests]
    output = {"name": "y", "data_type": "TYPE_FP32", "dims": [width]}
    execute = engine_for(lambda batch: {"y": embed(batch["x"], batch["mask"])}, output)

    def loop() -> list[np.ndarray]:
        return [embed(torch.from_numpy(row[None]).to(DEVICE)).cpu().numpy() for row in rows]

    for _ in range(20):  # the planner learns the cost
        answers = execute(requests)
    np.testing.assert_allclose(np.concatenate(answers), np.concatenate(loop()), atol=0.05)
    found = race(
        ours=lambda: execute(requests),
        loop=loop,
        pad=lambda: embed(*(each.to(DEVICE) for each in numpy_loop(rows))).cpu(),
    )
    yield ratio("BERT-base-sized encoder, against the loop", found["ours"], found["loop"], 10)
    yield ratio("the same, against pad-to-longest", found["ours"], found["pad"], 1.5)


if __name__ == "__main__":
    if REAL and not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU and a CUDA build of torch")
    figures = [*round_trip(), *bandwidth(), *encoder(), *gpu_minilm.minilm(DEVICE)]
    print(torch.cuda.get_device_name(DEVICE) if REAL else "A dry run: the figures mean nothing.")
    print(table([HEADING, *(figure.cells() for figure in figures)]))
