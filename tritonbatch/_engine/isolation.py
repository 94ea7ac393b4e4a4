"""Keeps one request's failure from costing the others their answers."""

import secrets
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from .._errors import (
    ConfigError,
    Failure,
    ForwardedError,
    OutputError,
    RequestError,
    RowError,
    text_of,
)
from .._schedule.cost import CallSize
from .._schedule.planner import Planner
from .._schedule.records import Request, Rows, requests_of
from .._spec.options import Options
from .._tensors.arrays import are_equal
from .._tensors.device import Device
from .._tensors.faults import is_out_of_memory
from .records import Log, Outcome, failures
from .stats import Stats

T = TypeVar("T")

FATAL = Failure("UNAVAILABLE", "fatal: the CUDA context is dead, and the model must be reloaded")


@dataclass(slots=True)
class _Search:
    """The state of one hunt for the cause of a failed call."""

    stage: str
    work: Callable[[list[Rows]], list[Outcome]]
    planner: Planner | None
    retries_left: int
    outcomes: list[Outcome]
    failed: set[Request]

    def fail(self, rows: list[Rows], failure: Failure) -> None:
        self.failed.update(requests_of(rows))
        self.outcomes += failures(requests_of(rows), *failure)


class Isolator:
    """Runs the author's code, and turns what it raises into errors for the requests at fault."""

    def __init__(self, options: Options, device: Device, log: Log, stats: Stats) -> None:
        self.max_retries = options.max_retries
        self.dead = False
        self._device = device
        self._log = log
        self._stats = stats

    def alone(self, stage: str, work: Callable[[], T]) -> T | Failure:
        """Runs code that serves one request."""
        try:
            return work()
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            return self._fatal(error) or self._explain(stage, error)

    def together(
        self,
        stage: str,
        rows: list[Rows],
        work: Callable[[list[Rows]], list[Outcome]],
        planner: Planner | None = None,
    ) -> list[Outcome]:
        """Runs code that serves many requests, and runs it on halves of them if it raises.

        The planner, if there is one, learns what size of call the model has memory for.
        """
        search = _Search(stage, work, planner, self.max_retries, [], set())
        self._attempt(search, rows)
        return search.outcomes

    def _attempt(self, search: _Search, rows: list[Rows]) -> bool:
        """Returns whether memory sufficed, in the end, for every row."""
        if self.dead:
            search.fail(rows, FATAL)
            return True
        try:
            search.outcomes += search.work(rows)
            return True
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            fatal, out_of_memory = self._fatal(error), is_out_of_memory(error)
            self._stats.out_of_memory += out_of_memory
            halves = _halve_rows(rows) if out_of_memory else _halve_requests(rows)
            if fatal or not halves or search.retries_left < 2 or not _worth_halving(error, rows):
                search.fail(rows, fatal or self._explain(search.stage, error, rows))
                if out_of_memory and halves and self.max_retries < 2:
                    self._lower_memory_limit(search, halves)  # No retry can put it to the test.
                return not out_of_memory
            if search.retries_left == self.max_retries and not isinstance(error, RequestError):
                self._log.warning(f"{search.stage} raised; trying halves\n{traceback.format_exc()}")
        # The exception is gone by now, and with it the memory that its frames held.
        search.retries_left -= 2
        sufficed = self._retry(search, halves)
        if out_of_memory and sufficed:
            self._lower_memory_limit(search, halves)
        return sufficed

    def _retry(self, search: _Search, halves: list[list[Rows]]) -> bool:
        sufficed = True
        for half in halves:
            live = [rows for rows in half if rows.request not in search.failed]
            if not live:
                continue
            # The first half may have shown that this one is too large, which needs no new proof.
            too_large = search.planner and not search.planner.has_memory(_size(search, live))
            if too_large and (quarters := _halve_rows(live)):
                sufficed &= self._retry(search, quarters)
            else:
                self._stats.retries += 1
                sufficed &= self._attempt(search, live)
        return sufficed

    def _lower_memory_limit(self, search: _Search, halves: list[list[Rows]]) -> None:
        if search.planner:
            worked = max(_size(search, half).elements for half in halves)
            failed = _size(search, halves[0] + halves[1]).elements
            if search.planner.memory.lower(worked, failed):
                self._log.warning(
                    f"a call of {failed:.0f} elements ran out of memory. Calls now hold at most "
                    f"{worked:.0f}, and will grow again step by step"
                )

    def _fatal(self, error: BaseException) -> Failure | None:
        """If the error has killed the CUDA context, logs it and gives this call's failure."""
        if isinstance(error, RequestError | ForwardedError) or not self._device.is_lost(error):
            return None
        self.dead = self._device.abandon()
        self._log.error(f"{FATAL.message}\n{traceback.format_exc()}")
        # Clients repeat what is UNAVAILABLE, and this call would kill the next replica too.
        return Failure("INTERNAL", FATAL.message)

    def _explain(self, stage: str, error: BaseException, rows: list[Rows] | None = None) -> Failure:
        """What a client may read. An exception's text may hold paths, or another client's data."""
        alone = rows is None or len(requests_of(rows)) == 1
        if alone and isinstance(error, RequestError):
            return Failure("INVALID_ARG", text_of(error))
        if alone and isinstance(error, ForwardedError) and error.code == "INVALID_ARG":
            return Failure(error.code, f"model '{error.model}' refused the input: {error}")
        mark = secrets.token_hex(4)
        self._log.error(f"error {mark}: {stage} failed\n{traceback.format_exc()}")
        # The text of a wrong output names shapes, which would tell of a longer neighbour.
        if isinstance(error, OutputError | ConfigError) and (alone or _of_one_size(rows or [])):
            return Failure("INTERNAL", str(error), is_wrong_output=True)
        code, what = "INTERNAL", f"{stage} raised {type(error).__name__}"
        if isinstance(error, ForwardedError):
            what = f"model '{error.model}' answered {error.code}"
            code = code if error.code == "INVALID_ARG" else error.code
        elif is_out_of_memory(error):
            what = f"{stage} ran out of memory"
        shared = "" if alone else " on a batch that held this request"
        return Failure(code, f"{what}{shared}; see error {mark} in the server's log")


def _size(search: _Search, rows: list[Rows]) -> CallSize:
    assert search.planner
    return search.planner.size(rows, rows[0].group.layout.geometry)


def _of_one_size(rows: list[Rows]) -> bool:
    return all(each.size == rows[0].size for each in rows)


def _worth_halving(error: BaseException, rows: list[Rows]) -> bool:
    """Whether one request may be the cause. If not, halving would only hide the model's fault."""
    if isinstance(error, ForwardedError):
        return error.code in ("INVALID_ARG", "INTERNAL", "UNKNOWN")
    if isinstance(error, RowError):
        if any(each.slot for each in rows):
            return True  # Equal requests may have different state.
        first = rows[0].request
        return not all(
            each.wanted == first.wanted and are_equal(each.inputs, first.inputs)
            for each in requests_of(rows)
        )
    return not isinstance(error, OutputError | ConfigError) or not _of_one_size(rows)


def _halve_requests(rows: list[Rows]) -> list[list[Rows]]:
    requests = requests_of(rows)
    first = set(requests[: len(requests) // 2])
    halves = [[each for each in rows if (each.request in first) == side] for side in (True, False)]
    return halves if first else []


def _halve_rows(rows: list[Rows]) -> list[list[Rows]]:
    room = sum(each.count for each in rows) // 2
    first, second = [], []
    for each in sorted(rows, key=lambda each: each.size):
        taken = min(each.count, room)
        room -= taken
        if taken:
            first.append(each.cut(0, taken))
        if taken < each.count:
            second.append(each.cut(taken, each.count))
    return [first, second] if first else []
