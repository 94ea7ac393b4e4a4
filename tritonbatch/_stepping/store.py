"""A row that takes steps holds a slot, and a store keeps the state of each slot."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._engine.records import Outputs, Reply, Rows
from .._tensors.batch import Batch


@dataclass(slots=True, eq=False)
class Slot:
    number: int  # An older row has a lower one.
    asked_at: float  # When the server was last asked whether its request is cancelled.
    state: Any = None  # Only the store looks into it.
    state_bytes: int = 0  # The store keeps it up to date.
    is_running: bool = False  # Whether the store holds memory for it.
    calls: int = 0
    steps: int = 0  # The calls that gave it outputs.
    last_turn: int = 0
    responded_at: float = 0.0
    outputs: dict[str, list[Any]] = field(default_factory=dict)  # Those of its earlier steps.


class Store(Protocol):
    """Each `Rows` here is one row with a slot.

    Attributes:
        slices_itself: Whether it keeps a call of any rows within a time slice, so that the planner
            need not cut one.
        can_repeat_steps: Whether a step that is not committed leaves no trace.
    """

    slices_itself: bool
    can_repeat_steps: bool

    def reserve(self, rows: Rows) -> None:
        """Gives a new row its state, unless its sequence has, and sets its size and group. It takes
        no memory yet, and may run on any thread."""

    def growth(self, rows: Rows) -> float:
        """The most bytes that the row's next step is expected to add."""

    def gather(self, rows: list[Rows], filler: int) -> Batch:
        """The batch for one step, with `filler` more rows at its end."""

    def commit(
        self, rows: list[Rows], results: Mapping[str, Any], outputs: list[Outputs], done: list[bool]
    ) -> list[Reply | None]:
        """Keeps the new state. It follows only a step that succeeded, so a retry is safe.

        Returns each row's outputs, or its failure, or None if it has nothing to say yet. `done`
        tells which rows are finished, and is as long as the batch with its filler.
        """

    def evict(self, rows: Rows) -> bool:
        """Gives up a row's memory, if the row can later go on without it."""

    def free(self, rows: Rows) -> None:
        """The row has ended, in whatever way."""
