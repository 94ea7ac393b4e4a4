"""Tells whether an answer in a batch is the answer alone, up to the model's own rounding."""

import itertools
import math
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._spec.dtypes import BF16
from .arrays import is_array, on_host

# How far each type's rounding may move a value, as a share of the output's largest value.
ROUNDING = {"float32": 1e-4, "tf32": 5e-3, "float16": 1e-2, "bfloat16": 5e-2}
_FEW_VALUES = 16  # So few values may all lie near zero by chance, and then tell no scale.
_MARKER, _MARKER_GAP = 5000, 30  # Models mask logits with -1e4 and beyond.
DIRECTIONS = ("up", "down", "from zero", "to zero")
_DECIMAL = re.compile(rb"-?\d+(?:\.\d+(?:[eE][-+]?\d+)?|[eE]-\d+)")

Answer = Mapping[str, Any]


class Difference(NamedTuple):
    """
    Attributes:
        text: A sentence that names the output. It may quote the answer.
        share: The error as a share of the output's scale. It is infinite where something other
            than floats differs, such as a label or a shape.
        directions: Which ways the floats have moved. Rounding moves them every way.
    """

    output: str
    text: str
    share: float
    directions: frozenset[str] = frozenset()


class Content:
    """An output of any form, divided into its floats and all that must be equal."""

    def __init__(self, value: Any) -> None:
        self.exact: list[Any] = []
        self.rounding = 0.0
        self._floats: list[Any] = []
        self._open: set[int] = (
            set()
        )  # The containers that are being read, which may hold themselves.
        self._add(value)
        self.floats: NDArray[np.float64] = np.concatenate([np.empty(0), *self._floats])

    def _add(self, value: Any) -> None:
        if is_array(value) or isinstance(value, np.generic | float):
            self._add_array(np.asarray(on_host(value)))
        elif isinstance(value, bytes | str):
            # A score that is printed in a text, as in JSON, rounds like any other.
            text = value if isinstance(value, bytes) else value.encode(errors="surrogatepass")
            self.exact.append(_DECIMAL.split(text))
            self._floats.append([float(each) for each in _DECIMAL.findall(text)])
        elif isinstance(value, Mapping | list | tuple) and id(value) not in self._open:
            self._open.add(id(value))
            self.exact.append(len(value))
            for item in value.items() if isinstance(value, Mapping) else value:
                self._add(item)
            self._open.remove(id(value))
        else:
            self.exact.append(value if isinstance(value, int | None) else type(value))

    def _add_array(self, array: NDArray[Any]) -> None:
        self.exact.append(array.shape)
        if array.dtype == object:
            self._add(list(array.flat))
        elif array.dtype.kind == "f" or array.dtype == BF16.storage:
            self.rounding = max(self.rounding, ROUNDING.get(array.dtype.name, 0.0))
            self._floats.append(array.astype(np.float64).ravel())
        else:
            self.exact.append(array.tobytes())

    def scale(self) -> float:
        """The largest size, but for markers far above the rest, which would excuse any error."""
        sizes = np.abs(self.floats[np.isfinite(self.floats)])
        ordinary = sizes[sizes < _MARKER].max(initial=0)
        is_apart = sizes[sizes >= _MARKER].min(initial=np.inf) > _MARKER_GAP * ordinary > 0
        return float(ordinary if is_apart else sizes.max(initial=0))

    def errors(self, other: "Content") -> NDArray[np.float64] | None:
        """How far each float is from the other's, or None if more than floats differ."""
        if self.exact != other.exact:
            return None
        is_same = (self.floats == other.floats) | (np.isnan(self.floats) & np.isnan(other.floats))
        with np.errstate(invalid="ignore", over="ignore"):
            errors = np.nan_to_num(np.abs(self.floats - other.floats), nan=sys.float_info.max)
        return np.where(is_same, 0.0, errors)


class Tolerance:
    """What one model's answers may differ by. It widens as the model shows how it rounds.

    Attributes:
        rounding: A share of an output's largest ordinary value.
        noise: For each output that varies by itself, the most that two equal runs have differed.
    """

    def __init__(self, stated: float | None = None) -> None:
        """A share that is `stated` takes the place of whatever the types would allow."""
        self.rounding = ROUNDING["float32"]
        self.noise: dict[str, float] = {}
        self._stated = stated
        self._directions: set[str] = set()
        self._usual_scales: dict[str, float] = {}

    def allow_rounding(self, share: float) -> None:
        self.rounding = max(self.rounding, min(share, ROUNDING["bfloat16"]))

    def allow_if_unbiased(self, difference: Difference) -> None:
        """Takes a difference that depends on the call's shape alone. Such differences are rounding
        once they have gone every way, which an added or a scaled term does not."""
        self._directions |= difference.directions
        if len(self._directions) == len(DIRECTIONS):
            self.allow_rounding(8 * difference.share)

    def learn_scales(self, answers: Iterable[Answer]) -> None:
        """Notes the usual size of each small output, such as a score."""
        scales: dict[str, list[float]] = {}
        for name, value in (item for answer in answers for item in answer.items()):
            if math.prod(getattr(value, "shape", ())) < _FEW_VALUES:
                scales.setdefault(name, []).append(Content(value).scale())
        self._usual_scales = {name: float(np.median(each)) for name, each in scales.items()}

    def learn_noise(self, one: Answer, other: Answer) -> None:
        """Takes the answers of two runs on the same input."""
        for name in one.keys() & other.keys():
            errors = Content(one[name]).errors(Content(other[name]))
            if noise := math.inf if errors is None else float(errors.max(initial=0)):
                self.noise[name] = max(self.noise.get(name, 0.0), noise)

    def difference(self, found: Answer, expected: Answer) -> Difference | None:
        """The greatest difference in floats or, if they agree, any other."""
        differences = [self._difference(name, found, each) for name, each in expected.items()]
        ranked = sorted(filter(None, differences), key=lambda d: (d.share == math.inf, -d.share))
        return ranked[0] if ranked else None

    def _difference(self, name: str, found: Answer, expected: Any) -> Difference | None:
        noise = self.noise.get(name, 0.0)
        if name not in found:
            return Difference(name, f"output '{name}' is missing in a batch", math.inf)
        if noise == math.inf:
            return None
        together, alone = Content(found[name]), Content(expected)
        if (errors := together.errors(alone)) is None:
            return Difference(name, f"output '{name}' {_in_words(found[name], expected)}", math.inf)
        rounding = max(self.rounding, alone.rounding) if self._stated is None else self._stated
        scale = alone.scale()
        if len(errors) < _FEW_VALUES:
            scale = max(scale, self._usual_scales.get(name, 0.0))
        scales = np.maximum(np.abs(np.nan_to_num(alone.floats, posinf=0, neginf=0)), scale)
        # Two runs may come close by chance, and the fewer their values, the more likely that is.
        allowed = rounding * scales + noise * (3 + 30 / max(len(errors), 1))
        if not (is_wrong := errors > allowed).any():
            return None
        worst = int(np.where(is_wrong, errors, 0).argmax())
        text = (
            f"output '{name}' differs by up to {errors[worst]:.3g} from its answer alone, "
            f"where {allowed[worst]:.3g} is allowed"
        )
        if getattr(expected, "dtype", None) == np.dtype(object):
            text += f". It holds {found[name].tolist()!r:.100} in a batch"
        error = float(errors[worst])
        ours, theirs = together.floats[is_wrong], alone.floats[is_wrong]
        moves = (ours > theirs, ours < theirs, abs(ours) > abs(theirs), abs(ours) < abs(theirs))
        directions = frozenset(itertools.compress(DIRECTIONS, map(np.any, moves)))
        return Difference(name, text, error / max(float(scales[worst]), error), directions)


def shows_errors(answer: Answer) -> bool:
    """Whether it holds floats that a small error would move. A label hides most errors."""
    floats = (Content(value).floats for value in answer.values())
    return any((each[np.isfinite(each)] % 1).any() for each in floats)


def _in_words(found: Any, expected: Any) -> str:
    if isinstance(found, list) or isinstance(expected, list):
        ours, theirs = (each if isinstance(each, list) else [each] for each in (found, expected))
        if len(ours) != len(theirs):
            return f"comes in {len(ours)} parts in a batch, and {len(theirs)} alone"
        pairs = zip(ours, theirs, strict=True)
        found, expected = next(
            ((a, b) for a, b in pairs if Content(a).exact != Content(b).exact), (None, None)
        )
    if not (is_array(found) and is_array(expected)):
        return "differs from its answer alone"
    found, expected = on_host(found), on_host(expected)
    if found.shape != expected.shape:
        return f"has shape {list(found.shape)} in a batch, and {list(expected.shape)} alone"
    if expected.dtype != object:
        return (
            f"differs in {(found != expected).sum()} of {found.size} values from its answer alone"
        )
    pairs = zip(found.flat, expected.flat, strict=True)
    a, b = next(((a, b) for a, b in pairs if Content(a).exact != Content(b).exact), (None, None))
    return f"holds {a!r:.100} in a batch, and {b!r:.100} alone"
