"""A sequence of calls that share their state on the server."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from typing import Any

from .._spec.config import DISCARD_PARAMETER, SequencePlace
from ._protocols import InferenceError


class _Calls:
    """
    Attributes:
        id: The correlation id.
    """

    def __init__(self, call: Callable[..., Any], sequence_id: int | str | None) -> None:
        self.id = secrets.randbelow(2**31 - 1) + 1 if sequence_id is None else sequence_id
        if not self.id or not isinstance(self.id, int | str):
            raise ValueError(f"the id is {self.id!r}, expected a number from 1 up, or some text")
        self._call = call
        self._last_inputs: Mapping[str, Any] | None = None
        self._has_ended = False

    def _place(self, last: bool) -> SequencePlace:
        if self._has_ended:
            raise ValueError("the sequence has ended, so it takes no further call")
        return SequencePlace(self.id, self._last_inputs is None, last)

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
            with contextlib.suppress(
                InferenceError
            ):  # The server will then end it when it is idle.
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
