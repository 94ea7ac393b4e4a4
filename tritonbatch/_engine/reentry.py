"""Tells whether `predict` may be entered again while a call of it is paused.

That is safe if calls leave no trace on anything that they share. So all that the author's functions
can reach is compared, before and after each pause, with how it was between two calls.
"""

import contextlib
import functools
import itertools
import operator
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._tensors.arrays import on_host
from .records import Log

_OBJECTS_DEEP = 3  # The model's own object, one that it holds, such as a pipeline, and its parts.
_MOST_ITEMS = 1000  # Of a larger container, such as a vocabulary, only the length is looked at.
_MOST_VALUES = 1 << 16  # Of a larger array, so many evenly spread values are.
_MOST_CHANGES = 3  # A single change may be a cache that has grown.
_CONTAINERS = (dict, list, tuple, set, deque)
_UNWATCHED = ("logging", "tritonbatch")
_ATOMS = frozenset((type(None), bool, int, float, str, bytes))


def reachable(roots: Iterable[Any]) -> Iterator[Any]:
    """The values that these functions can reach through `self`, closures and globals."""
    seen, stack = set(), [(each, _OBJECTS_DEEP) for each in roots]
    while stack:
        value, objects_left = stack.pop()
        yield value
        if type(value) in _ATOMS or id(value) in seen:
            continue
        seen.add(id(value))
        parts: Iterable[Any] = ()
        if isinstance(value, _CONTAINERS):
            # A subclass of dict may import or compute its values when it is asked for them.
            items = dict.values(value) if isinstance(value, dict) else value
            parts = items if len(items) <= _MOST_ITEMS else ()
        elif isinstance(value, types.MethodType):
            parts = (value.__self__, value.__func__)
        elif isinstance(value, functools.partial):
            parts = (value.func, value.args, value.keywords)
        elif isinstance(value, types.FunctionType):
            parts = _variables_of(value)
        elif _is_network(value):
            parts = (*vars(value).values(), *filter(None, [getattr(value, "_tb_warm_up", None)]))
        elif objects_left and hasattr(value, "__dict__") and _may_hold_notes(value):
            parts, objects_left = [*vars(value).values(), type(value)], objects_left - 1
        stack += [(each, objects_left) for each in list(parts)]


def _variables_of(function: types.FunctionType) -> list[Any]:
    """Those of its closure and, if the author has written it, those of its module."""
    found = []
    for cell in function.__closure__ or ():
        try:
            found.append(cell.cell_contents)
        except ValueError:  # The variable has no value yet.
            continue
    if _is_the_author_s(function.__module__):
        found += [value for name, value in function.__globals__.items() if name[:2] != "__"]
    return found


@functools.cache
def _is_the_author_s(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    is_installed = "-packages/" in str(getattr(sys.modules.get(package), "__file__", ""))
    return not (is_installed or package in (*sys.stdlib_module_names, "tritonbatch"))


def _may_hold_notes(value: Any) -> bool:
    """Modules, loggers, other people's classes and our own objects hold nothing of a call."""
    if isinstance(value, type):
        return _is_the_author_s(value.__module__)
    package = str(type(value).__module__).partition(".")[0]
    is_script = package == "tritonbatch" and hasattr(type(value), "load")
    return is_script or not (isinstance(value, types.ModuleType) or package in _UNWATCHED)


def _fingerprint(values: Iterable[Any]) -> list[Any]:
    torch = sys.modules.get("torch")
    random = np.random.get_state(legacy=False)["state"]
    marks: list[Any] = [random["pos"], random["key"][0]]
    if torch:
        generators = (torch.default_generator, *torch.cuda.default_generators)
        marks += [on_host(each.get_state()).tobytes() for each in generators]
    for value in values:
        if type(value) in _ATOMS:
            marks.append(value if value == value else "nan")
        elif isinstance(value, _CONTAINERS):
            marks.append((id(value), len(dict.keys(value) if isinstance(value, dict) else value)))
        elif isinstance(value, np.ndarray):
            sample = value.flat[:: value.size // _MOST_VALUES + 1]
            marks.append((id(value), zlib.crc32(sample.tobytes())))
        elif torch and isinstance(value, torch.Tensor):
            marks.append((id(value), _version_of(value)))
        elif torch and isinstance(value, torch.Generator):
            marks.append(on_host(value.get_state()).tobytes())
        elif isinstance(value, np.random.Generator):
            marks.append(str(value.bit_generator.state))
        else:
            marks.append(id(value))
    return marks


def _version_of(tensor: Any) -> object:
    """torch counts the writes to any tensor but one that was made in inference mode."""
    if not tensor.is_inference():
        return tensor._version
    if not (tensor.is_cpu and tensor.is_contiguous()):
        return None
    return str(tensor.view(-1)[:: tensor.numel() // _MOST_VALUES + 1].double().sum().item())


class _Rest:
    """All that the functions could reach at one moment."""

    def __init__(self, functions: list[Any]) -> None:
        self._functions, values = functions, list(reachable(functions))
        self._marks = _fingerprint(values)
        others = {id(each): each for each in values if type(each) not in _ATOMS}.values()
        self._views = [view for view in map(_view_of, others) if view is not None]
        self._closures = [each for each in others if isinstance(each, types.FunctionType)]
        self._mutable = [each for each in others if _can_change_unseen(each)]
        self._parts, self._mutable_marks = self._read_parts(), _fingerprint(self._mutable)

    def holds(self) -> bool:
        """A new walk takes as long as an urgent request may. It is needless while each container
        holds the very same parts."""
        parts = self._read_parts()
        if len(parts) == len(self._parts) and all(map(operator.is_, parts, self._parts)):
            return _fingerprint(self._mutable) == self._mutable_marks
        return _fingerprint(reachable(self._functions)) == self._marks

    def _read_parts(self) -> list[Any]:
        return list(itertools.chain(*self._views, *map(_variables_of, self._closures)))


def _view_of(value: Any) -> Iterable[Any] | None:
    """It follows the parts of a small container, or an object's attributes."""
    if isinstance(value, _CONTAINERS):
        items = dict.values(value) if isinstance(value, dict) else value
        return items if len(items) <= _MOST_ITEMS else None
    has_parts = hasattr(value, "__dict__") and (_may_hold_notes(value) or _is_network(value))
    return vars(value).values() if has_parts else None


def _is_network(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].nn.Module)


def _can_change_unseen(value: Any) -> bool:
    """Whether its mark can change while no view does."""
    if isinstance(value, _CONTAINERS):
        return _view_of(value) is None
    return not (_is_network(value) or isinstance(value, types.FunctionType | types.MethodType))


class Reentry:
    """
    Args:
        functions: The author's, which run within a call.
        can_repeat: Whether a call that was disturbed may run again.

    Attributes:
        is_allowed: It turns false for good once calls are known to leave traces.
    """

    def __init__(self, functions: Iterable[Any], can_repeat: bool, log: Log) -> None:
        self.is_allowed = can_repeat
        self._functions, self._log = list(filter(None, functions)), log
        self._at_rest: _Rest | None = None
        self._changes = self._calls_then = 0

    def note_rest(self, calls: int) -> None:
        """For a moment at which no call is under way. It looks anew whenever the number of `calls`
        has doubled, since a model may set itself up in its first ones."""
        if self.is_allowed and (self._at_rest is None or calls >= max(2 * self._calls_then, 1)):
            self._at_rest, self._calls_then = None, calls
            try:
                self._at_rest = _Rest(self._functions)
            except Exception:  # What cannot be looked at might change.
                self._count_change()

    def is_undisturbed(self) -> bool:
        if not self.is_allowed or self._at_rest is None:
            return False
        with contextlib.suppress(Exception):
            if self._at_rest.holds():
                return True
        self._count_change()
        return False

    def _count_change(self) -> None:
        self._at_rest, self._changes = None, self._changes + 1
        if self._changes >= _MOST_CHANGES:
            self.forbid("keeps values of its calls on self, on the network or in globals")

    def forbid(self, reason: str) -> None:
        self.is_allowed = False
        self._log.warning(
            f"predict {reason}, so it is no longer paused between layers, and its calls are kept "
            "short instead. If it may be entered twice at once, say so with tb.interruptible"
        )
