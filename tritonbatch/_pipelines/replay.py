"""Cuts a pipeline's call in two, at its network.

The first half preprocesses an input, and records what the network would be asked. The second calls
the pipeline again, with the recorded chunks and the network's outputs for them. Each half runs on
a shallow copy of the pipeline, so the answer is made by the pipeline's own code.
"""

import contextlib
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.pipelines.base import ChunkPipeline

from .._errors import RequestError
from .tasks import Task


@dataclass(eq=False)
class Chunk:
    """One call of the network.

    Attributes:
        inputs, settings: The arguments of the pipeline's `forward`.
        row: The network's tensors that can be stacked with others'. With none, it runs alone.
        shared: The network's other arguments. Only chunks that agree in these run together.
    """

    inputs: Any
    settings: dict[str, Any]
    row: dict[str, torch.Tensor] = field(default_factory=dict)
    shared: dict[str, Any] = field(default_factory=dict)


class _Recorded(Exception):
    """Ends the first half."""


class _StandIn:
    def __init__(self, net: Any, call: Callable[..., Any]) -> None:
        self._net, self._call = net, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._net, name)

    def __call__(self, **arguments: Any) -> Any:
        return self._call(**arguments)


def _changed(pipeline: Any, **attributes: Any) -> Any:
    changed = copy.copy(pipeline)
    vars(changed).update(attributes)
    return changed


def _on_host(pipeline: Any, call: Callable[..., Any], **attributes: Any) -> Any:
    model = _StandIn(pipeline.model, call)
    return _changed(pipeline, model=model, device=torch.device("cpu"), **attributes)


def _end(*_: Any, **arguments: Any) -> None:
    raise _Recorded(arguments)


def record(pipeline: Any, value: Any, arguments: Mapping[str, Any], most: int) -> list[Chunk]:
    chunks: list[Chunk] = []

    def forward(inputs: Any, **settings: Any) -> Any:
        if len(chunks) == most:
            raise RequestError(f"input 'input' makes more chunks than max_fan_out={most} allows")
        chunks.append(Chunk(inputs, settings))
        return {"is_last": inputs.get("is_last", True)}

    with contextlib.suppress(_Recorded, StopIteration):
        _changed(pipeline, forward=forward, postprocess=_end)(value, **copy.deepcopy(arguments))
    return chunks


def find_row(pipeline: Any, task: Task, chunk: Chunk) -> None:
    try:
        _on_host(pipeline, _end).forward(chunk.inputs, **chunk.settings)
    except _Recorded as recorded:
        (given,) = recorded.args
        own = {k: v for k, v in given.items() if torch.is_tensor(v) and k not in task.shared_inputs}
        if all(each.shape[:1] == (1,) for each in own.values()):
            chunk.row = {name: each[0] for name, each in own.items()}
            chunk.shared = {name: each for name, each in given.items() if name not in own}


@torch.inference_mode()
def run(pipeline: Any, task: Task, chunks: Sequence[Chunk], batch: Mapping[str, Any]) -> list[Any]:
    """The outputs of each chunk. `batch` holds their rows, stacked."""
    if not chunks[0].row:
        return [pipeline.forward(each.inputs, **each.settings) for each in chunks]
    groups: dict[str, list[int]] = {}
    for number, chunk in enumerate(chunks):
        shared = {k: v.tolist() if torch.is_tensor(v) else v for k, v in chunk.shared.items()}
        groups.setdefault(repr(shared), []).append(number)
    outputs = {}
    for numbers in groups.values():
        first, rows = chunks[numbers[0]], numbers if len(groups) > 1 else slice(None)
        shared = pipeline.ensure_tensor_on_device(**first.shared)
        made = pipeline.model(**{name: batch[name][rows] for name in first.row}, **shared)
        fields = {
            name: each.to("cpu", torch.float32 if each.is_floating_point() else None)
            for name, each in made.items()
            if torch.is_tensor(each) and name in (task.outputs or made) and each.ndim
        }
        for place, number in enumerate(numbers):
            cut = {
                name: _cut(each[place : place + 1], chunks[number], batch)
                for name, each in fields.items()
            }
            outputs[number] = type(made)(**cut)
    return [outputs[number] for number in range(len(chunks))]


def _cut(output: torch.Tensor, chunk: Chunk, batch: Mapping[str, Any]) -> torch.Tensor:
    """Only texts are padded. An output with a vector for each token loses those of the padding."""
    has_tokens = "input_ids" in chunk.row and output.ndim > 2
    if has_tokens and output.shape[1] == batch["input_ids"].shape[1]:
        return output[:, : len(chunk.row["input_ids"])]
    return output


@torch.inference_mode()
def replay(
    pipeline: Any, value: Any, arguments: Mapping[str, Any], chunks: Sequence[Chunk], outputs: Any
) -> Any:
    """`value` is not preprocessed again, so any of the same type will do."""
    remaining = iter(outputs)

    def preprocess(*_: Any, **__: Any) -> Any:
        inputs = (each.inputs for each in chunks)
        return inputs if isinstance(pipeline, ChunkPipeline) else next(inputs)

    def answer(*_: Any, **__: Any) -> Any:
        return next(remaining)

    steps = {"preprocess": preprocess} | ({} if chunks[0].row else {"forward": answer})
    return _on_host(pipeline, answer, **steps)(value, **arguments)
