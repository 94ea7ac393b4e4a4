"""Checks that `preprocess`, or an author's decoder, makes the same of a request in any company.

A tokenizer that pads to its longest text does not. Such a hook then gets one request at a time,
which costs `predict` none of its batching.
"""

from collections.abc import Callable
from typing import Any

from .._schedule.records import Request, Rows, requests_of
from .._schedule.spot_checks import SpotChecks
from .._tensors.arrays import size_of
from .._tensors.difference import Tolerance
from .isolation import Isolator
from .records import Log, Outcome, Prepared


class HookCheck:
    def __init__(
        self, name: str, work: Callable[[list[Rows]], list[Outcome]], isolator: Isolator, log: Log
    ) -> None:
        self._name, self._work, self._isolator, self._log = name, work, isolator, log
        self._spot_checks, self._tolerance = SpotChecks(), Tolerance()
        self._mixes_requests = False

    def run(self, rows: list[Rows]) -> list[Outcome]:
        if not self._mixes_requests:
            outcomes = self._isolator.together(self._name, rows, self._work)
            if self._passes(rows, outcomes):
                return outcomes
            self._mixes_requests = True
            self._log.warning(
                f"{self._name} makes other rows of a request in a batch than alone, as a tokenizer "
                "does with padding=True. From now on it gets one request at a time"
            )
        return [each for request in requests_of(rows) for each in self._alone(request, rows)]

    def _alone(self, request: Request, rows: list[Rows]) -> list[Outcome]:
        own = [each for each in rows if each.request is request]
        return self._isolator.together(self._name, own, self._work)

    def _passes(self, rows: list[Rows], outcomes: list[Outcome]) -> bool:
        prepared = [each.rows for each in outcomes if isinstance(each, Prepared)]
        if len(requests_of(prepared)) < 2 or not self._isolator.max_retries:
            return True
        sizes = {each: size_of(each.inputs.values()) // each.count for each in reversed(prepared)}
        kind = (max(sizes.values()) - min(sizes.values())).bit_length() // 2
        if not self._spot_checks.is_due(kind):
            return True
        request = min(sizes, key=sizes.__getitem__).request
        together, alone = _made_of(request, outcomes), _made_of(request, self._alone(request, rows))
        if self._tolerance.difference(together, alone):
            self._tolerance.learn_noise(_made_of(request, self._alone(request, rows)), alone)
        self._spot_checks.count_pass(kind, is_convincing=True)
        return not self._tolerance.difference(together, alone)


def _made_of(request: Request, outcomes: list[Outcome]) -> dict[str, list[Any]]:
    prepared = (each for each in outcomes if isinstance(each, Prepared))
    columns: dict[str, list[Any]] = {}
    for rows in (rows for each in prepared for rows in each.made if rows.request is request):
        for name, value in (*rows.inputs.items(), ("its context", rows.context)):
            columns.setdefault(name, []).append(value)
    return columns
