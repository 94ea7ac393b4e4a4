"""A row that takes steps holds a slot, and a store keeps the state of each slot."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from .._engine.records import Outputs, Reply
from .._schedule.records import Rows
from .._tensors.batch import Batch


@dataclass(slots=True, eq=False)
class Slot:
    number: int  # An older row has a lower one.
    asked_at: float  # When the server was last asked whether its request is cancelled.
    last_step: float  # When it last took a step, or else when its request arrived.
    state: Any = None  # Only the store looks into it.
    state_bytes: int = 0  # What the store counts for it.
    is_running: bool = False  # Whether the store holds memory for it.
    calls: int = 0
    steps: int = 0  # The calls that gave it outputs.
    tokens: int = 0  # Those that the policy has given it for this step.
    responded_at: float = 0.0
    outputs: dict[str, list[Any]] = field(default_factory=dict)  # Those of its earlier steps.


class Store(Protocol):
    """It holds state and chooses nothing. Each `Rows` here is one row with a slot.

    Attributes:
        can_evict: Whether a row can go on after `free`, by making its state again.
        can_repeat_steps: Whether a step that is not committed leaves no trace.
    """

    can_evict: bool
    can_repeat_steps: bool

    @property
    def used_bytes(self) -> int: ...

    def free_bytes(self) -> float:
        """What is left of the budget, once the steps that are under way have taken their share."""

    def start(self, rows: Rows) -> None:
        """Gives a new row its state, unless its sequence has, and sets its size and group. It takes
        no memory yet, and may run on any thread."""

    def needs(self, rows: Rows) -> tuple[Any, ...]:
        """The fields of a `Demand`, from `tokens_left` on."""

    def allot(self, rows: Rows) -> None:
        """Gives the row the memory for its next step."""

    def gather(self, rows: list[Rows], filler: int) -> Batch:
        """The batch for one step, with `filler` more rows at its end."""

    def commit(
        self, rows: list[Rows], results: Mapping[str, Any], outputs: list[Outputs], done: list[bool]
    ) -> list[Reply | None]:
        """Keeps the new state. It follows only a step that succeeded, so a retry is safe.

        Returns each row's outputs, or its failure, or None if it has nothing to say yet. `done`
        tells which rows are finished, and is as long as the batch with its filler.
        """

    def free(self, rows: Rows) -> None:
        """The row has ended, in whatever way, or is evicted."""
