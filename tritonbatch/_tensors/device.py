"""Where a model's tensors live: how a batch gets there, and how results come back."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from .. import _kernel
from .arrays import is_tensor, torch_module
from .batch import Batch
from .faults import is_out_of_memory, reports_dead_context
from .layout import Inputs, Layout, Verdict

# The planner has kept each call within max_bytes already.
NO_LIMIT = 2**62


class Device:
    """The host, for a model of NumPy arrays.

    Attributes:
        name: The device as the model's author sees it.
    """

    is_asynchronous = False  # Whether a call goes on after `predict` has returned.
    description = "on the CPU, padded by the host kernel"

    def __init__(self, name: Any) -> None:
        self.name = name

    def activate(self) -> None:
        """Makes this the calling thread's current device."""

    def expect_ragged_shapes(self) -> None:
        """Turns off what would take long to prepare for each new shape."""

    def inference(self) -> contextlib.AbstractContextManager[Any]:
        """The mode in which the author's code runs."""
        return contextlib.nullcontext()

    def inspect(self, layout: Layout, requests: list[Inputs]) -> list[Verdict]:
        return layout.inspect(requests)

    def collate(self, layout: Layout, requests: list[Inputs], max_bytes: int = NO_LIMIT) -> Batch:
        return layout.collate(requests, max_bytes)

    def place(self, array: Any) -> Any:
        """An array of the library's as a tensor of a batch. It may share its memory."""
        return array

    def fetch(self, results: dict[str, Any], keep: bool = False) -> Mapping[str, Any]:
        """Brings results to the host, unless they are to be kept where they are."""
        for name, value in results.items():
            if is_tensor(value) and not (value.is_cpu or keep):
                results[name] = value.detach().cpu()  # The model uses a device of its own.
        return results

    def settle(self) -> None:
        """Waits until the device has finished with every tensor that it was given."""

    def pacer(self) -> Callable[[], None] | None:
        """A function to call between layers, so that little work is queued on the device."""
        return None

    def is_lost(self, error: BaseException) -> bool:
        """Whether the error has killed this process's CUDA context."""
        return reports_dead_context(error)

    def abandon(self) -> bool:
        """Gives up on a lost device. Returns whether there really was one, since the words of an
        error alone must not disable a model."""
        return uses_cuda()


class TorchDevice(Device):
    """The host, for a model of torch tensors. `CudaDevice` builds on it."""

    def __init__(self, name: Any) -> None:
        super().__init__(name)
        self._torch = torch_module()
        _kernel.set_threads(self._torch.threads())

    def inference(self) -> contextlib.AbstractContextManager[Any]:
        mode: contextlib.AbstractContextManager[Any] = self._torch.inference_mode()
        return mode

    def collate(self, layout: Layout, requests: list[Inputs], max_bytes: int = NO_LIMIT) -> Batch:
        return layout.collate(requests, max_bytes, self._torch)

    def place(self, array: Any) -> Any:
        tensor = self._torch.to_tensor(array)
        return tensor.to(self.name) if is_tensor(tensor) else tensor

    def settle(self) -> None:
        self._torch.synchronize()

    def is_lost(self, error: BaseException) -> bool:
        # The device's own word decides where there is one, since a message may quote a client.
        try:
            return not self._torch.synchronize() and reports_dead_context(error)
        except RuntimeError as again:
            return not is_out_of_memory(again)


def uses_cuda() -> bool:
    return "libcuda.so" in Path("/proc/self/maps").read_text(errors="replace")
