"""Running totals of what the engine has done. Hosts report them."""

from collections import defaultdict, deque

from .records import Call

_RECENT = 4096


class Stats:
    def __init__(self) -> None:
        self.batches = self.calls = self.rows = 0
        self.retries = self.out_of_memory = self.wrong_outputs = 0
        self.real_elements = self.padding_elements = 0.0
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self.requests: dict[int, int] = defaultdict(int)  # By level, as is the next one.
        self.wait_seconds: dict[int, float] = defaultdict(float)
        self.refusals: dict[str, int] = defaultdict(int)  # By error code.
        # The latest single values, for histograms. Whoever reports them takes them out.
        self.recent_waits: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_RECENT))
        self.recent_call_rows: deque[float] = deque(maxlen=_RECENT)

    def count_call(self, call: Call, began: float) -> None:
        """Counts a call that succeeded, and the wait of the requests whose first row it held."""
        assert call.load
        self.calls += 1
        self.real_elements += call.load.real_elements
        self.padding_elements += call.load.elements - call.load.real_elements
        count = 0
        for rows in call.rows:
            count += rows.count
            if not rows.step and not any(rows.place):
                level, wait = rows.level, began - rows.request.arrived
                self.requests[level] += 1
                self.wait_seconds[level] += wait
                self.recent_waits[level].append(wait)
        self.rows += count
        self.recent_call_rows.append(count)
