"""Learns how large a call the model has memory for."""

import math

_FIRST_PATIENCE, _MOST_PATIENCE = 16, 4096


class MemoryLimit:
    """Falls when a call runs out of memory, and then doubles after each run of good calls.

    Memory may have been short for a passing reason. If it is short again, the next run must be
    four times as long, so a lasting limit costs fewer and fewer failed calls.

    Attributes:
        elements: The most padded elements in a call. It is infinite unless memory has run out.
    """

    def __init__(self) -> None:
        self.elements = math.inf
        self._failed_elements = 0.0
        self._patience = _FIRST_PATIENCE
        self._good_calls = 0
        self._has_grown = False

    def lower(self, worked: float, failed: float) -> bool:
        """For a call that failed and whose halves worked. Returns whether the limit fell."""
        if worked >= min(failed, self.elements):  # Filler can make a half as large as the whole.
            return False
        if self._has_grown:
            self._patience = min(4 * self._patience, _MOST_PATIENCE)
        self.elements, self._failed_elements = worked, failed
        self._good_calls, self._has_grown = 0, False
        return True

    def count_success(self, elements: float) -> None:
        """Only a call that came near the limit says anything about it."""
        if 2 * elements < self.elements:
            return
        self._good_calls += 1
        if self._good_calls >= self._patience:
            self._good_calls, self._has_grown = 0, True
            self.elements = max(2 * self.elements, 1)
            if self.elements > 2 * self._failed_elements:
                self.elements = math.inf
