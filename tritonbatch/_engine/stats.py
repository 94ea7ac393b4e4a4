"""Running totals of what the engine has done. Hosts report them."""

import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable

from .._errors import Failure
from .._schedule.records import Call, Rows

_RECENT = 4096
_LEVEL = operator.attrgetter("level")


class Durations:
    """Times of one kind, by their level's label. Whoever reports `recent` ones takes them out."""

    def __init__(self, label_of: Callable[[int], str]) -> None:
        self._label_of = label_of
        self.counts: dict[str, int] = defaultdict(int)
        self.seconds: dict[str, float] = defaultdict(float)
        self.recent: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))

    def add(self, level: int, seconds: list[float]) -> None:
        label = self._label_of(level)
        self.counts[label] += len(seconds)
        self.seconds[label] += sum(seconds)
        self.recent[label].extend(seconds)

    def add_ages(self, rows: list[Rows], now: float) -> None:
        """Adds the time since each row's request arrived. Rows of one level are neighbours."""
        if rows and rows[0].level == rows[-1].level:
            return self.add(rows[0].level, [now - each.request.arrived for each in rows])
        for level, alike in itertools.groupby(rows, _LEVEL):
            self.add(level, [now - each.request.arrived for each in alike])


class Stats:
    def __init__(self, label_of: Callable[[int], str] = str) -> None:
        self.batches = self.calls = self.rows = 0
        self.retries = self.reruns = self.out_of_memory = self.wrong_outputs = 0
        self.input_tokens = self.cached_tokens = self.output_tokens = self.evictions = 0
        self.real_elements = self.padding_elements = 0.0
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self.refusals: dict[str, int] = defaultdict(int)  # By error code.
        self.recent_call_rows: deque[float] = deque(maxlen=_RECENT)
        self.waits, self.latencies = Durations(label_of), Durations(label_of)
        self.first_responses, self.between_responses = Durations(label_of), Durations(label_of)

    def count_call(self, call: Call, began: float) -> None:
        """Counts a call that succeeded, and the wait of the requests whose first row it held."""
        rows = sum([each.count for each in call.rows])
        self.calls += 1
        self.rows += rows
        self.recent_call_rows.append(rows)
        self.real_elements += call.size.real_elements
        self.padding_elements += call.size.elements - call.size.real_elements
        firsts = [each for each in call.rows if each.row_path == (0,) or not any(each.row_path)]
        if call.rows[0].slot:
            firsts = [each for each in firsts if each.slot.calls == 1]
        self.waits.add_ages(firsts, began)

    def count_failure(self, failure: Failure) -> None:
        self.refusals[failure.code] += 1
        self.wrong_outputs += failure.is_wrong_output
