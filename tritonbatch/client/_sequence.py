"""A sequence of calls that share their state on the server."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from .._spec.config import DISCARD_PARAMETER, ModelConfig, SequencePlace
from ._protocols import InferenceError


class _RandomId(int):
    """An id that the user has left to the client. It has 63 bits, so that no two are the same."""


def fitted(place: SequencePlace, config: ModelConfig) -> SequencePlace:
    """The place, with a random id cut to the size of the model's control input for ids."""
    if not isinstance(place.id, _RandomId):
        return place
    controls = config.sequences.controls if config.sequences else ()
    kinds = [each.tensor.dtype for each in controls if each.kind == "CORRID"]
    most = min((kind.range[1] for kind in kinds if kind.kind in "iu"), default=place.id)
    return place._replace(id=(place.id - 1) % most + 1)


def as_one_answer(responses: list[dict[str, Any]]) -> dict[str, Any]:
    """A decoupled model's only response, or for each output the list of its values."""
    if len(responses) <= 1:
        return responses[0] if responses else {}
    return {name: [each[name] for each in responses] for name in responses[0]}


class _Calls:
    """
    Attributes:
        id: The correlation id.
    """

    def __init__(self, call: Callable[..., Any], sequence_id: int | str | None) -> None:
        random_id = _RandomId(secrets.randbelow(2**63 - 1) + 1)
        self.id = random_id if sequence_id is None else sequence_id
        if not self.id or not isinstance(self.id, int | str):
            raise ValueError(f"the id is {self.id!r}, expected a number from 1 up, or some text")
        self._call = call
        self._last_inputs: Mapping[str, Any] | None = None
        self._has_started = self._has_ended = False

    def _place(self, last: bool) -> SequencePlace:
        if self._has_ended:
            raise ValueError("the sequence has ended, so it takes no further call")
        return SequencePlace(self.id, not self._has_started, last)

    @contextlib.contextmanager
    def _sending(self, inputs: Mapping[str, Any], last: bool) -> Any:
        """A mistake that is found before sending leaves the sequence where it was."""
        before = self._last_inputs, self._has_ended
        place = self._place(last)
        self._last_inputs, self._has_ended = inputs, last
        try:
            yield place
        except (TypeError, ValueError):
            self._last_inputs, self._has_ended = before
            raise
        self._has_started = True  # Until a call has succeeded, each one starts the sequence.

    def _farewell(self) -> dict[str, Any] | None:
        """Triton ends a sequence only with a request. This one is not computed."""
        if self._has_ended or self._last_inputs is None:
            return None
        return {"inputs": self._last_inputs, "last": True, "parameters": {DISCARD_PARAMETER: True}}


class Sequence(_Calls):
    def infer(self, inputs: Mapping[str, Any], *, last: bool = False, **options: Any) -> Any:
        """As `Client.infer`, for one row. `last` tells the model that no further call will come."""
        with self._sending(inputs, last) as place:
            return self._call(inputs, place, **options)

    def __enter__(self) -> "Sequence":
        return self

    def __exit__(self, *_: object) -> None:
        if farewell := self._farewell():
            # If this fails, the server will end the sequence when it is idle.
            with contextlib.suppress(InferenceError):
                self.infer(**farewell)


class AsyncSequence(_Calls):
    async def infer(self, inputs: Mapping[str, Any], *, last: bool = False, **options: Any) -> Any:
        """As `AsyncClient.infer`, for one row. `last` tells the model that no call will follow."""
        with self._sending(inputs, last) as place:
            return await self._call(inputs, place, **options)

    async def __aenter__(self) -> "AsyncSequence":
        return self

    async def __aexit__(self, *_: object) -> None:
        if farewell := self._farewell():
            with contextlib.suppress(InferenceError):
                await self.infer(**farewell)
