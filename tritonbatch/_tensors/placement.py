"""Chooses the device for a model, and imports only what that device needs."""

from collections.abc import Callable
from typing import Any

from .arrays import torch_module
from .device import Device, TorchDevice


def open_device(name: Any, warn: Callable[[str], None], arrays: str = "torch") -> Device:
    if arrays == "numpy":
        return Device(name)  # Its batches are on the host, wherever the model computes.
    device = torch_module().check_device(name)
    if device.type == "cpu":
        return TorchDevice(device)
    from .cuda import open_gpu

    return open_gpu(device, warn)
