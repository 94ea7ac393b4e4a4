"""Checks that a request gets the same answer in a batch as alone, and if not, finds out why."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._spec.declarations import Input
from .._spec.dtypes import BYTES, DTYPES, dtype_of
from .._tools.samples import generate, read_samples
from ..client import InferenceError
from ..client._arrays import to_requests
from ..hosts._triton.batcher import Batcher
from ._local import LocalModel, Request

Sample = Mapping[str, Any] | Request

_LENGTHS = (5, 12, 9, 31, 20, 7)
_SCALES = (1, 8, 64, 512)  # audio and images have a least size
_TOLERANCES = {"FP16": 1e-2, "BF16": 5e-2}
_PADS = (0, 1, -1, 2, 3, -100, 255, float("-inf"), float("inf"))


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
        tolerance: For floats, as a share of the output's largest value. The default is 1e-4, or
            1e-2 for FP16 and 5e-2 for BF16. Other types must be equal.

    Raises AssertionError, naming the output, the difference and its likely cause.
    """
    with contextlib.ExitStack() as stack:
        local = model if isinstance(model, LocalModel) else stack.enter_context(LocalModel(model))
        if isinstance(samples, str | os.PathLike):
            samples = read_samples(Path(samples), local._config)
        _Comparison(local, tolerance).run(samples)


class _Comparison:
    def __init__(self, model: LocalModel, tolerance: float | None) -> None:
        self._model = model
        self._tolerance = tolerance
        self._batcher = _find_batcher(model)
        self._padded = False
        self._inputs = self._batcher._runner.signature.inputs if self._batcher else {}

    def run(self, given: Sequence[Sample] | None) -> None:
        if given is not None and len(given) < 2:
            raise ValueError(f"got {len(given)} samples, expected two or more")
        samples, alone = self._answered(given)
        problem = self._batched(samples, alone, {}) or self._mixed(samples, alone)
        if problem:
            raise AssertionError(f"{problem}.\nLikely cause: {self._cause(samples, alone)}.")
        config = self._model._config
        ragged = any(tensor.ragged and -1 in tensor.dims for tensor in config.inputs.values())
        packed = any(each.packed for each in self._inputs.values())
        if self._batcher and ragged and config.max_batch_size and not (self._padded or packed):
            warnings.warn(
                "no sample was padded, so padding is untested. That takes samples of different "
                "lengths, and a config that lets them share a batch",
                stacklevel=3,
            )

    def _answered(self, given: Sequence[Sample] | None) -> tuple[Sequence[Sample], list[Any]]:
        config = self._model._config
        axes = max((tensor.wire_dims.count(-1) for tensor in config.inputs.values()), default=0)
        scales = [scale for scale in _SCALES if (max(_LENGTHS) * scale) ** axes < 5e6]
        failures = []
        for scale in scales if given is None and axes else [1]:
            lengths = [length * scale for length in _LENGTHS]
            samples = given or generate(config, lengths, self._inputs)
            alone = [self._model.execute([sample])[0] for sample in samples]
            failures += [(i, r) for i, r in enumerate(alone) if isinstance(r, InferenceError)]
            if sum(isinstance(result, dict) for result in alone) >= (2 if given else len(alone)):
                return samples, alone
        index, failure = failures[-1]  # of the longest input, which is the least likely too short
        advice = ". The input was generated; give samples of your own"
        if given or failure.message.startswith("output "):
            advice = ""
        raise AssertionError(f"sample {index} fails even alone: {failure}{advice}")

    def _batched(
        self, samples: Sequence[Sample], alone: list[Any], changed: Mapping[str, Input]
    ) -> str | None:
        with self._batcher._in_one_call(changed) if self._batcher else contextlib.nullcontext():
            # In both orders, so that each sample meets others whatever max_batch_size is.
            for order in (range(len(samples)), range(len(samples))[::-1]):
                results = self._model.execute([samples[index] for index in order])
                if self._batcher and self._batcher._runner.stats.padding_elements:
                    self._padded = True
                for index, result in zip(order, results, strict=True):
                    if problem := self._difference(result, alone[index]):
                        return f"sample {index}: {problem}"
        return None

    def _difference(self, found: Any, expected: Any) -> str | None:
        if isinstance(found, InferenceError) or isinstance(expected, InferenceError):
            if getattr(found, "code", None) == getattr(expected, "code", None):
                return None
            said = [
                each if isinstance(each, Exception) else "an answer" for each in (found, expected)
            ]
            return "it gets {} in a batch, and {} alone".format(*said)
        for name, value in expected.items():
            pairs = (
                zip(found[name], value, strict=True)
                if isinstance(value, list)
                else [(found[name], value)]
            )
            for a, b in pairs:
                if a.shape != b.shape:
                    shapes = f"{list(a.shape)} in a batch, and {list(b.shape)} alone"
                    return f"output '{name}' has shape {shapes}"
                if problem := self._values(a, b):
                    return f"output '{name}' {problem}"
        return None

    def _values(self, found: Any, expected: Any) -> str | None:
        dtype = dtype_of(expected.dtype)
        if not dtype.is_float:
            wrong = int((found != expected).sum())
            return (
                f"differs in {wrong} of {found.size} values from its answer alone"
                if wrong
                else None
            )
        found, expected = found.astype(np.float64), expected.astype(np.float64)
        share = _TOLERANCES.get(dtype.name, 1e-4) if self._tolerance is None else self._tolerance
        allowed = share * np.abs(expected[np.isfinite(expected)]).max(initial=0)
        wrong = ~np.isclose(found, expected, rtol=0, atol=allowed, equal_nan=True)
        if not np.any(wrong):
            return None
        most = np.abs(found[wrong] - expected[wrong]).max()
        return f"differs by up to {most:.3g} from its answer alone, where {allowed:.3g} is allowed"

    def _cause(self, samples: Sequence[Sample], alone: list[Any]) -> str:
        again = (self._model.execute([sample])[0] for sample in samples)
        if any(map(self._difference, again, alone)):
            return "the model's answers vary by themselves. Call .eval(), and keep no state"
        if self._mixed(samples, alone):
            return "rows affect each other with no padding at all, as in a reduction over axis 0"
        for name, declared, fix in self._alternatives():
            with contextlib.suppress(ValueError):  # the type cannot hold that pad value
                if not self._batched(samples, alone, {name: declared}):
                    return f"{fix} for input '{name}', the answers agree"
        masks = [
            each.mask or each.lengths for each in self._inputs.values() if each.mask or each.lengths
        ]
        cause = 'no mask, so the model reads padding as data. Add tb.Input(mask="mask") and use it'
        if masks:
            cause = (
                "an ignored mask. Some step of predict, such as pooling or a normalisation over "
                f"time, does not use '{masks[0]}'"
            )
        return f"{cause}. If the model cannot be padded, remove allow_ragged_batch from its config"

    def _mixed(self, samples: Sequence[Sample], alone: list[Any]) -> str | None:
        """Runs each sample beside another request of its own shape, which needs no padding."""
        for index, sample in enumerate(samples):
            request = sample if isinstance(sample, Request) else Request(sample)
            arrays = to_requests(request.inputs, self._model._config)[0][0]
            other = {k: np.resize(v.ravel()[-1:], v.shape) for k, v in arrays.items()}
            with self._batcher._in_one_call({}) if self._batcher else contextlib.nullcontext():
                found = self._model.execute([dataclasses.replace(request, inputs=other), request])
            if problem := self._difference(found[1], alone[index]):
                return f"sample {index}: {problem}"
        return None

    def _alternatives(self) -> Iterator[tuple[str, Input, str]]:
        if not self._batcher:
            return
        tensors = self._model._config.inputs
        ragged = [name for name, tensor in tensors.items() if -1 in tensor.dims]
        for name in dict.fromkeys([*self._inputs, *ragged]):
            declared = self._inputs.get(name, Input())
            if declared.packed:
                continue
            side: Any = "left" if declared.side == "right" else "right"
            yield (
                name,
                dataclasses.replace(declared, side=side),
                f'the wrong side. With side="{side}"',
            )
            dtype = (
                tensors[name].dtype if name in tensors and not declared.decode else DTYPES["FP32"]
            )
            for pad in _PADS if dtype is not BYTES else ():
                if pad != declared.pad:
                    yield (
                        name,
                        dataclasses.replace(declared, pad=pad),
                        f"a wrong pad value. With pad={pad}",
                    )


def _find_batcher(model: LocalModel) -> Batcher | None:
    return next((each for each in vars(model.model).values() if isinstance(each, Batcher)), None)
