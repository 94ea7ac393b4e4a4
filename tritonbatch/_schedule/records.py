"""The records that are scheduled: requests, their rows, and the calls that rows share."""

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final, NamedTuple

from .._errors import Failure, RequestError
from .._spec.config import SequencePlace
from .cost import CallSize
from .pauses import Pauses
from .planner import Planner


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


class Group(NamedTuple):
    """Only rows of one group may share a call."""

    layout: Any  # The `Layout` of their inputs, of which the planner reads the geometry.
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
    slot: Any = None  # The `Slot` of a row that takes steps.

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
    depth: int = 1  # The number of calls that are paused.


@dataclass(slots=True, eq=False)
class Call:
    """The rows that share one `predict`."""

    rows: list[Rows]
    level: int  # That of its most urgent rows.
    size: CallSize
    planner: Planner  # The one that planned it, and that learns from it.
    paused: Paused | None = None  # The less urgent call that waits for this one to end.
    pauses: Pauses | None = None  # Set if more urgent work may interrupt this one.
    longest_pause: float = math.inf  # In seconds.
    is_last: bool = False  # Whether the server will have the outputs before the model runs again.


class StageCall(NamedTuple):
    """The rows that share one call of a decoder, or of a hook before `predict`."""

    rows: list[Rows]
    level: int


class Failed(NamedTuple):
    request: Request
    failure: Failure
