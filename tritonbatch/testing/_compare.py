"""Checks that a request gets the same answer in a batch as alone: chooses what to try."""

import contextlib
import math
import os
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._spec.dtypes import dtype_of
from .._tensors.difference import Tolerance
from ..client._arrays import parts_of
from ._local import LocalModel
from ._samples import generate, read_samples
from ._trial import Sample, Trial
from ._variant import find_instance

_LENGTHS = (5, 12, 9, 31, 20, 7)
# Audio and images have a least size. Attention needs memory for the square of a length, so these
# sizes stop where that is still harmless.
_LEAST_SIZES = (40, 320, 2560)
_MOST_ELEMENTS = 1e6  # On the variable axes of a generated row.
_REFUSALS = ("INVALID_ARG", "CANCELLED")
_ADVICE = "The input was generated. If it is at fault, give samples of your own"


class SamplesNeeded(AssertionError):
    """The model seems to work, but not on generated input."""


def assert_batched_equals_alone(
    model: LocalModel | str | os.PathLike[str],
    samples: Sequence[Sample] | str | os.PathLike[str] | None = None,
    *,
    tolerance: float | None = None,
) -> None:
    """Runs each sample alone, then all of them padded into one call, and compares the answers.

    Args:
        model: A `LocalModel`, or a model's folder.
        samples: Two or more requests of different lengths, or a file of them as `tritonbatch
            check` takes. The default is generated input.
        tolerance: For floats, also those in a text, as a share of the output's largest ordinary
            value. The default is 1e-4, or 1e-2 if the model computes in FP16 and 5e-2 in BF16.

    Raises AssertionError, naming the output, the difference and its likely cause. Warns of
    whatever the samples left untested.
    """
    with contextlib.ExitStack() as stack:
        local = model if isinstance(model, LocalModel) else stack.enter_context(LocalModel(model))
        if isinstance(samples, str | os.PathLike):
            samples = read_samples(Path(samples), local._config)
        comparison = Comparison(local, tolerance)
        if samples is None:
            comparison.on_generated()
        else:
            comparison.on_samples(samples)
    for gap in comparison.gaps:
        warnings.warn(gap, stacklevel=2)


class Comparison:
    """Its methods raise AssertionError, or else say in words what they have compared.

    Attributes:
        gaps: What was left untested.
        trial: The main samples, once they have been compared.
        was_interrupted: Whether the model could be paused, and so was.
    """

    def __init__(
        self,
        model: LocalModel,
        tolerance: float | None,
        report: Callable[[str], None] | None = None,
    ) -> None:
        """`report` hears at once of a failure that longer input might still cure."""
        if tolerance is not None and not 0 <= tolerance < math.inf:
            raise ValueError(f"the tolerance is {tolerance}, expected a share from 0 up")
        self._model = model
        self._tolerance = tolerance
        self._report = report
        instance = find_instance(model)
        self._inputs = instance.engine.signature.inputs if instance else {}
        self._axes = [tensor.wire_dims.count(-1) for tensor in model._config.inputs.values()]
        self.gaps: list[str] = []

    def on_samples(self, samples: Sequence[Sample]) -> str:
        if len(samples) < 2:
            raise ValueError(f"got {len(samples)} samples, expected two or more")
        trial = Trial(self._model, samples, self._tolerance)
        if fault := _fault_in(trial):
            raise AssertionError(fault)
        self._compare(trial, must_pad=True)
        return f"{len(trial.answers)} samples"

    def on_generated(self, lengths: Sequence[int] | None = None) -> str:
        sizes = lengths or _LENGTHS
        trial = self._generated(sizes)
        if first := _fault_in(trial):
            faults = [first]
            if longer := None if lengths else self._longer_lengths(faults):
                sizes, trial = longer, self._generated(longer)
            if last := _fault_in(trial):
                if sum(map(bool, self._axes)) > 1 and self._generated([1]).answers:
                    raise SamplesNeeded(
                        "the answers were not compared, since that needs a samples file. The model "
                        "answers if each variable axis has size 1, so some input may hold a single "
                        f"setting. On generated input, {first}"
                    )
                # The first input may be too short for the model, and the last too long.
                faults = [first, last if longer else faults[-1]]
                text = "\nWith much longer input, ".join(dict.fromkeys(faults))
                raise AssertionError(text if trial.wrong_outputs else f"{text}\n{_ADVICE}")
        # If a hook makes rows of one shape from all these sizes, it has nothing to pad.
        self._compare(trial, must_pad=self._model._config.has_ragged_input or lengths is not None)

        # Further input that the config allows, though the model may not.
        if any(tensor.optional for tensor in self._model._config.inputs.values()):
            self._also("with the optional inputs", self._generated(sizes, optional=True))
        if max(self._axes, default=0) > 1:
            trial = self._generated(sizes, uneven="axes")
            self._also("with another size on each variable axis", trial, may_fail=True)
        if sum(map(bool, self._axes)) > 1:
            trial = self._generated(sizes, optional=True, uneven="inputs")
            try:
                self._also("with inputs of different lengths", trial, may_fail=True)
            except AssertionError as error:
                self.gaps.append(f"{error}\nIf they must be equal, give them the same lengths=")
        return "generated input"

    def _generated(self, sizes: Sequence[int], **kind: Any) -> Trial:
        samples = generate(self._model._config, sizes, self._inputs, brief=True, **kind)
        return Trial(self._model, samples, self._tolerance)

    def _longer_lengths(self, faults: list[str]) -> list[int] | None:
        """Lengths that the model accepts, if it only needs longer input. Adds to `faults`."""
        axes = max(self._axes, default=0)
        sizes = [least for least in _LEAST_SIZES if 1 < least**axes < _MOST_ELEMENTS]
        if sizes and self._report:
            self._report(faults[0])
        for least in sizes:
            probe = self._generated([least])
            if probe.answers:
                return [least + least * (length - min(_LENGTHS)) // 26 for length in _LENGTHS]
            faults.append(f"sample 0 fails even alone: {probe.failures[0]}")
        return None

    def _compare(self, trial: Trial, must_pad: bool) -> None:
        trial.compare()
        self.trial, self.was_interrupted = trial, trial.compare_interrupted()
        for number, failure in trial.failures.items():
            self.gaps.append(f"sample {number} is refused, and so left out: {failure}")
        if must_pad and trial.ragged and not trial.padded:
            self.gaps.append(
                "no sample was padded, so padding is untested. That takes samples of different "
                "lengths, and a config that lets them share a batch"
            )
        for name in sorted(trial.tolerance.noise.keys() & self._model._config.outputs.keys()):
            self.gaps.append(
                f"output '{name}' varies by itself, so a smaller error cannot be seen. Unless the "
                "model is meant to sample, call .eval(), and keep no state"
            )
        first, *others = trial.answers.values()
        if first and not any(Tolerance(0).difference(each, first) for each in others):
            self.gaps.append(
                "every sample gets the same answer, so the samples show nothing. Give real ones "
                "whose answers differ"
            )
        for name in self._model._config.outputs:
            answers = (each[name] for each in trial.answers.values() if name in each)
            parts = [part for each in answers for part in parts_of(each) if part.size]
            floats = parts and dtype_of(parts[0].dtype).is_float
            if floats and not any(np.isfinite(part.astype(np.float64)).any() for part in parts):
                self.gaps.append(f"output '{name}' has no finite value, so it is untested")

    def _also(self, kind: str, trial: Trial, may_fail: bool = False) -> None:
        for number, failure in trial.failures.items():
            if number in trial.wrong_outputs or not (may_fail or failure.code in _REFUSALS):
                self.gaps.append(f"{kind}, a sample fails even alone: {failure}\n{_ADVICE}")
                break
        try:
            trial.compare()
        except AssertionError as error:
            raise AssertionError(f"{kind}, {error}") from None


def _fault_in(trial: Trial) -> str | None:
    """Why the samples do not make a test: the model fails on one, or refuses nearly all."""
    for number, failure in trial.failures.items():
        if failure.__cause__:
            raise failure.__cause__
        if failure.code not in _REFUSALS or len(trial.answers) < 2:
            return f"sample {number} fails even alone: {failure}"
    return None
