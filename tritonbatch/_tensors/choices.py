"""Watches a torch model for the scores behind its choices, and for the type that it rounds to.

A label hides most errors in its scores, and yet a near tie lets rounding change it. So two runs
are compared by the scores that went into each `argmax`, `topk` or threshold.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .difference import ROUNDING

_CHOOSING = {"argmax", "argmin", "max", "min", "topk", "sort", "argsort", "multinomial"}
_CHOOSING |= {"gt", "ge", "lt", "le", "__gt__", "__ge__", "__lt__", "__le__"}
_MOST_KEPT_SCORES = 1 << 24
_HALF_TYPES = {torch.float16: ROUNDING["float16"], torch.bfloat16: ROUNDING["bfloat16"]}


@dataclass
class _Choice:
    scores: torch.Tensor
    choose: Callable[[torch.Tensor], Any]
    is_repeated: bool = False  # Whether its line ran again, as in a loop that generates text.


class Scores(NamedTuple):
    """The scores of the same rows in two runs, by the line that chose from them.

    Attributes:
        have_parted: Whether the last of them lead to different choices. Whatever follows may then
            differ for that reason alone.
    """

    found: dict[str, torch.Tensor]
    expected: dict[str, torch.Tensor]
    have_parted: bool


class ChoiceWatcher(TorchFunctionMode):
    """
    Attributes:
        rounding: That of the coarsest type that the model has computed in.
    """

    def __init__(self, rows: int) -> None:
        """Scores count only if their first axis has the call's `rows`."""
        super().__init__()
        self.rounding = 0.0
        self._rows, self._room = rows, _MOST_KEPT_SCORES
        self._choices: dict[str, _Choice] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Compiled code runs uncompiled meanwhile, since torch would compile the watcher in."""
        may_be_compiled = "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance")
        with contextlib.ExitStack() as stack:
            if may_be_compiled:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            with self:
                yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.is_floating_point():
            on_gpu = ROUNDING["tf32"] if result.is_cuda else 0.0
            self.rounding = max(self.rounding, _HALF_TYPES.get(result.dtype, on_gpu))
        if getattr(func, "__name__", "") in _CHOOSING and args and _chosen_in(result):
            caller = sys._getframe(1)
            line = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
            self._keep(f"the scores of {func.__name__} at {line}", func, args, kwargs or {})
        return result

    def _keep(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        scores, *settings = args
        if name in self._choices:
            self._choices[name].is_repeated = True
        elif (
            scores.is_floating_point()
            and scores.shape[:1] == (self._rows,)
            and 0 < scores.numel() <= self._room
            and not any(map(torch.is_tensor, tree_leaves((settings, kwargs))))
        ):
            self._room -= scores.numel()
            # Choosing again must not draw from the model's own random numbers.
            kwargs = {key: value for key, value in kwargs.items() if key != "generator"}
            kept = scores.detach().to("cpu", torch.float64, copy=True)
            self._choices[name] = _Choice(kept, lambda each: func(each, *settings, **kwargs))

    def scores_by_row(self) -> list[dict[str, torch.Tensor]]:
        choices = self._choices.items()
        return [{name: each.scores[row] for name, each in choices} for row in range(self._rows)]

    def beside(self, alone: "ChoiceWatcher", count: int) -> Scores:
        """Pairs the scores of the first `count` rows of the run `alone` with theirs in this one."""
        found, expected = {}, {}
        for name, choice in alone._choices.items():
            own, shared = choice.scores[:count], self._choices.get(name)
            if not shared or (part := _closest_part(shared.scores, own)) is None:
                continue
            found[name], expected[name] = part, own
            # Only a loop's first turn is kept, and in half precision a later one may well tie.
            may_tie_later = choice.is_repeated and alone.rounding > ROUNDING["float32"]
            if may_tie_later or _choose_differently(choice, part, own):
                return Scores(found, expected, True)
        return Scores(found, expected, False)


def _chosen_in(result: Any) -> list[torch.Tensor]:
    tensors = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor))
    return [each for each in tensors if not each.is_floating_point()]


def _choose_differently(choice: _Choice, one: torch.Tensor, other: torch.Tensor) -> bool:
    with torch.random.fork_rng([]), contextlib.suppress(RuntimeError):  # It chose among rows.
        chosen = (_chosen_in(choice.choose(each)) for each in (one, other))
        return not all(map(torch.equal, *chosen))
    return False


def _closest_part(shared: torch.Tensor, own: torch.Tensor) -> torch.Tensor | None:
    """The rows of `shared` that are most like `own`, without the padding on either side. They are
    searched for, because a model may sort its rows."""
    if shared.ndim != own.ndim or any(map(int.__lt__, shared.shape, own.shape)):
        return None
    padded_right = shared[(slice(None), *(slice(size) for size in own.shape[1:]))]
    padded_left = shared[(slice(None), *(slice(-size, None) for size in own.shape[1:]))]
    parts = [
        side[first : first + len(own)]
        for side in (padded_right, padded_left)
        for first in range(len(shared) - len(own) + 1)
    ]
    return min(parts, key=lambda part: float((part - own).nan_to_num(0).abs().max()))
