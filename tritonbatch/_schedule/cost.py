"""Learns what a model call costs from the model's own timings."""

import itertools
import math
import threading
from collections import deque
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SIZES_KEPT = 48  # the most recently seen size classes
_SAMPLES_PER_SIZE = 5
_EAGER_SAMPLES = 40  # until then every sample brings a new fit
_REFIT_SECONDS = 0.25  # and later this much model time does, since a fit takes over a millisecond
_SETTLED_SAMPLES, _SETTLED_SECONDS = 200, 2.0  # and later still this much
_OUTLIER = math.log(2)
_CLEARLY_BETTER = 0.7  # A less likely fit is believed only with at most this share of the error.


class CallSize(NamedTuple):
    """The size of one call."""

    rows: float  # Filler rows count.
    elements: float  # Padding counts.
    real_elements: float
    budget_share: float = 0.0  # Of the tighter of max_elements and max_bytes.
    fits: bool = True  # Whether it is within those two and max_rows.


class Cost(NamedTuple):
    """The seconds that a call takes.

    Attributes:
        fixed: For each call.
        linear: For each element.
        quadratic: For each element times the elements in its row, as attention takes.
        crowding: For each element times the elements in the call, which outgrows the caches.
        padding_is_free: Whether only real elements count.
    """

    fixed: float
    linear: float
    quadratic: float = 0.0
    crowding: float = 0.0
    padding_is_free: bool = False

    def seconds(self, load: CallSize) -> float:
        paid = load.real_elements if self.padding_is_free else load.elements
        per_element = self.linear + paid * (self.quadratic / load.rows + self.crowding)
        return self.fixed + paid * per_element


class _Sample(NamedTuple):
    seconds: float
    rows: float
    elements: float
    real_elements: float


class CostModel:
    """Keeps a few recent timings for each size of call, so that one common size cannot crowd out
    the others, and fits a `Cost` to the typical timing of each.

    A decoding thread may bring a timing while another thread plans, so `cost` can change, even
    back to None, between two reads.
    """

    def __init__(self) -> None:
        self.calls = 0
        self.largest = 0.0  # The most padded elements in a call so far.
        self._samples: dict[tuple[int, int, bool], deque[_Sample]] = {}
        self._unfitted_seconds = 0.0
        self._cost: Cost | None = None
        self._fastest: _Sample | None = None
        self._lock = threading.Lock()

    def observe(self, load: CallSize, seconds: float) -> None:
        self.calls += 1
        if self.calls == 1 or seconds <= 0:  # The first call pays for lazy set-up.
            return
        self.largest = max(self.largest, load.elements)
        is_padded = load.elements > 1.5 * load.real_elements
        size = (int(load.rows).bit_length(), int(load.elements**2).bit_length(), is_padded)
        with self._lock:
            samples = self._samples.pop(size, None) or deque(maxlen=_SAMPLES_PER_SIZE)
            samples.append(_Sample(seconds, load.rows, load.elements, load.real_elements))
            self._samples[size] = samples
            if len(self._samples) > _SIZES_KEPT:
                del self._samples[next(iter(self._samples))]
            self._unfitted_seconds += math.inf if self.calls <= _EAGER_SAMPLES else seconds

    @property
    def cost(self) -> Cost | None:
        """None until calls of clearly different sizes have been timed."""
        settled = self._cost and self.calls > _SETTLED_SAMPLES
        if self._unfitted_seconds >= (_SETTLED_SECONDS if settled else _REFIT_SECONDS):
            with self._lock:
                self._unfitted_seconds = 0.0
                # Delays only ever add time, so of two samples the faster is believed.
                typical = [sorted(each)[(len(each) - 1) // 2] for each in self._samples.values()]
                self._fastest = min(typical)
                enough = sum(map(len, self._samples.values())) >= 4
                self._cost = self._best_fit(typical) if enough else None
        return self._cost

    def _best_fit(self, typical: list[_Sample]) -> Cost | None:
        seconds, rows, elements, real = np.array(typical).T
        padded = _fit(seconds, elements, elements / rows)
        free = _fit(seconds, real, real) if (real < elements).any() else None
        fits = [
            padded and Cost(*padded),
            free and Cost(free[0], free[1], crowding=free[2], padding_is_free=True),
        ]
        if not (fits[0] and fits[1]):
            return fits[0] or fits[1] or None
        # Only the timings can tell whether the model skips its padding, as `tb.unpadded` does.
        samples = [sample for each in self._samples.values() for sample in each]
        padded_error, free_error = (_error(each, samples) for each in fits if each)
        return fits[1] if free_error < _CLEARLY_BETTER * padded_error else fits[0]

    def seconds(self, load: CallSize) -> float | None:
        """The expected time of a call: rough before there is a fit, None before any timing."""
        if cost := self.cost:
            return cost.seconds(load)
        if self._fastest is None:
            return None
        return self._fastest.seconds * max(1.0, load.elements / max(self._fastest.elements, 1.0))

    def samples_below(self, elements: float) -> int:
        with self._lock:
            return sum(len(s) for s in self._samples.values() if s[-1].elements <= elements)


_Floats = NDArray[np.float64]


def _error(cost: Cost, samples: list[_Sample]) -> float:
    """The typical factor, as a logarithm, by which the cost misses the timings."""
    ratios = [cost.seconds(CallSize(*each[1:])) / each.seconds for each in samples]
    return float(np.minimum(np.abs(np.log(np.maximum(ratios, 1e-12))), _OUTLIER).mean())


def _fit(seconds: _Floats, elements: _Floats, growth: _Floats) -> tuple[float, float, float] | None:
    """The seconds for a call, for an element, and for an element times `growth`."""
    terms = np.stack([np.ones_like(elements), elements, elements * growth], axis=1)
    guess = _consensus(seconds, elements)
    for _ in range(2):
        kept = np.abs(np.log(np.maximum(guess, 1e-12) / seconds)) <= _OUTLIER
        if kept.sum() < 2 or elements[kept].max() < max(2 * elements[kept].min(), 1):
            return None
        # Dividing by the time makes the errors relative, so small calls count as much as large.
        relative = terms[kept] / seconds[kept, None]
        error, weights = _least_squares(relative, ([0, 1], [0], [1]))
        if kept.sum() >= 6:
            curved_error, curved = _least_squares(relative, ([0, 1, 2], [0, 2], [1, 2]))
            if curved_error < _CLEARLY_BETTER * error:
                weights = curved
        guess = terms @ weights
    fixed, linear, curved_weight = weights.tolist()
    return fixed, linear, curved_weight


def _consensus(seconds: _Floats, elements: _Floats) -> _Floats:
    """The times on the straight line, through two samples, that most samples agree with."""
    chosen = np.argsort(elements)[np.linspace(0, len(elements) - 1, 10).astype(int)]
    a, b = np.array(list(itertools.combinations_with_replacement(chosen, 2))).T
    slope = (seconds[b] - seconds[a]) / np.maximum(elements[b] - elements[a], 1)
    slope = np.clip(slope, 0, seconds[a] / np.maximum(elements[a], 1))
    lines: _Floats = seconds[a, None] + slope[:, None] * (elements - elements[a, None])
    ratio = np.log(seconds / np.maximum(lines, 1e-12))
    # A sample above the line may be a delay. One below it is harder to explain away.
    loss = np.where(ratio > 0, np.minimum(ratio, _OUTLIER), np.minimum(-ratio, 2 * _OUTLIER))
    best: _Floats = lines[loss.sum(axis=1).argmin()]
    return best


def _least_squares(terms: _Floats, choices: tuple[list[int], ...]) -> tuple[float, _Floats]:
    """Among the choices of columns, the non-negative weights that bring the rows closest to 1."""
    scale = np.maximum(terms.max(axis=0), 1e-300)
    best = (math.inf, np.zeros(3))
    for columns in choices:
        weights = np.zeros(3)
        scaled = (terms / scale)[:, columns]
        weights[columns] = np.linalg.lstsq(scaled, np.ones(len(terms)), rcond=None)[0]
        error = float(((terms @ (weights / scale) - 1) ** 2).sum())
        if weights.min() >= 0 and error < best[0]:
            best = (error, weights / scale)
    return best
