"""Plays the server's part around one `model.py`."""

import contextlib
import dataclasses
import json
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import _strategy
from .._spec.config import ARRIVAL_PARAMETER, LEVEL_PARAMETER, ModelConfig, SequencePlace, reshaped
from .._spec.dtypes import BF16, dtype_of
from .._spec.pbtxt import read_config, served_versions
from .._tensors.arrays import as_array
from ..client import InferenceError, _sequence
from ..client._arrays import Arrays, to_requests, to_result, wire_dtype
from . import _backend
from ._auto_complete import auto_completed
from ._imports import ModelImports

_ANSWER_SECONDS = 600


@dataclasses.dataclass(frozen=True)
class Request:
    """A request with more to it than its inputs.

    Attributes:
        inputs: Arrays, lists or strings by name, as `Client.infer` takes them.
        priority: Sent as the client sends it, both natively and as `priority_level`.
        parameters: Request parameters.
        outputs: The outputs to ask for. The default is all of them.
        timeout: In seconds.
        cancelled: The client has given up by the time the model looks.
        sequence_id: The correlation id, for a model with `sequence_batching`.
        sequence_start: Whether it is the first request of that sequence.
        sequence_end: Whether it is the last.
    """

    inputs: Mapping[str, Any]
    _: dataclasses.KW_ONLY
    priority: int = 0
    parameters: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    outputs: Sequence[str] | None = None
    timeout: float = 0
    cancelled: bool = False
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False


class LocalModel:
    """Loads a model's folder in this process, and runs it on the caller's thread.

    Args:
        directory: The folder that holds config.pbtxt.
        device: "cpu" or "cuda:N", whatever the config's instance group says.
        version: The default is the latest that Triton would serve.

    Attributes:
        model: The `TritonPythonModel` instance.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, device: str = "cpu", version: int | None = None
    ) -> None:
        self._directory = Path(directory).resolve()
        self._device = device
        config = read_config(self._directory, may_be_absent=True).config
        self._others: dict[tuple[str, int], LocalModel] = {}
        path = _model_path(self._directory, config, version)
        self._whole_lists = False  # The comparison of answers sets it, to make requests meet.
        place, _, index = str(device).partition(":")
        self._imports = ModelImports(path)
        with self._running():
            kind = _model_class(self._imports, path)
            config = auto_completed(config, kind)
            self._config = ModelConfig.read(config)
            self._has_strategy = _strategy.is_active(path.parent, config, None)
            self.model: Any = kind()
            if hasattr(self.model, "initialize"):
                self.model.initialize(
                    {
                        "model_config": json.dumps(
                            {"max_batch_size": 0, "parameters": {}, **config}
                        ),
                        "model_instance_kind": "CPU" if place == "cpu" else "GPU",
                        "model_instance_name": f"{config['name']}_0_0",
                        "model_instance_device_id": index or "0",
                        "model_repository": str(self._directory),
                        "model_version": path.parent.name,
                        "model_name": config["name"],
                    }
                )

    def infer(self, inputs: Mapping[str, Any] | Request) -> dict[str, Any]:
        """One request's outputs, as `Client.infer` returns them. Raises InferenceError."""
        (result,) = self.execute([inputs])
        if isinstance(result, InferenceError):
            raise result
        return result

    def execute(
        self, requests: Sequence[Mapping[str, Any] | Request]
    ) -> list[dict[str, Any] | InferenceError]:
        """Answers requests that are all waiting at once, batched as Triton would batch them.

        A request that gets several responses has, for each output, the list of their values.
        """
        given = [each if isinstance(each, Request) else Request(each) for each in requests]
        cut = [to_requests(request.inputs, self._config) for request in given]
        sent = [
            [self._request(request, arrays) for arrays in parts]
            for request, (parts, _) in zip(given, cut, strict=True)
        ]
        config = self._config
        levels = [
            each.priority if 0 < each.priority <= config.levels else config.default_level
            for each in given
        ]
        order = sorted(range(len(given)), key=levels.__getitem__)
        self._answer([request for index in order for request in sent[index]])
        results: list[dict[str, Any] | InferenceError] = []
        for parts, (_, uneven) in zip(sent, cut, strict=True):
            try:
                results.append(to_result([self._outputs(part) for part in parts], config, uneven))
            except InferenceError as error:
                results.append(error)
        return results

    def stream(self, inputs: Mapping[str, Any] | Request) -> Iterator[dict[str, Any]]:
        """Yields each response as it comes, as `Client.stream` does."""
        request = inputs if isinstance(inputs, Request) else Request(inputs)
        parts, _ = to_requests(request.inputs, self._config)
        if len(parts) != 1:
            raise ValueError(f"the inputs make {len(parts)} requests, expected 1 in a stream")
        sent, seen = self._request(request, parts[0]), 0
        with self._running():
            self._hand_over([sent])
            try:
                while not (sent.answered.is_set() and seen == len(sent.responses)):
                    if seen == len(sent.responses):
                        sent.progress.get(timeout=_ANSWER_SECONDS)
                        continue
                    seen += 1
                    if outputs := self._arrays(sent.responses[seen - 1]):
                        yield outputs
            finally:
                sent.cancelled = True

    def sequence(self, sequence_id: int | str | None = None) -> _sequence.Sequence:
        """A context manager whose `infer` calls share their state, as `Client.sequence` is."""

        def call(inputs: Mapping[str, Any], place: SequencePlace, **options: Any) -> Any:
            place = _sequence.fitted(place, self._config)
            flags: dict[str, Any] = {"sequence_start": place.starts, "sequence_end": place.ends}
            return self.infer(Request(inputs, sequence_id=place.id, **flags, **options))

        return _sequence.Sequence(call, sequence_id)

    def close(self) -> None:
        if hasattr(self.model, "finalize"):
            with self._running():
                self.model.finalize()
        for other in self._others.values():
            other.close()

    def __enter__(self) -> "LocalModel":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _request(self, request: Request, arrays: Arrays) -> _backend.InferenceRequest:
        tensors = []
        rows = int(self._config.max_batch_size > 0)
        for name, array in arrays.items():
            tensor = self._config.inputs[name]
            data: Any = array.reshape(
                reshaped(array.shape, rows, tensor.wire_dims, tensor.dims)
            ).copy()
            if tensor.dtype is BF16:
                data = data.astype(BF16.storage)
            tensors.append(_backend.Tensor(name, data))
        parameters = dict(request.parameters)
        if request.priority:
            parameters[LEVEL_PARAMETER] = request.priority
        if self._has_strategy:
            if self._config.levels:
                parameters.setdefault(LEVEL_PARAMETER, self._config.default_level)
            parameters.pop(ARRIVAL_PARAMETER, None)
            parameters[ARRIVAL_PARAMETER] = time.monotonic_ns()
        built = _backend.InferenceRequest(
            self._config.name,
            tensors,
            request.outputs or self._config.outputs,
            timeout=round(request.timeout * 1e6),
            parameters=parameters,
        )
        if self._config.sequences and not request.sequence_id:
            raise ValueError("the model serves sequences. Use sequence(), or give a sequence_id")
        built.cancelled, built.decoupled = request.cancelled, self._config.decoupled
        built.sequence = (request.sequence_id, request.sequence_start, request.sequence_end)
        return built

    def _lists(self, requests: list[_backend.InferenceRequest]) -> Iterator[list[Any]]:
        """Cuts the queue where Triton's dynamic batcher would."""
        config = self._config
        current: list[Any] = []
        budget = _strategy.max_list_elements(config.parameters) if self._has_strategy else None
        rows, elements, last = 0, 0, None
        for request in requests:
            shapes = {tensor.name(): tensor.shape() for tensor in request.inputs()}
            kind = {name: config.inputs[name].ragged or shape[1:] for name, shape in shapes.items()}
            size = next((shape[0] for shape in shapes.values() if shape), 1)
            added = sum(map(math.prod, shapes.values()))
            fits = rows + size <= config.max_batch_size and elements + added <= (budget or math.inf)
            batches = config.dynamic_batching
            if config.sequences:
                batches = all(each.sequence[0] != request.sequence[0] for each in current)
            if current and not (batches and fits and kind == last):
                yield current
                current, rows, elements = [], 0, 0
            current.append(request)
            rows, elements, last = rows + size, elements + added, kind
        if current:
            yield current

    def _answer(self, requests: list[_backend.InferenceRequest]) -> None:
        with self._running():
            self._hand_over(requests)
            if not all(request.answered.wait(_ANSWER_SECONDS) for request in requests):
                raise TimeoutError("a request was never answered")

    def _hand_over(self, requests: list[_backend.InferenceRequest]) -> None:
        for some in [requests] if self._whole_lists else self._lists(requests):
            with _passing_on_interrupts():
                responses = self.model.execute(some)
            if responses is not None and len(responses) != len(some):
                raise ValueError(
                    f"execute gave {len(responses)} responses for {len(some)} requests"
                )
            for request, response in zip(some, responses or (), strict=False):
                if response is not None:
                    request.send(response, _backend.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

    def _outputs(self, request: _backend.InferenceRequest) -> dict[str, Any]:
        responses = list(filter(None, map(self._arrays, request.responses)))
        if len(responses) < 2:
            return responses[0] if responses else {}
        names = dict.fromkeys(name for response in responses for name in response)
        return {name: [each[name] for each in responses if name in each] for name in names}

    def _arrays(self, response: _backend.InferenceResponse) -> Arrays:
        if error := response.error():
            # In a stream the code comes first in the text, where a client takes it off again.
            prefix = f"{error.code()}: " if self._config.decoupled else ""
            raise InferenceError(error.code(), error.message().removeprefix(prefix))
        outputs = {}
        rows = int(self._config.max_batch_size > 0)
        for each in response.output_tensors():
            tensor, data = self._config.outputs[each.name()], each._data
            data = data if each.is_cpu() else as_array(data.cpu())
            if data.dtype == BF16.storage:
                data = data.astype(wire_dtype(BF16))
            if tensor.dims != tensor.wire_dims:
                data = data.reshape(reshaped(data.shape, rows, tensor.dims, tensor.wire_dims))
            outputs[each.name()] = data
        return outputs

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        kept, _backend.forward = _backend.forward, self._forward
        try:
            with self._imports.visible():
                yield
        finally:
            _backend.forward = kept

    def _forward(self, request: _backend.InferenceRequest) -> _backend.InferenceResponse:
        """Serves a request to another model of the same repository."""
        key = (request.model_name, request.model_version)
        directory = self._directory.parent / request.model_name
        try:
            if not directory.is_dir():
                raise InferenceError("INTERNAL", f"there is no model '{request.model_name}'")
            if key not in self._others:
                version = None if request.model_version < 0 else request.model_version
                self._others[key] = LocalModel(directory, device=self._device, version=version)
            inputs = {tensor.name(): tensor._data for tensor in request.inputs()}
            other = self._others[key]
            try:
                for name, tensor in other._config.inputs.items():
                    if name in inputs and dtype_of(inputs[name].dtype) is not tensor.dtype:
                        raise TypeError(f"input '{name}' is not {tensor.dtype.name}")
                to_requests(inputs, other._config)
            except (TypeError, ValueError) as error:
                raise InferenceError("INTERNAL", str(error)) from None
            wanted = sorted(request.requested_output_names())
            outputs = other.infer(
                Request(inputs, outputs=wanted, parameters=json.loads(request.parameters()))
            )
        except InferenceError as error:
            return _backend.InferenceResponse(error=_backend.TritonError(error.message, error.code))
        return _backend.InferenceResponse(_backend.Tensor(*each) for each in outputs.items())


def complete_config(directory: Path, config: dict[str, Any]) -> dict[str, Any]:
    """The config after the model's auto-complete. This imports the model, but does not load it."""
    imports = ModelImports(path := _model_path(directory.resolve(), config, None))
    with imports.visible():
        return auto_completed(config, _model_class(imports, path))


def _model_path(directory: Path, config: Mapping[str, Any], version: int | None) -> Path:
    if version is None:
        version = max(served_versions(directory, config), default=1)
    return directory / str(version) / str(config.get("default_model_filename") or "model.py")


def _model_class(imports: ModelImports, path: Path) -> Any:
    sys.modules.setdefault("triton_python_backend_utils", _backend)
    kind = getattr(imports.load(), "TritonPythonModel", None)
    if not hasattr(kind, "execute"):
        raise TypeError(f"Triton cannot run {path}. Write: class TritonPythonModel(tb.Model):")
    return kind


@contextlib.contextmanager
def _passing_on_interrupts() -> Iterator[None]:
    """A model's `execute` must never raise, so it swallows Ctrl-C. This raises it again."""
    caught = []

    def interrupt(number: int, frame: Any) -> None:
        caught.append(number)
        raise KeyboardInterrupt

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    watched = [each for each in numbers if signal.getsignal(each) is signal.default_int_handler]
    if threading.current_thread() is not threading.main_thread():
        watched = []
    for number in watched:
        signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number in watched:
            signal.signal(number, signal.default_int_handler)
    if caught:
        raise KeyboardInterrupt
