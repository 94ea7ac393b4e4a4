"""The records that pass between a host and the runner."""

from collections.abc import Callable, Collection, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from .._errors import Failure
from .._tensors.layout import Layout


class Job:
    """One request. It ends with either `outputs` or `error` set.

    A host sets `handle` (its own request), `inputs`, and any of the attributes with defaults.
    """

    parameters: Mapping[str, Any] = MappingProxyType({})
    wanted: Collection[str] | None = None  # None means every output
    timeout = 0.0  # seconds that it may wait; 0 means no limit

    outputs: dict[str, Any] | None = None
    error: Failure | None = None
    level = 0
    rows = 0  # as the model sees them
    sent_rows = 0  # as the client sent them, if a hook changed the number
    arrived = 0.0
    parts: list[tuple[int, dict[str, Any]]] | None = None  # outputs so far, by first row
    answered_rows = 0

    def __init__(self, handle: Any, inputs: dict[str, Any]) -> None:
        self.handle = handle
        self.inputs = inputs

    @property
    def done(self) -> bool:
        return self.outputs is not None or self.error is not None

    def fail(self, code: str, message: str) -> None:
        if not self.done:
            self.error = Failure(code, message)
            self.parts = None


class Group(NamedTuple):
    """Only pieces of one group may share a call."""

    layout: Layout
    parameters: tuple[tuple[str, type, Any], ...] = ()  # with the type, so that True is not 1
    rigid: tuple[int, ...] = ()  # the sizes that may not be padded

    @classmethod
    def of(
        cls, layout: Layout, parameters: Any, size: tuple[int, ...], earlier: tuple[int, ...] = ()
    ) -> "Group":
        """`earlier` has the rigid sizes of the rows that these were made from."""
        return cls(layout, parameters, (*earlier, *(size[index] for index in layout.rigid)))

    def parameter_values(self) -> dict[str, Any]:
        return {name: value for name, _, value in self.parameters}


class Piece:
    """Consecutive rows of one request, all of one shape."""

    __slots__ = ("context", "group", "inputs", "job", "rows", "size", "start")

    def __init__(
        self,
        job: Job,
        inputs: dict[str, Any],
        rows: int,
        size: tuple[int, ...],
        group: Group,
        start: int = 0,
        context: list[dict[str, Any]] | None = None,
    ) -> None:
        self.job = job
        self.inputs = inputs
        self.rows = rows
        self.size = size
        self.group = group
        self.start = start
        self.context = context

    def cut(self, first: int, end: int) -> "Piece":
        if end - first == self.rows:
            return self
        inputs = {name: value[first:end] for name, value in self.inputs.items()}
        context = self.context and self.context[first:end]
        return Piece(
            self.job, inputs, end - first, self.size, self.group, self.start + first, context
        )


class Link(NamedTuple):
    """What a server offers its scheduler.

    Attributes:
        send: Answers one request at once.
        is_cancelled: Asks the server about a request that has not been answered.
        copies: The server copies outputs before the model is called again.
    """

    send: Callable[[Job], None] | None = None
    is_cancelled: Callable[[Job], bool] | None = None
    copies: bool = False


class Log(Protocol):
    def info(self, message: str, /) -> None: ...
    def warning(self, message: str, /) -> None: ...
    def error(self, message: str, /) -> None: ...
