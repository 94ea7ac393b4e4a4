"""What the blocking and the asyncio client share: settings, their checks, and preparing a call."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._spec.config import ERROR_OUTPUT, LEVEL_PARAMETER, ModelConfig, SequencePlace
from .._spec.dtypes import INT64, is_count
from ._arrays import Arrays, to_requests, to_result
from ._protocols import Address, Message
from ._retrying import Retries
from ._sequence import fitted

_RESERVED = ("sequence_id", "sequence_start", "sequence_end", "binary_data_output", "headers")
Priority = int | str | None
CONFIG_SECONDS = 30.0


class Settings:
    _retrying_class: Any  # The class of tenacity that suits the client.

    def __init__(
        self,
        url: str,
        model: str,
        priority: Priority = None,
        *,
        levels: Mapping[str, int] | None = None,
        timeout: float | None = None,
        parameters: Mapping[str, Any] | None = None,
        version: str | int = "",
        headers: Mapping[str, str] | None = None,
        concurrency: int = 8,
        ca_file: str | os.PathLike[str] | None = None,
        retries: int = 0,
    ) -> None:
        """
        Args:
            url: `grpc://host:port` or `http://host:port`; `grpcs` and `https` use TLS.
            model: The model's name.
            priority: The default level: 1 is the most urgent. A number, or a key of `levels`.
            levels: Your own names for levels, such as `{"urgent": 1, "bulk": 3}`.
            timeout: The default number of seconds that each request may take.
            parameters: Request parameters for every call.
            version: The model's version. The default is the server's choice.
            headers: Sent with every request.
            concurrency: The most requests that one call has in flight.
            ca_file: The certificates to trust, as a PEM file, in place of the system's.
            retries: How often a request is sent again while the server is UNAVAILABLE. The model
                may then compute it twice. Calls in a sequence are never repeated, and a stream
                only before its first response.
        """
        if not is_count(retries, 0):
            raise ValueError(f"retries is {retries!r}, expected a whole number from 0 up")
        if not is_count(concurrency):
            raise ValueError(f"concurrency is {concurrency!r}, expected a whole number from 1 up")
        self._address = Address.parse(url)
        self._model = model
        self._version = str(version)
        self._priority = priority
        self._levels = dict(levels or {})
        self._timeout = timeout
        self._parameters = dict(parameters or {})
        # gRPC allows lower case only, and to HTTP the case means nothing.
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._concurrency = concurrency
        self._retries = Retries(retries, self._retrying_class)
        self._ca_file = os.fspath(ca_file) if ca_file else None
        self._tls = self._address.tls_context(self._ca_file)
        self._setup()

    def _setup(self) -> None:
        """Opens the connection."""

    def _level(self, priority: Priority, config: ModelConfig) -> int:
        """The number to send. As in Triton, 0 stands for the model's default level."""
        if isinstance(priority, str):
            if priority not in self._levels:
                raise ValueError(
                    f"priority is {priority!r}, expected a number or a key of levels={self._levels}"
                )
            priority = self._levels[priority]
        if priority is None or (is_count(priority, 0) and priority == 0):
            return 0
        # An ensemble has no levels of its own, and hands the priority to its steps.
        if is_count(priority) and (config.ensemble or priority <= config.levels):
            return int(priority)
        if config.levels or config.ensemble:
            raise ValueError(
                f"priority is {priority!r}, expected a level from 1 to {config.levels or 'N'}"
            )
        raise ValueError(
            f"priority is {priority!r}, but model '{self._model}' has no levels. "
            "Add to its config: dynamic_batching { priority_levels: 3 default_priority_level: 2 }"
        )

    def _prepare(
        self,
        config: ModelConfig,
        inputs: Any,
        priority: Priority,
        timeout: float | None,
        parameters: Mapping[str, Any] | None,
        outputs: Sequence[str] | None,
        place: SequencePlace | None = None,
    ) -> tuple[list[Message], Callable[[list[Arrays]], Any]]:
        """The messages of one call, and the function that makes its result from their answers."""
        level = self._level(self._priority if priority is None else priority, config)
        timeout = self._timeout if timeout is None else timeout
        if timeout is not None and not 0 < timeout < 1e9:
            raise ValueError(f"timeout is {timeout!r}, expected seconds above 0")
        sent = {**self._parameters, **(parameters or {})}
        for name, value in sent.items():
            if name in (LEVEL_PARAMETER, "priority", "timeout"):
                raise ValueError(f"parameter '{name}' is set by priority= or timeout=")
            if name in _RESERVED or name.startswith("triton_"):
                raise ValueError(f"parameter '{name}' is reserved by Triton, expected another name")
            sent[name] = value = value.item() if hasattr(value, "item") else value
            if not isinstance(value, bool | int | float | str):
                raise TypeError(f"parameter '{name}' is {value!r}, expected a bool, number or str")
            if isinstance(value, int) and not INT64.holds(value):
                raise ValueError(f"parameter '{name}' is {value}, expected an integer of 64 bits")
        if level:
            sent[LEVEL_PARAMETER] = level  # a model cannot see Triton's own `priority`
        wanted = [outputs] if isinstance(outputs, str) else outputs and list(outputs)
        for name in set(wanted or ()) - config.outputs.keys():
            raise ValueError(f"got output '{name}', expected one of {list(config.outputs)}")

        listed = isinstance(inputs, list | tuple)
        samples = [
            to_requests(sample, config, self._address.most_bytes)
            for sample in (inputs if listed else [inputs])
        ]

        def finish(responses: list[Arrays]) -> Any:
            answers = iter(responses)
            results = [
                to_result([next(answers) for _ in requests], config, uneven)
                for requests, uneven in samples
            ]
            return results if listed else results[0]

        names = [name for name in config.outputs if not wanted or name in (*wanted, ERROR_OUTPUT)]
        arrays = (request for requests, _ in samples for request in requests)
        place = place and fitted(place, config)
        messages = [Message(config, each, names, level, timeout, sent, place) for each in arrays]
        if place and len(messages) != 1:
            raise ValueError(f"the inputs make {len(messages)} requests, expected 1 in a sequence")
        return messages, finish

    def _stream_message(self, config: ModelConfig, *call: Any) -> Message:
        if not self._address.grpc:
            raise ValueError(
                "this client streams over gRPC only. Use a grpc:// URL, or over HTTP post JSON to "
                f"/v2/models/{self._model}/generate_stream"
            )
        messages, _ = self._prepare(config, *call)
        if len(messages) != 1:
            raise ValueError(f"the inputs make {len(messages)} requests, expected 1 in a stream")
        return messages[0]
