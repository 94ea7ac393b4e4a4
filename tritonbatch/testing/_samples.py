"""Requests for `check` and `bench`: generated from a config, or read from the user's file."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from .._errors import ToolError
from .._spec.config import ModelConfig, TensorConfig
from .._spec.declarations import Input
from .._spec.dtypes import BYTES
from .._spec.pbtxt import decode_text
from ..client._arrays import Arrays, to_requests, wire_dtype

_WORDS = ["the", "river", "city", "opens", "old", "market", "near", "every", "winter", "train"]
_GENERATOR_INPUTS = {"text_input", "sampling_parameters"}
_GENERATOR_SWITCHES = ("stream", "return_finish_reason", "return_num_output_tokens")
_MOST_NEW_TOKENS = 16
_FOLLOWER = re.compile("mask|type|segment|position", re.IGNORECASE)


def draw_lengths(spec: str, count: int, seed: int = 0) -> list[int]:
    """For "N", "uniform:LOW,HIGH" or "lognormal:MEAN,SIGMA,LOW,HIGH"."""
    random = np.random.default_rng(seed)
    kind, _, rest = spec.strip().rpartition(":")
    try:
        numbers = [float(word) for word in rest.split(",")]
        if not kind and len(numbers) == 1:
            lengths = np.full(count, numbers[0])
        elif kind == "uniform" and len(numbers) == 2:
            lengths = random.integers(int(numbers[0]), int(numbers[1]), count, endpoint=True)
        elif kind == "lognormal" and len(numbers) == 4 and numbers[2] <= numbers[3]:
            lengths = np.clip(
                random.lognormal(numbers[0], numbers[1], count), numbers[2], numbers[3]
            )
        else:
            raise ValueError
        if not 1 <= lengths.min() <= lengths.max() < 1e9:
            raise ValueError
    except (ValueError, OverflowError):
        raise ToolError(
            f"the lengths are '{spec}', expected N, uniform:LOW,HIGH or "
            "lognormal:MEAN,SIGMA,LOW,HIGH, with lengths from 1 up"
        ) from None
    return [int(length) for length in lengths]


def generate(
    config: ModelConfig,
    lengths: Sequence[int],
    inputs: Mapping[str, Input] | None = None,
    optional: bool = False,
    uneven: Literal["axes", "inputs", None] = None,
    brief: bool = False,
) -> list[Arrays]:
    """A one-row request for each length: the size of every variable axis, or a text's words.

    With `optional`, optional inputs are sent too. With `uneven`, each further axis of an input, or
    each further input, takes the next of the lengths. Masks and the like follow the first input.
    With `brief`, a text generator is asked for only a few tokens.
    """
    random = np.random.default_rng(0)
    rows = (1,) if config.max_batch_size else ()
    sent = [each for each in config.inputs.values() if optional or not each.optional]
    requests = []
    for index, length in enumerate(lengths):
        rotated = [*lengths[index:], *lengths[:index]]
        turns = itertools.cycle(rotated)
        request = {}
        if config.inputs.keys() >= _GENERATOR_INPUTS:
            new_tokens = 2 + length % 4 if brief else min(length, _MOST_NEW_TOKENS)
            requests.append(_prompt(config, length, new_tokens, optional, random))
            continue
        for tensor in sent or config.inputs.values():
            if tensor.optional and tensor.name in ("language", "task"):
                continue  # Only certain words are valid.
            sizes = itertools.cycle([length])
            if uneven == "axes":
                sizes = itertools.cycle(rotated)
            elif uneven and -1 in tensor.wire_dims and not _FOLLOWER.search(tensor.name):
                sizes = itertools.cycle([next(turns)])
            declared = (inputs or {}).get(tensor.name, Input())
            least, most = declared.min_length, declared.max_length or math.inf
            within = (int(min(max(size, least), most)) for size in sizes)
            shape = (*rows, *(next(within) if size < 0 else size for size in tensor.wire_dims))
            request[tensor.name] = _values(tensor, shape, length, declared, random)
        for name, declared in (inputs or {}).items():
            if name in request and declared.trim in request:
                _pad_as_a_client(request, name, declared, config, random)
        requests.append(request)
    return requests


def _prompt(
    config: ModelConfig, length: int, new_tokens: int, optional: bool, random: Any
) -> Arrays:
    """A request for a text generator. Its seed makes a sampled answer repeatable."""
    settings = json.dumps({"max_tokens": new_tokens, "seed": length})
    sent = {"text_input": " ".join(random.choice(_WORDS, length)), "sampling_parameters": settings}
    switches = {name: True for name in _GENERATOR_SWITCHES if optional and name in config.inputs}
    return to_requests({**sent, **switches}, config)[0][0]


def _pad_as_a_client(
    request: Arrays, name: str, declared: Input, config: ModelConfig, random: Any
) -> None:
    """Makes the input that `trim=` names say that some of the input `name` is padding."""
    source, dims = declared.trim or "", config.inputs[name].wire_dims
    shape = request[name].shape[-len(dims) :]
    sizes = [size for size, dim in zip(shape, dims, strict=True) if dim < 0] or shape[:1]
    if request[source].size > len(sizes):
        places = np.arange(request[source].shape[-1])
        real = len(places) - int(random.integers((len(places) + 1) // 2))
        request[source][:] = (places[::-1] if declared.side == "left" else places) < real
    else:
        request[source][:] = sizes if declared.decode else [max(size - 1, 1) for size in sizes]


def _values(
    tensor: TensorConfig, shape: tuple[int, ...], length: int, declared: Input, random: Any
) -> NDArray[Any]:
    dtype = tensor.dtype
    if dtype is BYTES:
        wrap = getattr(declared.decode, "_sample", str.encode)
        words = 1 if -1 in tensor.wire_dims else length
        items = [
            wrap(" ".join(random.choice(_WORDS, words))) for _ in range(np.prod(shape, dtype=int))
        ]
        return np.array(items, dtype=object).reshape(shape)
    if declared.decode:
        file = getattr(declared.decode, "_sample", str.encode)(
            " ".join(random.choice(_WORDS, length))
        )
        return np.frombuffer(file, np.uint8).reshape(*shape[:-1], -1)
    if "mask" in tensor.name.lower():
        values = np.ones(shape)
    elif dtype.is_float:
        low, high = declared.bounds or (-1, 1)
        low = max(low, min(high, 1) - 2)
        values = random.uniform(low, min(high, low + 2), shape)
    else:
        # Small, and clear of the ids that vocabularies keep for padding.
        binary = dtype.kind == "b" or re.search("type|segment", tensor.name.lower())
        low, high = declared.bounds or ((0, 1) if binary else (4, 99))
        low, high = int(np.ceil(max(low, dtype.range[0]))), int(min(high, dtype.range[1]))
        low = max(low, min(4, high - 4))
        if isinstance(declared.default, int):
            # It may be a number of steps, and a large one would take minutes.
            high = min(high, max(declared.default, low + 8))
        values = random.integers(low, min(high, low + 1000), shape, endpoint=True)
    array: NDArray[Any] = values.astype(wire_dtype(dtype))
    return array


def read_samples(path: Path, config: ModelConfig) -> list[Arrays]:
    """Requests from a JSON or JSON Lines file. For a model with one BYTES input, also from a text
    file with a sample on each line, or from a folder with a sample in each file."""
    required = [name for name, each in config.inputs.items() if not each.optional]
    required = required or [name for name in ("text_input",) if name in config.inputs]
    sole = required[0] if len(required) == 1 else None
    if path.is_dir() or path.suffix.lower() == ".txt":
        if sole is None or config.inputs[sole].dtype.name not in ("BYTES", "UINT8"):
            raise ToolError(f"{path} needs a model with one BYTES or UINT8 input. Give a JSON file")
        if path.is_dir():
            files = [each for each in sorted(path.iterdir()) if each.is_file() and _is_data(each)]
            records: list[tuple[str, Any]] = [(str(each), each.read_bytes()) for each in files]
        else:
            records = [(f"{path}:{number}", line) for number, line in _lines(path)]
    else:
        records = _json_records(path)
    samples = []
    for place, record in records:
        try:
            named = record if isinstance(record, dict) or sole is None else {sole: record}
            if isinstance(named, dict):
                named = {name: _unwrapped(value) for name, value in named.items()}
            samples += to_requests(named, config)[0]
        except (TypeError, ValueError) as error:
            raise ToolError(f"{place}: {error}") from None
    if not samples:
        raise ToolError(f"{path} holds no samples")
    return samples


def _is_data(path: Path) -> bool:
    return not path.name.startswith(".") and path.name.lower() not in ("thumbs.db", "desktop.ini")


def _lines(path: Path) -> list[tuple[int, str]]:
    text = decode_text(path.read_bytes())[0].rstrip("\x1a")
    lines = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    return [(number, line) for number, line in lines if line.strip()]


def _json_records(path: Path) -> list[tuple[str, Any]]:
    lines = _lines(path)
    try:
        whole = json.loads("\n".join(line for _, line in lines)) if lines else []
    except json.JSONDecodeError as error:
        if error.msg != "Extra data":
            number = lines[min(error.lineno, len(lines)) - 1][0]
            raise ToolError(f"{path}:{number}: not JSON ({error.msg})") from None
    else:
        if isinstance(whole, dict) and list(whole) == ["data"] and isinstance(whole["data"], list):
            whole = (
                whole["data"] if all(isinstance(each, dict) for each in whole["data"]) else whole
            )
        # A list of numbers is one sample.
        many = isinstance(whole, list) and not any(isinstance(each, int | float) for each in whole)
        listed = whole if many else [whole]
        return [(f"{path}: sample {n}", each) for n, each in enumerate(listed, 1) if lines]
    records = []
    for number, line in lines:
        try:
            records.append((f"{path}:{number}", json.loads(line)))
        except json.JSONDecodeError as error:
            raise ToolError(f"{path}:{number}: not JSON ({error.msg})") from None
    return records


def _unwrapped(value: Any) -> Any:
    """Also takes perf_analyzer's form of a tensor, {"content": [...], "shape": [...]}."""
    if not (isinstance(value, dict) and isinstance(value.get("content"), list)):
        return value
    return np.array(value["content"], dtype=object).reshape(value.get("shape", -1)).tolist()
