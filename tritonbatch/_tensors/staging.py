"""Sends a whole call to a device in one copy, from reused buffers. See csrc/batching/stage.hpp.

Nothing here is specific to CUDA: with a `Channel` for CPU tensors, the same code runs in tests.
"""

import contextlib
import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from .. import _kernel
from .._spec.dtypes import BOOL, BYTES
from . import pytorch
from .batch import Batch
from .layout import Inputs, Layout

BUFFERS = 2  # One is for the call that runs, and one for the next.
PINNED_BYTES = 256 << 20  # torch never gives pinned memory back, so a larger buffer is not pinned.
LEAST_SAVING = 256 << 10  # This much crosses the bus in the time that a kernel launch takes.


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Channel(Protocol):
    """The few operations that differ between a GPU and its stand-in."""

    device: Any
    dlpack_type: int

    def current(self) -> contextlib.AbstractContextManager[Any]:
        """Makes the device the current one for a while."""

    def is_resident(self, value: Any) -> bool:
        """Whether it is a tensor on such a device."""

    def adopt(self, value: Any) -> Any:
        """The value itself or, for a tensor on another such device, its copy on this one."""

    def host_buffer(self, size: int, pinned: bool) -> Any:
        """An aligned uint8 tensor. The device can read a pinned one by itself."""

    def copy(self, target: Any, source: Any) -> None:
        """Starts a copy. With memory that is not pinned, it also waits for it."""

    def mark(self) -> Event:
        """An event that is done when all the work started so far is."""


Launch = Callable[[int, int, int, int], None]


class Stager:
    def __init__(
        self, channel: Channel, launch: Launch | None, least_saving: int = LEAST_SAVING
    ) -> None:
        self._channel = channel
        self._launch = launch
        self._least_saving = least_saving if launch else -1
        # The pinned buffers, least recently used first, each with the event that ends its copy.
        self._buffers: deque[tuple[Any, Event | None]] = deque()

    def collate(self, layout: Layout, requests: list[Inputs], max_bytes: int) -> Batch:
        apart = {field.name for field in layout.fields if field.dtype is BYTES}
        if self._launch is None:
            resident = self._channel.is_resident
            apart.update(n for n in layout.index if any(resident(each[n]) for each in requests))
        if not apart:
            return self._stage(layout, requests, max_bytes)
        staged, others = _divide(layout, frozenset(apart))
        parts = [self._stage(staged, requests, max_bytes)] if staged.fields else []
        parts += [self._collate_apart(other, requests, max_bytes) for other in others]
        tensors = {name: tensor for part in parts for name, tensor in part.items()}
        shapes = {name: p._shapes[i] for p in parts for name, i in p._layout.index.items()}
        return layout.batch(
            {name: tensors[name] for name, _ in layout.tensors}, [shapes[n] for n in layout.index]
        )

    def _stage(self, layout: Layout, requests: list[Inputs], max_bytes: int) -> Batch:
        channel = self._channel
        stage = _kernel.Stage(
            layout.trusting, requests, max_bytes, channel.dlpack_type, self._least_saving
        )
        size = stage.sent_bytes
        host = self._free_buffer(size) if size <= PINNED_BYTES else channel.host_buffer(size, False)
        # Fresh from torch's allocator, so a batch that the user keeps is never overwritten.
        target = pytorch.empty_bytes(stage.total_bytes, channel.device)
        work = stage.write(host.numpy(), target.data_ptr())
        channel.copy(target[:size], host[:size])
        if size <= PINNED_BYTES:
            self._buffers[-1] = (host, channel.mark())
        if work is not None and self._launch is not None:
            self._launch(*work)
        tensors = {}
        for (name, dtype), (at, shape) in zip(layout.tensors, stage.tensors(), strict=True):
            end = at + math.prod(shape) * dtype.storage.itemsize
            tensors[name] = target[at:end].view(pytorch.TORCH_DTYPES[dtype]).view(shape)
        return layout.batch(tensors, stage.shapes())

    def _free_buffer(self, size: int) -> Any:
        """A pinned buffer that no copy is reading. It is now the last of `_buffers`."""
        buffers = self._buffers
        if buffers:
            buffer, event = buffers[0]
            if event is None or len(buffers) >= BUFFERS or event.query():
                if event:
                    event.synchronize()
                buffers.popleft()
                if len(buffer) >= size:
                    buffers.append((buffer, None))
                    return buffer
        rounded = 1 << max(size - 1, 4095).bit_length()
        buffers.append((self._channel.host_buffer(rounded, True), None))
        return buffers[-1][0]

    def _collate_apart(self, layout: Layout, requests: list[Inputs], max_bytes: int) -> Batch:
        """One input that cannot be staged: BYTES, or rows on the device with no kernel there."""
        (field,) = layout.fields
        device = self._channel.device
        values = [request[field.name] for request in requests]
        if field.dtype is BYTES:
            batch = layout.collate(requests, max_bytes, pytorch)
        else:
            # The host kernel makes the mask and the lengths from the shapes alone.
            sizes = ([len(value), *(value.shape[axis] for axis in field.axes)] for value in values)
            outlines = [{field.name: np.broadcast_to(np.False_, size)} for size in sizes]
            batch = _outline(layout).collate(list(outlines), max_bytes, pytorch)
            batch[field.name] = pytorch.pad(values, field, device)
            batch = layout.batch(batch, [np.array([value.shape for value in values], np.int64)])
        for _, name, _ in field.companions:
            batch[name] = batch[name].to(device)
        return batch


@functools.lru_cache(maxsize=64)
def _divide(layout: Layout, apart: frozenset[str]) -> tuple[Layout, list[Layout]]:
    together = Layout([field for field in layout.fields if field.name not in apart])
    return together, [Layout([field]) for field in layout.fields if field.name in apart]


@functools.lru_cache(maxsize=64)
def _outline(layout: Layout) -> Layout:
    (field,) = layout.fields
    declared = dataclasses.replace(field.declared, pad=0, bounds=None, default=None)
    dims = (-1,) * len(field.axes)
    return Layout([dataclasses.replace(field, dtype=BOOL, dims=dims, declared=declared)])
