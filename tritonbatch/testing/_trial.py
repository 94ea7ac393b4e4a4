"""Runs samples together in several ways, to find a wrong answer and its likely cause."""

import contextlib
import dataclasses
import itertools
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._engine.stats import Stats
from .._spec.declarations import Input
from .._spec.dtypes import BYTES
from .._spec.fields import InputField
from .._tensors.batch import Batch
from .._tensors.difference import Tolerance
from ..client import InferenceError
from ..client._arrays import parts_of, to_requests
from ._interruption import interrupted
from ._local import LocalModel, Request
from ._lookups import unbounded_ids
from ._sequences import as_sequences
from ._variant import find_instance, in_one_call, stagger

Sample = Mapping[str, Any] | Request

_NOTABLE_PADDING = 0.05
_REPEATS = 4
_ONE_STEP = (
    "predict takes all rows to be at one step. Read each row's step from its own state or lengths, "
    "not from row 0 or from a padded shape"
)
_PADS = (0, 1, -1, 2, 3, -100, 255, float("-inf"), float("inf"))


class _Problem(NamedTuple):
    text: str
    is_error: bool  # rather than a wrong answer


def _shapes(answer: Any) -> Any:
    if isinstance(answer, dict):
        return {name: [part.shape for part in parts_of(each)] for name, each in answer.items()}
    return None


class Trial:
    """Some samples, and the answer that each gets alone.

    Attributes:
        answers: By the sample's number, for those that get one.
        failures: Likewise, for the others.
        wrong_outputs: The numbers of those that failed on what the model returned.
        ragged: The inputs that the model saw and that may be padded, after decoders and hooks.
        padded: Whether any of them was.
        tolerance: What the answers may differ by, as far as the model has shown it.
    """

    def __init__(
        self, model: LocalModel, samples: Sequence[Sample], tolerance: float | None
    ) -> None:
        self._model = model
        self._instance = find_instance(model)
        self.requests = [each if isinstance(each, Request) else Request(each) for each in samples]
        self.tolerance, self._has_ties = Tolerance(tolerance), False
        self.wrong_outputs: set[int] = set()
        alone = {}
        stats = self._instance.engine.stats if self._instance else Stats()
        for number, request in enumerate(self.requests):
            before = stats.wrong_outputs
            alone[number] = self._alone(request)
            if stats.wrong_outputs > before:
                self.wrong_outputs.add(number)
        self.answers = {n: each for n, each in alone.items() if isinstance(each, dict)}
        self.failures = {n: each for n, each in alone.items() if isinstance(each, InferenceError)}
        self.ragged: dict[str, InputField] = {}
        self.padded = False

    def compare(self) -> None:
        self.tolerance.learn_scales(self.answers.values())
        finding = self._check_as_when_serving()
        if self._all_together({}):
            self._learn_noise()
        if problem := self._all_together({}) or self._each_with_a_twin():
            raise AssertionError(f"{problem.text}.\nLikely cause: {self._cause(problem)}.")
        if finding:
            raise AssertionError(f"these samples happen to get their answers, but {finding}.")
        if self._instance and self._instance.engine.signature.options.allowed_lengths:
            self._compare_with_no_padding()
        if self._takes_steps() and not self._model._config.sequences:
            self._compare_at_different_steps()

    def _check_as_when_serving(self) -> str:
        """Has the engine check every sample, and takes over what it learns of the model's rounding.
        Returns its finding, which may be about scores that no answer shows."""
        if not self._instance:
            return ""
        with in_one_call(self._model, {}, self._watch, max_retries="1") as engine:
            check = engine.lone_check
            check.tolerance, check.doubted_entries = self.tolerance, math.inf
            self._execute([self.requests[number] for number in self.answers])
        self._has_ties = check.has_met_a_tie and not check.finding
        return check.finding

    def _learn_noise(self) -> None:
        # The scheduler may cut one request's rows in another way each time, and here it cannot.
        for number in self.answers:
            runs = [self._in_one_call([self.requests[number]], {})[0] for _ in range(_REPEATS)]
            for one, other in itertools.pairwise(each for each in runs if isinstance(each, dict)):
                self.tolerance.learn_noise(one, other)

    def _takes_steps(self) -> bool:
        return bool(self._instance and self._instance.engine.steps)

    def _compare_at_different_steps(self) -> None:
        for order in (list(self.answers), list(self.answers)[::-1]):
            with in_one_call(self._model, {}, self._watch):
                stagger(self._model)
                self._model._whole_lists = True
                results = self._execute([self.requests[number] for number in order])
            if problem := next(filter(None, map(self._judge, order, results)), None):
                found = f"when rows start at different times, {problem.text}"
                raise AssertionError(f"{found}.\nLikely cause: {_ONE_STEP}.")

    def compare_interrupted(self) -> bool:
        """Returns whether the model can be paused at all."""
        if not self._instance or len(self.answers) < 2 or self._model._config.sequences:
            return False
        outer, inner = min(self.answers), max(self.answers)
        answer, others = interrupted(self._model, self.requests[outer], self.requests[inner])
        problems = [self._judge(outer, answer), *(self._judge(inner, each) for each in others)]
        if others and (problem := next(filter(None, problems), None)):
            raise AssertionError(
                f"when a call is paused for another, {problem.text}.\nLikely cause: predict or the "
                "network keeps a value of the call on self. Keep it in a local variable, or "
                "remove tb.interruptible."
            )
        return bool(others)

    def unbounded_ids(self) -> dict[str, int]:
        return dict(unbounded_ids(self._model, self.requests[min(self.answers)]))

    def padding_to_skip(self) -> tuple[str, float] | None:
        """A Hugging Face network that `tb.unpadded` would suit, and the share of its work on
        these samples that is padding."""
        modeling = sys.modules.get("transformers.modeling_utils")
        if not (self._instance and modeling) or self._takes_steps():
            return None
        from .._networks.unpad.unpadded import could_be_unpadded, first_called

        with in_one_call(self._model, {}, self._watch) as engine:
            stats = engine.stats
            requests = [self.requests[number] for number in self.answers]
            net = first_called(modeling.PreTrainedModel, lambda: self._execute(requests))
        if net is None or not stats.padding_elements or not could_be_unpadded(net):
            return None
        elements = stats.padding_elements + stats.real_elements
        share = stats.padding_elements / elements
        return (type(net).__name__, share) if share >= _NOTABLE_PADDING else None

    def _compare_with_no_padding(self) -> None:
        """With `allowed_lengths` a request is padded even alone, so that answer proves nothing."""
        masked = {
            name: dataclasses.replace(field.declared, pad=not field.declared.pad)
            for name, field in self.ragged.items()
            if (field.declared.mask or field.declared.lengths) and field.dtype is not BYTES
        }
        # A model of fixed shapes needs the padding. Its answers must then ignore the pad value.
        for changed, settings in (({}, {"allowed_lengths": ""}), (masked, {})):
            if not (changed or settings):
                break
            with in_one_call(self._model, changed, self._watch, **settings):
                found = {number: self._alone(self.requests[number]) for number in self.answers}
            if all(_shapes(found[n]) == _shapes(answer) for n, answer in self.answers.items()):
                if problem := next(filter(None, map(self._judge, found, found.values())), None):
                    raise AssertionError(
                        f"{problem.text}, once it is padded to allowed_lengths.\n"
                        f"Likely cause: {self._misread_padding()}."
                    )
                return
        self.padded = False

    def _execute(self, requests: list[Request]) -> list[Any]:
        if self._model._config.sequences:
            return as_sequences(self._model, requests, self.requests[-1])
        return self._model.execute(requests)

    def _alone(self, request: Request) -> dict[str, Any] | InferenceError:
        try:
            answer: dict[str, Any] | InferenceError = self._execute([request])[0]
            return answer
        except Exception as error:  # a hand-written execute may raise, which Triton reports so
            failure = InferenceError("INTERNAL", f"{type(error).__name__}: {error}")
            failure.__cause__ = error
            return failure

    def _in_one_call(self, requests: list[Request], changed: Mapping[str, Input]) -> list[Any]:
        if not self._instance:
            return self._execute(requests)
        with in_one_call(self._model, changed, self._watch) as engine:
            results = self._execute(requests)
        self.padded |= engine.stats.padding_elements > 0
        return results

    def _watch(self, batch: Batch) -> None:
        for field in (
            batch._layout.fields
            if self._instance and self._instance.engine.signature.batched
            else ()
        ):
            if field.axes and field.ragged and not field.declared.packed:
                self.ragged.setdefault(field.name, field)

    def _judge(self, number: int, found: Any) -> _Problem | None:
        if isinstance(found, InferenceError):
            text = f"sample {number}: it gets an answer alone, but in a batch {found}"
            return _Problem(text, is_error=True)
        difference = self.tolerance.difference(found, self.answers[number])
        if not difference or (self._has_ties and difference.share == math.inf):
            return None
        return _Problem(f"sample {number}: {difference.text}", is_error=False)

    def _all_together(self, changed: Mapping[str, Input]) -> _Problem | None:
        # In both orders, so that each sample meets others whatever max_batch_size is.
        for order in (list(self.answers), list(self.answers)[::-1]):
            results = self._in_one_call([self.requests[number] for number in order], changed)
            if problem := next(filter(None, map(self._judge, order, results)), None):
                return problem
        return None

    def _each_with_a_twin(self) -> _Problem | None:
        """Runs each sample beside another request of its own shape, which needs no padding."""
        for number in self.answers:
            request = self.requests[number]
            arrays = to_requests(request.inputs, self._model._config)[0][0]
            flat = {name: np.resize(each.ravel()[-1:], each.shape) for name, each in arrays.items()}
            twin = dataclasses.replace(request, inputs=flat)
            if isinstance(self._alone(twin), InferenceError):
                twin = request
            if problem := self._judge(number, self._in_one_call([twin, request], {})[1]):
                return problem
        return None

    def _cause(self, problem: _Problem) -> str:
        if unpadded := self._each_with_a_twin():
            if unpadded.is_error:
                return "the model expects a single row, as .item() or an `if` on a tensor does"
            mixed = "rows affect each other with no padding at all, as in a reduction over axis 0"
            return f"{mixed}, or {_ONE_STEP}" if self._takes_steps() else mixed
        for name, declared, fix in self._alternatives():
            with contextlib.suppress(ValueError):  # the type cannot hold that pad value
                if not self._all_together({name: declared}):
                    return f"{fix} for input '{name}', the answers agree"
        if problem.is_error:
            return "the model fails on padded rows, as it would on a pad id outside its vocabulary"
        return f"{self._misread_padding()}. If the model cannot be padded, {self._way_out()}"

    def _alternatives(self) -> Iterator[tuple[str, Input, str]]:
        declarations = self._instance.engine.signature.inputs if self._instance else {}
        sent = self._instance and self._instance.engine.signature
        for name, field in list(self.ragged.items()):
            made = sent and name not in sent.config.inputs and not sent.makes_inputs
            if made or (sent and name in sent.step_keys):
                continue  # It is state, or a decoder made it, so it has no declaration to change.
            declared = declarations.get(name, Input())
            side: Any = "left" if declared.side == "right" else "right"
            fix = f'the wrong side. With side="{side}"'
            yield name, dataclasses.replace(declared, side=side), fix
            for pad in _PADS if field.dtype is not BYTES else ():
                if pad != declared.pad:
                    fix = f"a wrong pad value. With pad={pad}"
                    yield name, dataclasses.replace(declared, pad=pad), fix

    def _misread_padding(self) -> str:
        declared = [field.declared for field in self.ragged.values()]
        masks = [name for each in declared if (name := each.mask or each.lengths or each.trim)]
        if not masks:
            return (
                'no mask, so the model reads padding as data. Add tb.Input(mask="mask") and use it'
            )
        cause = (
            "an ignored mask. Some step of predict, such as pooling or a normalisation over "
            f"time, does not use '{masks[0]}'"
        )
        bare = [n for n, f in self.ragged.items() if not (f.declared.mask or f.declared.lengths)]
        if bare:
            cause += f", or reads the padding of input '{bare[0]}', which has none"
        if any(len(field.axes) > 1 for field in self.ragged.values()):
            cause += ". Convolutions also read across the edge of an image, whatever the mask says"
        if any(each.side == "left" for each in declared):
            cause += '. With side="left", positions must follow the mask too, as position_ids do'
        return cause

    def _way_out(self) -> str:
        never = " and ".join(f'"{name}": tb.Input(ragged=False)' for name in self.ragged)
        if self._model._config.has_ragged_input:
            return f"remove allow_ragged_batch from its config, or declare {never}"
        return f"declare {never}, so that only rows of equal shape share a call"
