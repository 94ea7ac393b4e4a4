"""What the engine asks of the package `_state`, which a host adds for a model with state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from .._schedule.records import Call, Paused, Request, Rows
from .._tensors.batch import Batch
from .records import Outcome, Outputs, Reply


class Stepping(Protocol):
    """`Steps` in _state/steps.py describes each method."""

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
    """`Sequences` in _state/sequences.py describes each member."""

    due: list[Request]

    def take_turns(self, arrivals: list[Request]) -> tuple[list[Request], dict[Request, Reply]]: ...
    def settle(self, replies: Mapping[Request, Reply]) -> None: ...
