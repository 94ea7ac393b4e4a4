"""Measures what a model's answers lose by the `dtype` that it gives to `tb.optimized`."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from .._networks.modes import modes, switched_on
from .._tensors.difference import Content
from ._local import LocalModel
from ._trial import Trial


@contextlib.contextmanager
def noting_dtypes() -> Iterator[list[str]]:
    """Yields a list that gets each `dtype` that a model asks for while it loads."""
    modes.dtypes = dtypes = list[str]()
    try:
        yield dtypes
    finally:
        modes.dtypes = None


def losses(trial: Trial, load: Callable[[], LocalModel]) -> Iterator[str]:
    """Loads the model again without that `dtype`. Yields a phrase for each output."""
    with switched_on("exact"), load() as exact:
        answers = Trial(exact, trial.requests, None).answers
    numbers = sorted(answers.keys() & trial.answers.keys())
    for name in answers[numbers[0]] if numbers else ():
        pairs = [
            (Content(trial.answers[n].get(name)), Content(answers[n].get(name))) for n in numbers
        ]
        alike = [
            (ours.floats, theirs.floats) for ours, theirs in pairs if ours.exact == theirs.exact
        ]
        phrases = []
        if len(alike) < len(pairs) or not any(len(ours) for ours, _ in alike):
            phrases.append(f"is the same in {len(alike)} of {len(pairs)} samples")
        if errors := [np.abs(ours - theirs).max() for ours, theirs in alike if len(ours)]:
            phrases.append(f"differs by up to {max(errors):.2g}")
        if cosines := [_cosine(*each) for each in alike if len(each[0]) > 1]:
            phrases.append(f"has a least cosine of {min(cosines):.5f}")
        yield f"'{name}' {', and '.join(phrases)}"


def _cosine(one: np.ndarray, other: np.ndarray) -> float:  # type: ignore[type-arg]
    return float(one @ other / max(float(np.linalg.norm(one) * np.linalg.norm(other)), 1e-300))
