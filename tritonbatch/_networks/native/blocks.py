"""The operator of a transformer's block, which replays a recording of it.

A block is recorded when it first gets a kind of call, and the recording is compared with the
block's own code on that call. Whatever cannot be recorded, or differs, runs by that code.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ..comparing import is_close
from ..derived import may_replace
from ..errors import UnsupportedError, reason_for
from ..modes import modes, switched_on
from ..pausing import is_pausing, pause
from ..twins import class_forward, original_of
from .block_calls import BlockCall, Recording
from .snapshots import MOST_CHANGES, Snapshot

_MOST_KINDS_OF_CALL = 16
_GROWTH_BETWEEN_CHECKS = 4  # A row that is so many times longer than any before is compared again.
_Recordings = dict[Hashable, Recording | None]


class RecordedBlock:
    """
    Args:
        record: Makes a native program of it, or CUDA graphs.
        precision: The type of its matrix products, if that is not the type of its weights.

    Attributes:
        problem: Why the last kind of call that could not be recorded could not.
    """

    def __init__(
        self,
        block: nn.Module,
        record: Callable[[nn.Module, BlockCall], Recording],
        precision: torch.dtype | None,
    ) -> None:
        self._block, self._record, self._precision = block, record, precision
        self._state: tuple[Snapshot, _Recordings] | None = None
        self._changes, self.problem = 0, ""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the network makes programs of its own, and goes without graphs."""
        if not all(each.is_cpu for each in self._block.parameters()):
            return functools.partial, (class_forward,)
        return RecordedBlock, (self._block, self._record, self._precision)

    @property
    def is_recorded(self) -> bool:
        return bool(self._state and any(self._state[1].values()))

    def __call__(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        own_code = functools.partial(class_forward, block, *args, **kwargs)
        # A copy of the block may differ from it. Only the one that a check makes is known not to.
        is_own = original_of(block) is self._block or modes.checking
        if not is_own or modes.unrecorded or not (args and _holds_tokens(args[0])):
            return own_code()
        try:
            call = BlockCall(args, kwargs)
        except UnsupportedError as error:
            self.problem = str(error)
            return own_code()
        recordings = self._recordings(args[0].is_cpu)
        if call.kind not in recordings and len(recordings) < _MOST_KINDS_OF_CALL:
            recordings[call.kind] = self._try_to_record(block, call)
        recording = recordings.get(call.kind)
        if not (recording and recording.program.takes(spans := call.spans())):
            return own_code()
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
        if not is_close(ours, theirs, self._precision or theirs.dtype):
            recordings[call.kind], self.problem = None, "its recording gives other answers"
            return expected
        recording.checked_length = spans[0].tokens
        return found

    def _recordings(self, is_on_host: bool) -> _Recordings:
        if self._changes > MOST_CHANGES:
            self._state = None
            return dict.fromkeys(range(_MOST_KINDS_OF_CALL))
        state = self._state
        if not (state and state[0].holds()):
            copies_weights = is_on_host or self._precision is not None
            state = self._state = Snapshot(self._block, copies_weights), {}
            self._changes += 1
        return state[1]

    def _try_to_record(self, block: nn.Module, call: BlockCall) -> Recording | None:
        try:
            if obstacle := self._state and self._state[0].obstacle:
                raise UnsupportedError(obstacle)
            return self._record(block if call.inputs[0].is_cuda else self._block, call)
        except Exception as error:  # Each architecture has its own way to refuse a recording.
            self.problem = reason_for(error)
            return None


def _holds_tokens(hidden: Any) -> bool:
    is_plain = type(hidden) is torch.Tensor and hidden.ndim == 3 and may_replace(hidden)
    return is_plain and hidden.numel() > 0 and not torch.compiler.is_compiling()
