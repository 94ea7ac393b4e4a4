"""The operator of a transformer's block, which runs it as one native program.

A block is recorded when it first gets a kind of call, and the program is compared with the block's
own code on that call. Whatever cannot be recorded, or differs, runs by that code.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from ..._schedule.pauses import using
from ..comparing import is_close
from ..copies import with_forward
from ..derived import may_replace
from ..errors import UnsupportedError, reason_for
from ..modes import modes, switched_on
from ..own_attention import AttentionCall, attending, copy_with
from ..pausing import is_pausing, pause
from ..twins import class_forward, original_of
from ..unpad.attention import PackedMask
from .addresses import TOKENS
from .graph import Node
from .programs import Attention, Layout, Program, Reach, Span
from .projection import Projection
from .recorder import Recorder
from .snapshots import MOST_CHANGES, Snapshot

_MOST_KINDS_OF_CALL = 16
_GROWTH_BETWEEN_CHECKS = 4  # A row that is so many times longer than any before is compared again.
_SETTINGS = (type(None), bool, int, float, str)


@contextlib.contextmanager
def recording_copy(
    module: nn.Module,
    projections: Mapping[nn.Module, Projection],
    recorder: Recorder,
    replaced: Mapping[nn.Module, nn.Module],
) -> Iterator[Any]:
    """A copy of the module to call on the recorder's tensors. Its products use the panels of the
    `projections`, and its attention goes to whoever is `attending`."""

    def multiply(_: Any, projection: Projection, values: torch.Tensor) -> Any:
        return recorder.product(panels[projection], values)

    layers = {each: projections[each] for each in module.modules() if each in projections}
    panels = {each: each.panels() for each in layers.values()}
    products = {layer: with_forward(layer, multiply, each) for layer, each in layers.items()}
    made = copy_with(module, {**products, **replaced}, True)
    before = Snapshot(made)
    with torch.inference_mode(), using(None), recorder:
        yield made
    if not before.holds():
        raise UnsupportedError("its calls write to its attributes")


class _Role(NamedTuple):
    """What a tensor among a block's arguments is, and its size where that matters."""

    name: str
    size: Any = None


class _Call:
    """A block's arguments, sorted into what the program takes and what it was recorded for.

    Attributes:
        kind: The arguments, with a `_Role` in place of each tensor.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._shape = args[0].shape[:2]
        self.inputs: list[torch.Tensor] = []
        self.biases: list[torch.Tensor] = []
        self.packed: Any = None
        self.kind = self._describe(args), tuple(kwargs), self._describe(tuple(kwargs.values()))

    def _describe(self, value: Any) -> Any:
        if type(value) in _SETTINGS:
            return type(value), value
        if type(value) is tuple:
            return tuple, tuple(map(self._describe, value))
        if type(value) is PackedMask and value.attention.reach and not self.packed:
            self.packed = value.attention
            return _Role("mask", self.packed.reach)
        if type(value) is torch.Tensor and value.is_cpu:
            (rows, length), shape = self._shape, value.shape
            if shape[:2] == self._shape or shape[:2] == (1, length):
                if value.dtype == torch.float32 and len(shape) == 3:
                    self.inputs.append(value if len(value) == rows else value.expand(rows, -1, -1))
                    return _Role("tokens", shape[2])
                if value.dtype == torch.long and len(shape) == 2:
                    return _Role("positions")
            if value.dtype == torch.float32 and (shape[:1], shape[2:]) == ((1,), (length, length)):
                self.biases.append(value)
                return _Role("bias", shape[1])
        raise UnsupportedError("it takes a cache, or a mask with padding")

    def spans(self) -> list[Span]:
        rows, length = self._shape
        lengths = self.packed.packing.lengths.tolist() if self.packed else [length] * rows
        return [Span(each, 0, each) for each in lengths]


@dataclass
class _Recording:
    """`rest` is what the block returns after its tokens: None, or the number of one of its
    biases."""

    program: Program
    rest: list[int | None] | None
    checked_length: int = 0

    def run(self, call: _Call, spans: list[Span], may_pause: Callable[[], object]) -> Any:
        layout = Layout(spans, biases=[each[0] for each in call.biases])
        hidden = self.program.run(call.inputs, layout, may_pause)
        if self.rest is None:
            return hidden
        return hidden, *(None if each is None else call.biases[each] for each in self.rest)


class NativeBlock:
    """
    Attributes:
        problem: Why the last kind of call that could not be recorded could not.
    """

    def __init__(self, block: nn.Module, projections: Mapping[nn.Module, Projection]) -> None:
        self._block, self._projections = block, projections
        self._state: tuple[Snapshot, dict[Hashable, _Recording | None]] | None = None
        self._changes = 0
        self.problem = ""

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the network makes recordings of its own."""
        return vars(self) | {"_state": None}

    @property
    def is_recorded(self) -> bool:
        return bool(self._state and any(self._state[1].values()))

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A copy of the block may differ from it. Only the one that a check makes is known not to.
        is_own = original_of(block) is self._block or modes.checking
        hidden = args[0] if args else None
        if is_own and not modes.unrecorded and _suits_programs(hidden):
            try:
                call = _Call(args, kwargs)
            except UnsupportedError as error:
                self.problem = str(error)
            else:
                recordings = self._recordings()
                if call.kind not in recordings and len(recordings) < _MOST_KINDS_OF_CALL:
                    recordings[call.kind] = self._record(call)
                if recordings.get(call.kind):
                    own_code = functools.partial(class_forward, block, *args, **kwargs)
                    return self._run(block, call, recordings, own_code)
        return class_forward(block, *args, **kwargs)

    def _recordings(self) -> dict[Hashable, _Recording | None]:
        if self._changes > MOST_CHANGES:
            self._state = None
            return dict.fromkeys(range(_MOST_KINDS_OF_CALL))
        state = self._state
        if not (state and state[0].holds()):
            state = self._state = Snapshot(self._block), {}
            self._changes += 1
        return state[1]

    def _run(
        self, block: Any, call: _Call, recordings: dict[Hashable, Any], own_code: Callable[[], Any]
    ) -> Any:
        recording, spans = recordings[call.kind], call.spans()
        found = recording.run(call, spans, lambda: pause(is_pausing(block.forward)))
        if call.packed:
            call.packed.calls += 1
        if spans[0].tokens <= _GROWTH_BETWEEN_CHECKS * recording.checked_length:
            return found
        with switched_on("unrecorded"):
            expected = own_code()
        ours, theirs = (each if recording.rest is None else each[0] for each in (found, expected))
        if not theirs.isfinite().all():  # Such input shows nothing.
            return expected
        rounding = next(iter(self._projections.values())).precision or torch.float32
        if not is_close(ours, theirs, rounding):
            recordings[call.kind], self.problem = None, "its recording gives other answers"
            return expected
        recording.checked_length = spans[0].tokens
        return found

    def _record(self, call: _Call) -> _Recording | None:
        assert self._state
        try:
            if obstacle := self._state[0].obstacle:
                raise UnsupportedError(obstacle)
            return _BlockRecorder(call).record(self._block, self._projections)
        except Exception as error:  # Each architecture has its own way to refuse addresses.
            self.problem = reason_for(error)
            return None


def _suits_programs(hidden: Any) -> bool:
    if not (type(hidden) is torch.Tensor and hidden.ndim == 3 and may_replace(hidden)):
        return False
    is_on_host = hidden.is_cpu and hidden.dtype == torch.float32
    return is_on_host and hidden.numel() > 0 and not torch.compiler.is_compiling()


class _BlockRecorder:
    """Calls a block on one row of addresses, with stand-ins for the other tensors of a call."""

    def __init__(self, call: _Call) -> None:
        self._call, self._recorder, self._mask = call, Recorder(), object()
        self._inputs: list[Node] = []
        self._biases: list[torch.Tensor] = []

    def record(self, block: nn.Module, projections: Mapping[nn.Module, Projection]) -> _Recording:
        args, names, values = self._call.kind
        with (
            recording_copy(block, projections, self._recorder, {}) as made,
            attending(self._attend),
        ):
            args, kwargs = (
                self._stand_in(args),
                dict(zip(names, self._stand_in(values), strict=True)),
            )
            output = class_forward(made, *args, **kwargs)
        hidden, *rest = output if type(output) is tuple else (output,)
        if hidden.shape[:-1] != (1, TOKENS):
            raise UnsupportedError("it does not return a vector for each token")
        numbers = [None if each is None else self._number_of(each) for each in rest]
        program = self._recorder.program(self._inputs, hidden)
        return _Recording(program, numbers if type(output) is tuple else None)

    def _stand_in(self, described: Any) -> Any:
        role, size = described
        if role is tuple:
            return tuple(map(self._stand_in, size))
        if role == "tokens":
            node, tensor = self._recorder.input((1, TOKENS, size))
            self._inputs.append(node)
            return tensor
        if role == "positions":
            return torch.arange(TOKENS)[None]  # The recorder knows that it varies.
        if role == "bias":
            self._biases.append(torch.zeros(1, size, TOKENS, TOKENS))
            self._recorder.varying.add(self._biases[-1])
            return self._biases[-1]
        return self._mask if role == "mask" else size

    def _number_of(self, bias: Any) -> int:
        for number, each in enumerate(self._biases):
            if each is bias and not self._call.packed:
                return number
        raise UnsupportedError("it computes a bias for its attention")

    def _attend(self, call: AttentionCall) -> Any:
        packed = self._call.packed
        if call.mask is not (self._mask if packed else None) or len(call.query) != 1:
            raise UnsupportedError("its attention has a mask of its own")
        reach = packed.reach if packed else Reach(after=0 if call.is_causal else -1)
        bias = -1 if call.bias is None else self._number_of(call.bias)
        attention = Attention(call.scale, reach, call.softcap, bias=bias)
        return self._recorder.attend(attention, call.key.shape[1], *call[:3])
