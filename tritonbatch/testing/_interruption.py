"""Pauses a model's call on purpose, and runs another request meanwhile, as the scheduler would."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .._schedule.pauses import running
from .._tensors.batch import Batch
from ._local import LocalModel, Request
from ._variant import in_one_call

_MOST_PAUSES = 8  # They are spread over the layers that a call passes.


class _Pauses:
    """Stands where the preemptive driver puts its own, and pauses at the chosen layers."""

    def __init__(self, model: LocalModel, other: Request, chosen: set[int]) -> None:
        self._model, self._other, self._chosen = model, other, chosen
        self.layers = 0
        self.is_paused = False
        self.answers: list[Any] = []

    def between_layers(self, is_reentrant: bool) -> None:
        if not is_reentrant:  # There, the scheduler itself sees whether a call leaves a trace.
            return
        if self.layers in self._chosen:
            self.is_paused = True
            with ThreadPoolExecutor(1) as thread:
                self.answers += thread.submit(self._model.execute, [self._other]).result()
            self.is_paused = False
        self.layers += 1


def interrupted(model: LocalModel, request: Request, other: Request) -> tuple[Any, list[Any]]:
    """The answer to `request`, and the answers that `other` got while that was paused. There are
    none of those if the model cannot be paused."""
    with _pausing(model, _Pauses(model, other, set())) as counting:
        (answer,) = model.execute([request])
    if not counting.layers:
        return answer, []
    chosen = {(counting.layers - 1) * n // (_MOST_PAUSES - 1) for n in range(_MOST_PAUSES)}
    with _pausing(model, _Pauses(model, other, chosen)) as pauses:
        (answer,) = model.execute([request])
    return answer, pauses.answers


@contextlib.contextmanager
def _pausing(model: LocalModel, pauses: _Pauses) -> Iterator[_Pauses]:
    def before_predict(_: Batch) -> None:
        running.pauses = None if pauses.is_paused else pauses

    with in_one_call(model, {}, before_predict):
        yield pauses
