"""Weights that are made from a network's own, such as packed ones, and that follow its changes.

torch counts no write through `.data` or to an inference tensor. But it can mark a tensor's memory
as copy-on-write, and it clears that mark whenever any alias asks for the memory to write to it.
With no second owner nothing is ever copied, so the mark serves as a dirty bit.
"""

import contextlib
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .modes import modes

_is_unwritten = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_marking = threading.Lock()
_OWNERS = 2  # A weight's memory belongs to the weight, and to the Python object of its storage.


class ReleasedWeight(nn.Parameter):
    """A weight whose values only a derived one still holds. It keeps the stamp that it had."""

    last_stamp: object


def may_replace(tensor: torch.Tensor) -> bool:
    """Whether a faster operator may stand in for torch's own, which alone serves autograd,
    autocast, tracing and `vmap`, and which the self-check compares with."""
    is_bare = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    if (
        not is_bare
        or tensor.is_nested
        or torch.is_grad_enabled()
        or torch._C._is_any_autocast_enabled()
    ):
        return False
    if torch.compiler.is_compiling():
        return modes.in_region  # Any other compiled code would miss a change to the weights.
    return not (
        modes.plain or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    )


def has_plain_weights(layer: nn.Module) -> bool:
    """A layer that is pruned, parametrized or quantised has other kinds of weights."""
    weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias", False)
    is_dense = type(weight) is nn.Parameter and weight.layout is torch.strided
    is_dense = is_dense or isinstance(weight, ReleasedWeight)
    return is_dense and (bias is None or type(bias) is nn.Parameter)


class Derived:
    """Calls `make` when its result is first needed, and again after any change to a weight of the
    `sources`. If a change could go unseen, it calls `make` every time."""

    def __init__(self, sources: Sequence[nn.Module], make: Callable[..., Any]) -> None:
        self._tables = [table for each in sources for table in (each._parameters, each._buffers)]
        self._make = make
        self._held: tuple[list[Any] | None, Any] = (None, None)

    def __getstate__(self) -> dict[str, Any]:
        """Packed weights cannot be copied or pickled, so a copy makes its own."""
        return vars(self) | {"_held": (None, None)}

    def get(self, *hints: Any) -> Any:
        stamps, value = self._held  # One record, so that threads may overlap.
        if torch.compiler.is_compiling():
            return value  # The compiled region has brought it up to date.
        found = [stamp(w) for table in self._tables for w in table.values() if w is not None]
        if found != stamps:
            with torch.inference_mode(False), torch.no_grad():
                value = self._make(*hints)
            self._held = found, value
        return value


def stamp(weight: torch.Tensor) -> object:
    """Two stamps are equal only if the weight has had the same values in between."""
    if issubclass(type(weight), ReleasedWeight):  # torch makes `isinstance` slow for a parameter.
        return vars(weight)["last_stamp"]
    storage = weight.untyped_storage()
    if not (_is_unwritten(weight) and hasattr(storage, "tritonbatch_version")):
        with _marking:
            # The version lies on the storage, since several layers and networks may watch it.
            vars(storage)["tritonbatch_version"] = object()
            with contextlib.suppress(RuntimeError, OSError):  # Unmarked, it always looks written.
                _mark(weight)
    version = vars(storage)["tritonbatch_version"]
    return version, weight.storage_offset(), weight.shape, weight.stride(), weight.dtype


def is_sole_owner(weight: torch.Tensor) -> bool:
    """Whether no other tensor is a view of its memory."""
    storage = weight.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) <= _OWNERS)


def _mark(weight: torch.Tensor) -> None:
    storage: Any = weight.untyped_storage()
    if not storage.resizable():  # NumPy or a file shares the memory, and writes without asking.
        if _is_mapped_from_file(storage):
            # Only torch's own memory can be marked. Another thread may still read the mapping.
            other = storage.tritonbatch_mapping = storage.clone()
            if hasattr(storage, "_swap_data_ptr_"):
                storage._swap_data_ptr_(other)
            else:
                weight.data = weight.detach().clone()
        elif not is_sole_owner(weight):
            return
    torch._lazy_clone(weight.detach())


def _is_mapped_from_file(storage: torch.UntypedStorage) -> bool:
    """Whether the memory is a private mapping of a file, as that of a loaded checkpoint is."""
    address = storage.data_ptr()
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, _, rest = line.partition(" ")
        start, _, end = span.partition("-")
        if address < int(end, 16):
            permissions, _, _, inode = rest.split()[:4]
            return address >= int(start, 16) and permissions.endswith("p") and inode != "0"
    return False
