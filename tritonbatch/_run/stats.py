"""Running totals of what the runner has done. Hosts report them."""

from collections import defaultdict

from .job import Job


class Stats:
    def __init__(self) -> None:
        self.batches = 0
        self.calls = 0
        self.retries = 0
        self.rows = 0
        self.real_elements = 0.0
        self.padding_elements = 0.0
        self.stage_seconds: dict[str, float] = defaultdict(float)
        self.started: dict[int, int] = defaultdict(int)  # requests, by level
        self.wait_seconds: dict[int, float] = defaultdict(float)  # by level
        self.refusals: dict[str, int] = defaultdict(int)  # by error code

    def note_waits(self, jobs: list[Job], now: float) -> None:
        """For requests whose first call begins now."""
        for level in {job.level for job in jobs}:
            arrivals = [job.arrived for job in jobs if job.level == level]
            self.started[level] += len(arrivals)
            self.wait_seconds[level] += now * len(arrivals) - sum(arrivals)
