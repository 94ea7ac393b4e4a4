"""Where a model's tensors live: how a batch gets there, and how results come back."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _kernel
from .._errors import ConfigError
from .batch import Batch
from .layout import Layout, Request


class Device:
    """The CPU. `CudaDevice` overrides every step."""

    overlaps = False  # whether a call goes on after `predict` returns
    description = "on the CPU, padded by the host kernel"

    def __init__(self, device: torch.device) -> None:
        self.torch = device
        _kernel.set_threads(torch.get_num_threads())

    def activate(self) -> None:
        """Makes this the calling thread's current device."""

    def collate(self, layout: Layout, requests: list[Request], max_bytes: int) -> Batch:
        return layout.collate(requests, max_bytes)

    def fetch(self, results: dict[str, Any], keep: bool = False) -> Callable[[], Mapping[str, Any]]:
        """Starts to bring results to the host, and returns a function that waits for them."""
        for name, value in results.items():
            if isinstance(value, torch.Tensor) and not (value.is_cpu or keep):
                results[name] = value.detach().cpu()  # the model uses a device of its own
        return lambda: results

    def settle(self) -> None:
        """Waits until tensors that stay on the device are ready for another process."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()


def check_device(device: str | torch.device) -> torch.device:
    device = torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ConfigError(f"the device is {device}, expected cpu or cuda")
    if not torch.cuda.is_available():
        reason = "finds no GPU" if torch.version.cuda else "was built without CUDA"
        raise ConfigError(
            f"the model is placed on {device}, but torch {torch.__version__} {reason}. Install a "
            "CUDA build of torch, or write in config.pbtxt: instance_group [{ kind: KIND_CPU }]"
        )
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= torch.cuda.device_count():
        raise ConfigError(
            f"the device is {device}, but torch sees {torch.cuda.device_count()} GPUs"
        )
    return device


def open_device(device: str | torch.device, warn: Callable[[str], None]) -> Device:
    device = check_device(device)
    if device.type == "cpu":
        return Device(device)
    from .cuda import CudaDevice

    return CudaDevice(device, warn)
