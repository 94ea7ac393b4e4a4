"""The records that pass between the stages, and between a host and the engine."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Final, NamedTuple, Protocol

from .._errors import Failure
from .._plan.cost import Load
from .._plan.pauses import Pauses
from .._spec.config import SequencePlace
from .._tensors.batch import Batch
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


class Group(NamedTuple):
    """Only rows of one group may share a call."""

    layout: Layout
    # The name, type and value of each `group_by` setting. The type keeps True apart from 1.
    settings: tuple[tuple[str, type, Any], ...] = ()
    # The sizes of variable axes that may not be padded.
    exact_sizes: tuple[int, ...] = ()

    def parameters(self) -> dict[str, Any]:
        return {name: value for name, _, value in self.settings}


@dataclass(slots=True, eq=False)
class Rows:
    """Consecutive rows of one request, all of one shape."""

    request: Request
    inputs: Mapping[str, Any]  # For each name an array, or while it is prepared a list, of rows.
    count: int
    size: tuple[int, ...]  # The sizes of the variable axes, input by input.
    group: Group
    level: int = 0  # Lower is more urgent. It is 0 until the policy has settled it.
    stages_left: int = 0  # The stages of preparation that come before `predict`.
    # The number of the first row in its request. Where one row has become many, the place of that
    # row comes before it, so sorting by place always gives the request's order.
    place: tuple[int, ...] = (0,)
    context: Sequence[dict[str, Any]] = ()  # A dict for each row, once preparation has begun.
    row_bytes: int = 0  # About how much memory preparation has taken for each row.
    step: int = 0  # How many steps these rows have taken.

    def client_row(self, number: int) -> int:
        """Which row of the request the row with this number among these was made from."""
        return self.place[0] + (number if len(self.place) == 1 else 0)

    def made_from(self, number: int, inputs: Mapping[str, Any], context: list[Any]) -> "Rows":
        """The rows, one for each context, that a stage has made of the row with this number."""
        place = (*self.place[:-1], self.place[-1] + number, 0)
        made = replace(self, inputs=inputs, context=context, place=place)
        made.count, made.stages_left = len(context), self.stages_left - 1
        return made

    def cut(self, first: int, end: int) -> "Rows":
        if end - first == self.count:
            return self
        return replace(
            self,
            inputs={name: column[first:end] for name, column in self.inputs.items()},
            count=end - first,
            place=(*self.place[:-1], self.place[-1] + first),
            context=self.context[first:end],
        )


@dataclass(slots=True, eq=False)
class Call:
    """The rows that share one `predict`, or one call of a decoder or a hook before it."""

    rows: list[Rows]
    load: Load | None = None  # Its rows and elements. Preparation has none.
    level: int = 0
    paused: "Call | None" = None  # The less urgent call that waits for this one to end.
    pauses: Pauses | None = None  # Set if more urgent work may interrupt this one.
    skipped_padding: bool = False  # `tb.unpadded` sets it.
    is_last: bool = False  # Whether the server will have the outputs before the model runs again.
    following: "Call | None" = None  # The call to collate while a GPU works on this one.
    batch: Batch | None = None  # Set if it was collated in that way.


@dataclass(slots=True, eq=False)
class Outcome:
    """What came of some rows or, without `rows`, of a whole request.

    A stage uses up the rows that it was given. In their place come outputs, an error, or further
    rows, such as the decoded ones or those for the next step.
    An outcome for a whole request is also what a host sends.
    """

    request: Request
    rows: Rows | None = None
    outputs: dict[str, Any] | None = None
    error: Failure | None = None
    next_rows: Sequence[Rows] = ()
    final: bool = True  # Only the steps of a stream are responses that are not final.


def failures(requests: Iterable[Request], *failure: Any) -> list[Outcome]:
    """The same error for each request. The arguments are those of `Failure`."""
    return [Outcome(request, error=Failure(*failure)) for request in requests]


def requests_of(rows: Iterable[Rows]) -> list[Request]:
    """The requests that the rows belong to, each once and in order."""
    return list(dict.fromkeys([each.request for each in rows]))


class Server(NamedTuple):
    """What a host's server offers beyond taking a list of responses.

    Attributes:
        send: Answers one request at once.
        is_cancelled: Asks about a request that has not been answered.
        copies_outputs: Whether it copies the responses before it hands over more requests.
    """

    send: Callable[[Outcome], None] | None = None
    is_cancelled: Callable[[Request], bool] | None = None
    copies_outputs: bool = False


class Log(Protocol):
    def info(self, message: str, /) -> None: ...
    def warning(self, message: str, /) -> None: ...
    def error(self, message: str, /) -> None: ...
