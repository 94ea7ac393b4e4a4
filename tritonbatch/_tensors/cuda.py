"""A CUDA device: one pinned copy in, padding on the device, one copy out for each output."""

import contextlib
import ctypes
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._spec.declarations import Input
from .._spec.dtypes import DTYPES
from .._spec.fields import InputField
from .._spec.options import MAX_BYTES
from . import pytorch
from .batch import Batch
from .device import NO_LIMIT, Device, TorchDevice
from .faults import is_out_of_memory
from .layout import Inputs, Layout, Verdict
from .staging import PINNED_BYTES, Channel, Event, Launch, Stager

_LAYERS_PER_MARK = 8


class CudaChannel:
    dlpack_type = 2

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def current(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

    def is_resident(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_cuda

    def adopt(self, value: Any) -> Any:
        is_elsewhere = self.is_resident(value) and value.device != self.device
        return value.to(self.device) if is_elsewhere else value

    def host_buffer(self, size: int, pinned: bool) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=pinned)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def mark(self) -> Event:
        event: Event = torch.cuda.current_stream(self.device).record_event()
        return event


def load_kernel(device: torch.device) -> Launch:
    from .. import _device_kernel

    def launch(blocks: int, count: int, axes: int, largest_bytes: int) -> None:
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            _device_kernel.launch(blocks, count, axes, largest_bytes, stream)

    return launch


def choose_stager(
    channel: Channel, load: Callable[[], Launch], warn: Callable[[str], None]
) -> tuple[Stager, str]:
    """A stager that uses the device kernel if it agrees with the host kernel, and its name."""
    try:
        launch = load()
        _compare_kernels(channel, launch)
    except ImportError:
        problem = "was not built; install tritonbatch again with nvcc on PATH"
    except (RuntimeError, BufferError) as error:
        problem = f"cannot be used: {error}"
    else:
        return Stager(channel, launch), "one pinned copy and the device kernel"
    warn(f"the CUDA padding kernel {problem}. Rows already on the GPU are padded by torch")
    return Stager(channel, None), "one pinned copy and plain torch operations"


def _compare_kernels(channel: Channel, launch: Launch) -> None:
    ids = InputField("ids", DTYPES["INT64"], (-1,), Input(pad=-7, mask="mask", lengths="n"))
    image = InputField("image", DTYPES["INT16"], (-1, 3, -1), Input(pad=258, side="left"))
    layout = Layout([ids, image])
    hosted = [
        {
            "ids": np.arange(2 * size, dtype=np.int64).reshape(2, size),
            "image": np.arange(6 * size * width, dtype=np.int16).reshape(2, size, 3, width),
        }
        for size, width in ((1, 40), (37, 3), (8, 17))
    ]
    moved = {name: torch.from_numpy(array).to(channel.device) for name, array in hosted[0].items()}
    found = Stager(channel, launch).collate(layout, [moved, *hosted[1:]], MAX_BYTES)
    for name, expected in layout.collate(list(hosted), MAX_BYTES, pytorch).items():
        if not torch.equal(found[name].cpu(), expected):
            raise RuntimeError(f"it disagrees with the host kernel on '{name}'")


def open_gpu(device: torch.device, warn: Callable[[str], None]) -> Device:
    return CudaDevice(CudaChannel(device), lambda: load_kernel(device), warn)


class CudaDevice(TorchDevice):
    """Freeing pinned memory asks CUDA a question, and torch aborts the process if a dead context
    cannot answer. So a pinned buffer is dropped only after a wait for its copy has succeeded."""

    is_asynchronous = True

    def __init__(
        self, channel: Channel, load: Callable[[], Launch], warn: Callable[[str], None]
    ) -> None:
        super().__init__(channel.device)
        self._channel = channel
        with channel.current():
            self._stager, path = choose_stager(channel, load, warn)
        self._arriving: list[torch.Tensor] = []  # Pinned buffers that outputs are on their way to.
        self.description = f"on {channel.device}, by {path}"

    def activate(self) -> None:
        pytorch.activate(self.name)

    def expect_ragged_shapes(self) -> None:
        torch.backends.cuda.enable_cudnn_sdp(False)  # Its attention plans anew for each shape.

    def inspect(self, layout: Layout, requests: list[Inputs]) -> list[Verdict]:
        """Also checks the bounds of tensors on the device, which the host kernel cannot read."""
        verdicts = super().inspect(layout, requests)
        for field in layout.fields:
            if field.bounds is None:
                continue
            resident = {
                index: request[field.name]
                for index, request in enumerate(requests)
                if not isinstance(verdicts[index], str)
                and self._channel.is_resident(request[field.name])
                and request[field.name].numel()
            }
            low, high = field.bounds
            for index, pair in zip(resident, pytorch.extremes([*resident.values()]), strict=True):
                for value in pair:
                    if not low <= value <= high:
                        expected = f"expected values from {low} to {high}"
                        verdicts[index] = f"input '{field.name}' holds {value}, {expected}"
        return verdicts

    def collate(self, layout: Layout, requests: list[Inputs], max_bytes: int = NO_LIMIT) -> Batch:
        # The kernel reads a tensor where it lies, and a model may have left state on another GPU.
        adopt = self._channel.adopt
        requests = [{name: adopt(each[name]) for name in layout.index} for each in requests]
        with self._channel.current():  # Older torch exports the current device's tensors only.
            return self._stager.collate(layout, requests, max_bytes)

    def fetch(self, results: dict[str, Any], keep: bool = False) -> Mapping[str, Any]:
        for name, value in results.items() if not keep else ():
            # A tuple stays a tuple, which is refused as an output on every device.
            listed = isinstance(value, list) and value and isinstance(value[0], torch.Tensor)
            results[name] = list(map(self._to_host, value)) if listed else self._to_host(value)
        self._channel.mark().synchronize()
        self._arriving.clear()
        return results

    def _to_host(self, value: Any) -> Any:
        if not self._channel.is_resident(value) or value.layout is not torch.strided:
            return value
        if value.device != self.name or not 0 < value.nbytes <= PINNED_BYTES:
            return value.detach().cpu()
        self._arriving.append(self._channel.host_buffer(value.nbytes, pinned=True))
        target = self._arriving[-1].view(value.dtype).view(value.shape)
        self._channel.copy(target, value.detach())
        return target

    def settle(self) -> None:
        self._channel.mark().synchronize()

    def pacer(self) -> Callable[[], None]:
        marks: deque[Event] = deque()
        layers = itertools.count()

        def keep_pace() -> None:
            # Waiting for the mark before the latest leaves the GPU enough work never to idle.
            if next(layers) % _LAYERS_PER_MARK == 0:
                marks.append(self._channel.mark())
                if len(marks) > 1 and not (older := marks.popleft()).query():
                    older.synchronize()

        return keep_pace

    def is_lost(self, error: BaseException) -> bool:
        try:
            self.settle()
        except RuntimeError as again:
            return not is_out_of_memory(again)
        return False

    def abandon(self) -> bool:
        # This reference is never given up, so not even the end of the process frees the buffers.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        return True
