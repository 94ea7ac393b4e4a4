"""All that the library does with torch, apart from CUDA's own part in cuda.py.

It is imported only for a model that uses torch, or when a torch tensor turns up.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.dlpack import to_dlpack

from .. import _kernel
from .._errors import ConfigError
from .._spec.dtypes import BF16, BYTES, DTYPES, dtype_of
from .._spec.fields import InputField
from .._spec.options import round_up

from_numpy, inference_mode, threads = torch.from_numpy, torch.inference_mode, torch.get_num_threads
set_threads = torch.set_num_threads
TORCH_DTYPES = {
    dtype: getattr(torch, dtype.storage.name) for dtype in DTYPES.values() if dtype is not BYTES
}


def check_device(name: Any) -> torch.device:
    device = torch.device(name)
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


def activate(device: torch.device) -> torch.device:
    """Makes a GPU the calling thread's current one."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def has_gpu() -> bool:
    return torch.cuda.is_available()


def synchronize() -> bool:
    """Waits for the current GPU. Returns whether this process uses one."""
    if used := torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return bool(used)


def for_inference(model: Any, device: Any) -> Any:
    """A torch module on the device and in evaluation mode. Any other model stays as it is."""
    return model.to(device).eval() if isinstance(model, torch.nn.Module) else model


def to_tensor(array: Any) -> Any:
    """A tensor that shares the array's memory where it can. Object arrays stay as they are."""
    if isinstance(array, torch.Tensor) or array.dtype.kind == "O":
        return array
    if not (array.flags.aligned and array.flags.writeable and min(array.strides, default=0) >= 0):
        array = array.copy()
    if array.dtype == BF16.storage:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_tensor(tensor: torch.Tensor) -> Any:
    """A NumPy array that shares a host tensor's memory. A tensor on a GPU stays a tensor."""
    if tensor.requires_grad:
        tensor = tensor.detach()
    dtype = dtype_of(tensor.dtype)
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise TypeError("is a sparse or nested tensor, expected a dense one")
    tensor = tensor.resolve_neg()
    if not tensor.is_cpu:
        return tensor
    return tensor.view(torch.int16).numpy().view(dtype.storage) if dtype is BF16 else tensor.numpy()


def from_capsule(capsule: Any, device: Any, copy: bool) -> Any:
    """A DLPack tensor on `device`. Without `copy`, it is a view if it was there already."""
    return from_tensor(torch.from_dlpack(capsule).to(device, copy=copy))


def to_capsule(tensor: torch.Tensor) -> Any:
    """A dense tensor for Triton, which ignores the stride of axis 0."""
    capsule = to_dlpack(tensor.contiguous())
    if not tensor.numel():  # torch gives an empty tensor strides that Triton refuses.
        _kernel.drop_strides(capsule)
    return capsule


def stack(rows: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.stack(list(rows))


def empty_bytes(size: int, device: torch.device) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device=device)


def extremes(tensors: Sequence[torch.Tensor]) -> list[list[Any]]:
    """The least and the greatest value of each of some tensors of one type, in one copy."""
    if not tensors:
        return []
    dtype, offset = dtype_of(tensors[0].dtype), 0
    if dtype.kind == "b":
        tensors = [each.view(torch.uint8) for each in tensors]
    elif dtype.kind == "u" and dtype.storage.itemsize > 1:
        # torch has few operations for these types. Flipping the top bit gives signed numbers that
        # are in the same order.
        signed, offset = TORCH_DTYPES[DTYPES[dtype.name[1:]]], (dtype.range[1] + 1) // 2
        tensors = [each.view(signed) ^ -offset for each in tensors]
    pairs = torch.stack([torch.stack(each.aminmax()) for each in tensors]).tolist()
    return [[value + offset for value in pair] for pair in pairs]


def resize(pixels: NDArray[np.uint8], size: tuple[int, int], mode: str) -> NDArray[np.uint8]:
    """An `[H, W, channels]` image at another size, antialiased as in Pillow but faster."""
    source = torch.from_numpy(np.require(pixels, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    result = torch.nn.functional.interpolate(source, size, mode=mode, antialias=True)
    resized: NDArray[np.uint8] = result[0].permute(1, 2, 0).numpy()
    return resized


def _window(sizes: Sequence[int], padded: Sequence[int], left: bool) -> list[slice]:
    pairs = zip(sizes, padded, strict=True)
    return [slice(whole - size, whole) if left else slice(size) for size, whole in pairs]


def pad(parts: Sequence[Any], field: InputField, device: torch.device) -> torch.Tensor:
    """What the kernel makes of one input's tensors, without the mask and the lengths."""
    parts = list(map(to_tensor, parts))
    if field.declared.packed:
        return torch.cat([part.flatten(0, 1).to(device) for part in parts])
    dims = list(field.dims)
    for axis in field.axes:
        dims[axis - 1] = round_up(max(part.shape[axis] for part in parts), field.allowed)
    rows = [len(part) for part in parts]
    value = to_tensor(field.pad)
    result = torch.empty((sum(rows), *dims), dtype=value.dtype, device=device).fill_(value[0])
    for place, part in zip(result.split(rows), parts, strict=True):
        window = _window(part.shape[1:], dims, field.declared.side == "left")
        place[(slice(None), *window)].copy_(part)
    return result


def cut(
    tensor: torch.Tensor,
    shapes: list[list[int]],
    left: bool,
    flat: bool,
    wanted: Sequence[bool] | None,
) -> list[Any]:
    """What the kernel's `split` makes of an array. Every part is a dense copy."""
    counts = [shape[0] * shape[1] if flat else shape[0] for shape in shapes]
    parts: list[Any] = [None] * len(shapes)
    for index, (rows, shape) in enumerate(zip(tensor.split(counts), shapes, strict=True)):
        if wanted is None or wanted[index]:
            window = _window(shape[1 + flat :], tensor.shape[1:], left)
            part = rows[(slice(None), *window)].clone(memory_format=torch.contiguous_format)
            parts[index] = part.view(shape)
    return parts
