"""Decides which calls are checked: the first of each kind, and ever fewer after them."""

from collections.abc import Hashable
from dataclasses import dataclass

_FIRST_CHECKS = 8
_WEAK_PROOF = 1 / 8
_MOST_KINDS = 1024


@dataclass(slots=True)
class _Record:
    proof: float = 0.0
    calls_to_skip: int = 0


class SpotChecks:
    """A check proves nothing about another kind of call, such as one with far more padding."""

    def __init__(self) -> None:
        self._records: dict[Hashable, _Record] = {}

    def is_due(self, kind: Hashable) -> bool:
        """It stays due until a check has passed."""
        record = self._records.get(kind)
        if record and record.calls_to_skip:
            record.calls_to_skip -= 1
            return False
        return True

    def count_pass(self, kind: Hashable, is_convincing: bool) -> None:
        """A check that may have passed by luck counts for less."""
        if len(self._records) >= _MOST_KINDS and kind not in self._records:
            del self._records[next(iter(self._records))]
        record = self._records.setdefault(kind, _Record())
        record.proof += 1 if is_convincing else _WEAK_PROOF
        record.calls_to_skip = int(max(record.proof - _FIRST_CHECKS + 1, 0) ** 2)
