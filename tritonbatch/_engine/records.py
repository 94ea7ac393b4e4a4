"""What the stages make of rows, and what a host and the engine hand each other."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from .._errors import Failure
from .._schedule.records import Failed, Request, Rows

Outputs = dict[str, Any]
Reply = Outputs | Failure
Respond = Callable[[dict[Request, Reply]], None]  # Takes final replies.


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
