"""A CUDA device: one pinned copy in, padding on the device, one copy out for each output."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from .._spec.declarations import Input
from .._spec.dtypes import DTYPES
from .._spec.fields import InputField
from .._spec.options import MAX_BYTES
from .batch import Batch
from .device import Device
from .layout import Layout, Request
from .staging import Channel, Event, Launch, Stager


class CudaChannel:
    dlpack_type = 2

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def host_buffer(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def send(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        target.copy_(source, non_blocking=True)
        return self.mark()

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
    for name, expected in layout.collate(list(hosted), MAX_BYTES).items():
        if not torch.equal(found[name].cpu(), expected):
            raise RuntimeError(f"it disagrees with the host kernel on '{name}'")


class CudaDevice(Device):
    overlaps = True

    def __init__(self, device: torch.device, warn: Callable[[str], None]) -> None:
        super().__init__(device)
        self._channel = CudaChannel(device)
        with torch.cuda.device(device):
            self._stager, path = choose_stager(self._channel, lambda: load_kernel(device), warn)
        self.description = f"on {device}, by {path}"

    def activate(self) -> None:
        torch.cuda.set_device(self.torch)

    def collate(self, layout: Layout, requests: list[Request], max_bytes: int) -> Batch:
        with torch.cuda.device(self.torch):  # older torch exports the current device's tensors only
            return self._stager.collate(layout, requests, max_bytes)

    def fetch(self, results: dict[str, Any], keep: bool = False) -> Callable[[], Mapping[str, Any]]:
        for name, value in results.items():
            if isinstance(value, list | tuple) and value and isinstance(value[0], torch.Tensor):
                results[name] = [self._to_host(row, keep) for row in value]
            else:
                results[name] = self._to_host(value, keep)
        done = self._channel.mark()

        def wait() -> Mapping[str, Any]:
            done.synchronize()
            return results

        return wait

    def _to_host(self, value: Any, keep: bool) -> Any:
        if keep or not isinstance(value, torch.Tensor):
            return value
        # The copy lands in pinned memory from torch's cache. Only this device's stream is awaited.
        return value.detach().to("cpu", non_blocking=value.device == self.torch)

    def settle(self) -> None:
        self._channel.mark().synchronize()
