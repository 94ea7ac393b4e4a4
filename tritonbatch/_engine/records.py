"""The records that pass between the stages, and between a host and the engine."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple, Protocol

from .._errors import Failure, RequestError
from .._plan.cost import CallSize
from .._plan.pauses import Pauses
from .._plan.planner import Planner
from .._spec.config import SequencePlace
from .._tensors.layout import Layout


@dataclass(slots=True, eq=False)
class Request:
    """What a host read. It is never changed."""

    handle: Final[Any]  # The server's own request, which only the host looks into.
    inputs: Final[Mapping[str, Any]]
    arrived: Final[float]  # On the clock of time.monotonic.
    parameters: Final[Mapping[str, Any]]
    wanted: Final[Collection[str] | None] = None  # None means every output.
    timeout: Final[float] = 0.0  # The seconds that it may wait, or 0 for no limit.
    error: Final[Failure | None] = None  # Set if the host could not read it.
    sequence: Final[SequencePlace | None] = None
    number: Final[int] = field(default_factory=itertools.count().__next__)  # No other has the same.


Outputs = dict[str, Any]
Reply = Outputs | Failure
Respond = Callable[[dict[Request, Reply]], None]  # Takes final replies.


class Group(NamedTuple):
    """Only rows of one group may share a call."""

    layout: Layout
    # The name, type and value of each `group_by` setting. The type keeps True apart from 1.
    settings: tuple[tuple[str, type, Any], ...] = ()
    # The sizes of variable axes that may not be padded.
    exact_sizes: tuple[int, ...] = ()
    apart: object = None  # Rows that must run by themselves have an object of their own here.

    def parameters(self) -> dict[str, Any]:
        return {name: value for name, _, value in self.settings}


def setting(name: str, value: Any) -> tuple[str, type, Any]:
    try:
        hash(value)
    except TypeError:
        found = type(value).__name__
        raise RequestError(f"'{name}' holds a {found}, expected a text or a number") from None
    return name, type(value), value


@dataclass(slots=True, eq=False)
class Rows:
    """Consecutive rows of one request, all of one shape."""

    request: Request
    inputs: Mapping[str, Any]  # For each name an array, or while it is prepared a list, of rows.
    count: int
    size: tuple[int, ...]  # The sizes of the variable axes, input by input.
    group: Group
    level: int = 0  # Lower is more urgent. It is 0 until the driver has settled it.
    stages_left: int = 0  # The stages of preparation that come before `predict`.
    # The number of the first row in its request. Where one row has become many, the number of that
    # row comes before it, so sorting by this path always gives the request's order.
    row_path: tuple[int, ...] = (0,)
    context: Sequence[dict[str, Any]] = ()  # A dict for each row, once preparation has begun.
    row_bytes: int = 0  # About how much memory preparation has taken for each row.
    slot: Any = None  # The `stepping.Slot` of a row that takes steps.

    def path_of(self, number: int) -> tuple[int, ...]:
        return (*self.row_path[:-1], self.row_path[-1] + number)

    def client_row(self, number: int) -> int:
        """Which row of the request the row with this number among these was made from."""
        return self.path_of(number)[0]

    def made_from(self, number: int, inputs: Mapping[str, Any], context: list[Any]) -> "Rows":
        """The rows, one for each context, that a stage has made of the row with this number."""
        made = replace(self, inputs=inputs, context=context, row_path=(*self.path_of(number), 0))
        made.count, made.stages_left = len(context), self.stages_left - 1
        return made

    def cut(self, first: int, end: int) -> "Rows":
        if end - first == self.count:
            return self
        return replace(
            self,
            inputs={name: column[first:end] for name, column in self.inputs.items()},
            count=end - first,
            row_path=self.path_of(first),
            context=self.context[first:end],
        )


def requests_of(rows: Iterable[Rows]) -> list[Request]:
    """The requests that the rows belong to, each once and in order."""
    return list(dict.fromkeys([each.request for each in rows]))


class Paused(NamedTuple):
    """What a call leaves to the more urgent ones that interrupt it."""

    level: int
    memory_left: float  # As a share of the budgets.
    pauses: Pauses


@dataclass(slots=True, eq=False)
class Call:
    """The rows that share one `predict`."""

    rows: list[Rows]
    level: int  # That of its most urgent rows.
    size: CallSize
    planner: Planner  # The one that planned it, and that learns from it.
    paused: Paused | None = None  # The less urgent call that waits for this one to end.
    pauses: Pauses | None = None  # Set if more urgent work may interrupt this one.
    skipped_padding: bool = False  # `tb.unpadded` sets it.
    is_last: bool = False  # Whether the server will have the outputs before the model runs again.


class StageCall(NamedTuple):
    """The rows that share one call of a decoder, or of a hook before `predict`."""

    rows: list[Rows]
    level: int


# A stage uses up the rows that it is given, and says what came of them with these outcomes.


class Computed(NamedTuple):
    """Finished rows, with the outputs of each entry."""

    rows: list[Rows]
    outputs: list[Outputs]


class Prepared(NamedTuple):
    """Rows, and those that a stage of preparation has made of them."""

    rows: Rows
    made: list[Rows]


class Streamed(NamedTuple):
    """The outputs of a step that is not a stream's last."""

    rows: Rows
    outputs: Outputs


class Unfinished(NamedTuple):
    """Rows that go back to the scheduler for another call."""

    rows: list[Rows]


class Failed(NamedTuple):
    request: Request
    failure: Failure


Outcome = Computed | Prepared | Streamed | Unfinished | Failed


def failures(requests: Iterable[Request], *failure: Any) -> list[Outcome]:
    """The same error for each request. The arguments are those of `Failure`."""
    return [Failed(request, Failure(*failure)) for request in requests]


class HostCapabilities(NamedTuple):
    """What a host's server offers beyond taking a list of replies.

    Attributes:
        send: Answers one request at once. Its last argument tells whether the reply is final.
        is_cancelled: Asks about a request that has not been answered.
        copies_outputs: Whether it copies the replies before it hands over more requests.
    """

    send: Callable[[Request, Reply, bool], None] | None = None
    is_cancelled: Callable[[Request], bool] | None = None
    copies_outputs: bool = False


class Log(Protocol):
    def info(self, message: str, /) -> None: ...
    def warning(self, message: str, /) -> None: ...
    def error(self, message: str, /) -> None: ...
