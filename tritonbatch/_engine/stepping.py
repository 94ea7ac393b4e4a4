"""What the engine asks of the package `_stepping`, which a host adds for a model with state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from .._tensors.batch import Batch
from .records import Call, Outcome, Outputs, Paused, Reply, Request, Rows


class Stepping(Protocol):
    """`Steps` in _stepping/steps.py describes each method."""

    can_repeat_steps: bool

    def give_slots(self, ready: list[Rows]) -> list[Rows]: ...
    def next_step(self, lines: list[list[Rows]], paused: Paused | None) -> Call | None: ...
    def gather(self, rows: list[Rows], filler: int) -> Batch: ...
    def new_states(self, results: Mapping[str, Any], count: int) -> list[Outputs]: ...
    def advance(
        self,
        rows: list[Rows],
        results: Mapping[str, Any],
        outputs: list[Outputs],
        contexts: Sequence[Any],
        seconds: float,
    ) -> list[Outcome]: ...
    def free_all_but(self, still_open: Callable[[list[Rows]], list[Rows]]) -> None: ...
    def held(self) -> tuple[int, int]: ...
    def close(self) -> None: ...


class Ordering(Protocol):
    """`Sequences` in _stepping/sequences.py describes each member."""

    due: list[Request]

    def take_turns(self, arrivals: list[Request]) -> tuple[list[Request], dict[Request, Reply]]: ...
    def settle(self, replies: Mapping[Request, Reply]) -> None: ...
