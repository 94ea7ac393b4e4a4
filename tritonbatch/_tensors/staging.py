"""Sends a whole call to a device in one copy, from reused buffers. See also csrc/stage.hpp.

Nothing here is specific to CUDA: with a `Channel` for CPU tensors, the same code runs in tests.
"""

import dataclasses
import functools
import math
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch

from .. import _kernel
from .._spec.dtypes import BOOL, BYTES
from . import torch_ops
from .arrays import TORCH_DTYPES, to_torch
from .batch import Batch
from .layout import Layout, Request

BUFFERS = 2  # one for the call that runs and one for the next
KEPT_BYTES = 256 << 20  # a larger buffer serves one call and is dropped
LEAST_SAVING = 256 << 10  # what crosses the bus in the time that a kernel launch takes


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


class Channel(Protocol):
    """The few operations that differ between a GPU and its stand-in."""

    device: torch.device
    dlpack_type: int

    def host_buffer(self, size: int) -> torch.Tensor:
        """Aligned uint8 memory that the device can read by itself."""

    def send(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        """Starts a copy. The event is done when `source` may be written again."""


Launch = Callable[[int, int, int, int], None]


class Stager:
    def __init__(
        self, channel: Channel, launch: Launch | None, least_saving: int = LEAST_SAVING
    ) -> None:
        self._channel = channel
        self._launch = launch
        self._least_saving = least_saving if launch else -1
        self._sent: deque[tuple[torch.Tensor, Event]] = deque()

    def collate(self, layout: Layout, requests: list[Request], max_bytes: int) -> Batch:
        apart = {field.name for field in layout.fields if field.dtype is BYTES}
        if self._launch is None:
            names = layout.index
            apart.update(n for n in names if any(self._is_resident(each[n]) for each in requests))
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

    def _is_resident(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == self._channel.device.type

    def _stage(self, layout: Layout, requests: list[Request], max_bytes: int) -> Batch:
        channel = self._channel
        stage = _kernel.Stage(
            layout.trusting, requests, max_bytes, channel.dlpack_type, self._least_saving
        )
        size = stage.sent_bytes
        host = self._free_buffer(size)
        # Fresh from torch's allocator, so a batch that the user keeps is never overwritten.
        target = torch.empty(stage.total_bytes, dtype=torch.uint8, device=channel.device)
        work = stage.write(host.numpy(), target.data_ptr())
        event = channel.send(target[:size], host[:size])
        if len(host) <= KEPT_BYTES:
            self._sent.append((host, event))
        if work is not None and self._launch is not None:
            self._launch(*work)
        tensors = {}
        for (name, dtype), (at, shape) in zip(layout.tensors, stage.tensors(), strict=True):
            end = at + math.prod(shape) * dtype.storage.itemsize
            tensors[name] = target[at:end].view(TORCH_DTYPES[dtype]).view(shape)
        return layout.batch(tensors, stage.shapes())

    def _free_buffer(self, size: int) -> torch.Tensor:
        if self._sent and (len(self._sent) >= BUFFERS or self._sent[0][1].query()):
            buffer, event = self._sent.popleft()
            event.synchronize()
            if len(buffer) >= size:
                return buffer
        rounded = 1 << max(size - 1, 4095).bit_length()
        return self._channel.host_buffer(rounded if rounded <= KEPT_BYTES else size)

    def _collate_apart(self, layout: Layout, requests: list[Request], max_bytes: int) -> Batch:
        """One input that cannot be staged: BYTES, or rows on the device with no kernel there."""
        (field,) = layout.fields
        device = self._channel.device
        values = [request[field.name] for request in requests]
        if field.dtype is BYTES:
            batch = layout.collate(requests, max_bytes)
        else:
            # The host kernel makes the mask and the lengths from the shapes alone.
            sizes = ([len(value), *(value.shape[axis] for axis in field.axes)] for value in values)
            outlines = [{field.name: np.broadcast_to(np.False_, size)} for size in sizes]
            batch = _outline(layout).collate(list(outlines), max_bytes)
            batch[field.name] = torch_ops.pad([to_torch(value) for value in values], field, device)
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
