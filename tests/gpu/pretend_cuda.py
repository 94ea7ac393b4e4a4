"""A pretend CUDA device with real values, for a CPU build of torch.

    with PretendCuda() as gpu:
        net, ids = net.to("cuda"), ids.to("cuda")
        gpu.reset()
        net(ids)
        print(gpu.launches, gpu.syncs, gpu.largest_bytes)

A device tensor is a CPU tensor whose storage is marked. Code sees "cuda:0" and takes its CUDA
branches, also on threads that it starts inside the block, while the CPU does the arithmetic.

It can show: the number of launches (an operator or a copy is one) and of waits for the device;
the bytes of tensors; host and device tensors mixed; device-side asserts, after which nothing
works; attention that CUDA would leave to the math kernel, which stores every score; and CUDA
graphs, which repeat their operators on the same tensors, and in which nothing may wait.

It cannot show: speed, a GPU's rounding or random numbers, a kernel's own workspace, races between
streams or with a non-blocking copy, autocast, torch.compile, or any real CUDA kernel.
Native code is refused a device tensor, so the library pads with torch in place of its own kernel.
An assert is raised at once, where CUDA raises it at a later call. An operator that torch builds
from others counts as it does on the CPU, so `one_hot` has waits that a GPU would not. The rules
have not been compared with a GPU.
"""

import contextlib
import itertools
import math
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
MEMORY_BYTES = 16 << 30
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_NO_KERNEL = re.compile(r"(new_)?empty|(_unsafe_view|set_|resize_)$")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
_DLPACK_SHORTCUT = "__dlpack_c_exchange_api__"
_FROM_DATA = ("tensor", "as_tensor", "asarray", "new_tensor")
_ATTRIBUTES = {"device": CUDA, "is_cuda": True, "is_cpu": False, "get_device": 0}
# The CPU's words for the faults that a CUDA kernel finds with an assert.
_ASSERTS = re.compile(r"index.* out of (range|bounds)|probability tensor|invalid multinomial", re.I)


class PretendCuda(contextlib.ExitStack):
    """The device, and what it has counted since `reset`.

    Attributes:
        waits: The host's waits for the device, by cause. A blocking upload is one too.
        math_attention: The calls that only the math kernel accepts, by reason.
        fault: The assert that has killed the device, if one has. `reset` does not clear it.
    """

    def __init__(self) -> None:
        super().__init__()
        self.fault, self.live_bytes = "", 0
        self.captured: list[Any] | None = None  # The operators of the graph that is being recorded.
        self.reset()

    def reset(self) -> None:
        self.launches, self.largest_bytes, self.peak_bytes = 0, 0, self.live_bytes
        self.uploads = self.replays = 0
        self.waits: Counter[str] = Counter()
        self.math_attention: Counter[str] = Counter()

    @property
    def syncs(self) -> int:
        return self.waits.total()

    def __enter__(self) -> "PretendCuda":
        start = threading.Thread.start

        def start_with_modes(thread: threading.Thread) -> None:  # A mode holds for one thread only.
            thread.run = self._modes()(thread.run)  # type: ignore[method-assign]
            start(thread)

        self.enter_context(mock.patch.object(threading.Thread, "start", start_with_modes))
        self.enter_context(mock.patch.object(torch, "Generator", _Generator))
        # Without this shortcut, native code has to ask for a tensor through `__dlpack__`.
        self.enter_context(mock.patch.object(Tensor, _DLPACK_SHORTCUT, None, create=True))
        self.enter_context(mock.patch.multiple(torch.cuda, **_runtime(self)))
        self.enter_context(self._modes())
        return self

    @contextlib.contextmanager
    def _modes(self) -> Iterator[None]:
        with _Kernels(self) as kernels, _Calls(self, kernels):
            yield

    def check(self) -> None:
        if self.fault:
            raise RuntimeError(f"CUDA error: device-side assert triggered ({self.fault})")

    def wait(self, cause: str) -> None:
        self.check()
        if self.captured is not None:
            raise RuntimeError(f"CUDA error: operation not permitted when capturing ({cause})")
        self.waits[cause] += 1

    def allocate(self, size: int) -> None:
        self.live_bytes += size
        self.largest_bytes = max(self.largest_bytes, size)
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def free(self, size: int) -> None:
        self.live_bytes -= size


class _Calls(TorchFunctionMode):
    """Sees torch's Python API. It answers where a tensor is, and turns "cuda" into the CPU."""

    def __init__(self, gpu: PretendCuda, kernels: "_Kernels") -> None:
        super().__init__()
        self._gpu, self._kernels = gpu, kernels

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        resident = any(map(_is_resident, _tensors([*args, *kwargs.values()])))
        if name in ("__get__", "get_device"):
            name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
            return _ATTRIBUTES[name] if resident and name in _ATTRIBUTES else func(*args)
        if set(types) - {Tensor, torch.nn.Parameter} and torch._C._is_torch_function_enabled():
            return NotImplemented  # The subclass goes first, and its own calls come back here.
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._to(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if resident and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu()")
        if resident and name == "__dlpack__":
            raise BufferError("native code cannot read a tensor on the pretend device")
        if resident and name == "tolist":
            self._gpu.wait("tolist")
        if resident and func is scaled_dot_product_attention:
            self._note_attention(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type != "meta":
            resident, kwargs["device"] = torch.device(kwargs["device"]).type == "cuda", CPU
        random = kwargs.get("generator")
        if random is not None and (random.device == CUDA) != resident:
            raise RuntimeError(f"Expected another device type for generator than {random.device}")
        result = self._placed(resident, func, *args, **kwargs)
        if name in _FROM_DATA and resident != _is_resident(result):  # It is built on the host.
            return self._to("to", result, CUDA if resident else CPU)
        return result

    def _placed(self, resident: bool, func: Callable[..., Any], /, *args: Any, **more: Any) -> Any:
        before, self._kernels.makes_resident = self._kernels.makes_resident, resident
        try:
            return func(*args, **more)
        finally:
            self._kernels.makes_resident = before

    def _to(self, name: str, tensor: Tensor, *args: Any, copy: bool = False, **more: Any) -> Any:
        if name in ("cpu", "cuda"):
            args, more = (name,), {"non_blocking": more.get("non_blocking", False)}
        form = more.pop("memory_format", torch.preserve_format)
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **more)
        if args and isinstance(args[0], Tensor) and _is_resident(args[0]):
            device = CUDA
        resident = _is_resident(tensor) if device is None else device.type == "cuda"
        options = {"device": CPU if resident else device, "dtype": dtype, "memory_format": form}
        if resident == _is_resident(tensor):
            return self._placed(resident, tensor.to, **options, copy=copy)
        target = self._placed(resident, torch.empty_like, tensor, **options)
        return target.copy_(tensor, non_blocking)

    def _note_attention(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *_: Any, **__: Any
    ) -> None:
        """Flash takes grouped heads but no mask or FP32. The efficient kernel is the reverse."""
        is_flash = attn_mask is None and query.itemsize == 2 and query.shape[-1] <= 256
        if query.ndim != 4 or query.dtype == torch.float64:
            reason = "not 4 axes, or FP64"
        elif not is_flash and query.shape[1] != key.shape[1]:
            reason = "grouped heads, with a mask or in FP32"
        elif not is_flash and query.shape[-1] * query.itemsize % 16:
            reason = "an unaligned head size"
        else:
            return
        self._gpu.math_attention[reason] += 1
        scores = math.prod(query.shape[:-1]) * key.shape[-2] * max(query.itemsize, 4)
        self._gpu.allocate(scores)
        self._gpu.free(scores)


class _Kernels(TorchDispatchMode):
    """Sees each operator. It applies CUDA's rules, counts, and marks the results."""

    def __init__(self, gpu: PretendCuda) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gpu = gpu
        self.makes_resident = False  # Where the current call puts the tensors that it creates.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        gpu, kwargs, name = self._gpu, kwargs or {}, func.overloadpacket.__name__
        given = list(_tensors([*args, *kwargs.values()]))
        reads = any(map(_is_resident, given))
        writes = self.makes_resident if "device" in kwargs else reads
        if not (reads or writes):
            return func(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:  # In inference mode, an operator that is made of others arrives whole.
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        if func.is_view or (torch.Tag.inplace_view in func.tags and name != "set_"):
            return func(*args, **kwargs)
        if not _NO_KERNEL.match(name):
            gpu.check()
            gpu.launches += 1
            gpu.uploads += name == "copy_" and _is_resident(args[0]) and not _is_resident(args[1])
            if reads and (cause := _cause_of_wait(func, name, args, kwargs, given)):
                gpu.wait(cause)
        known = [each.untyped_storage() for each in given]
        try:
            result = _STAND_INS.get(name, func)(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if name == "_assert_async" or _ASSERTS.search(str(error)):
                gpu.fault = f"{name}: {error}"
                gpu.check()
            raise
        if gpu.captured is not None and not _NO_KERNEL.match(name):
            gpu.captured.append((_STAND_INS.get(name, func), args, kwargs, result))
        for storage in (each.untyped_storage() for each in _tensors([result]) if writes):
            if not (hasattr(storage, "is_resident") or any(storage is each for each in known)):
                vars(storage)["is_resident"] = True
                gpu.allocate(storage.nbytes())
                weakref.finalize(storage, gpu.free, storage.nbytes())
        return result


def _cause_of_wait(func: Any, name: str, args: Any, kwargs: Any, given: list[Tensor]) -> str:
    """Why an operator makes the host wait, if it does. Raises if it may not mix its tensors."""
    if name == "copy_":
        is_blocking = not (args[2:] and args[2]) and _is_resident(args[0]) != _is_resident(args[1])
        return ("upload" if _is_resident(args[0]) else "download") if is_blocking else ""
    # A host scalar goes along as an argument, and host indices are uploaded.
    indices = list(_tensors(args[1])) if name in _INDEXING and _is_resident(args[0]) else []
    for each in given:
        if each.ndim and not (_is_resident(each) or any(each is index for index in indices)):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
    if indices:
        is_fill = name != "index" and len(indices) == 1 and not _is_resident(args[2])
        if not all(map(_is_resident, indices)):
            return "upload"
        return "mask" if not is_fill and any(each.dtype == torch.bool for each in indices) else ""
    reads_values = _READS_VALUES.intersection(func.tags) and kwargs.get("output_size") is None
    return name.replace("_local_scalar_dense", "item") if reads_values else ""


def _by_rows(
    query: Tensor, offsets: Tensor, keys_of: Any, scale: Any, before: int, after: int
) -> Tensor:
    """Takes `[tokens, heads, size]`. A row's queries are its last tokens. As on a GPU, a token that
    lies in no row gets whatever the memory holds."""
    mixed = torch.full_like(query, math.nan, memory_format=torch.contiguous_format)
    for row, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        if start < end:
            q, k, v = (each.transpose(0, 1) for each in (query[start:end], *keys_of(row)))
            ahead = (
                torch.arange(k.shape[1]) - torch.arange(k.shape[1] - len(q[0]), k.shape[1])[:, None]
            )
            mask = ((ahead >= -before) | (before < 0)) & ((ahead <= after) | (after < 0))
            found = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
            mixed[start:end] = found.transpose(0, 1)
    return mixed


def _require(holds: Any, what: str) -> None:
    if not holds:
        raise RuntimeError(f"the CUDA kernel needs {what}")


def _require_offsets(queries: Tensor, keys: Tensor, most_queries: int, most_keys: int) -> None:
    _require(queries.dtype == keys.dtype == torch.int32, "offsets in int32")
    _require(queries.diff().max() <= most_queries and keys.diff().max() <= most_keys, "true maxima")


def _efficient_attention(*args: Any, scale: Any = None, window_size: int = 0) -> tuple[Any, ...]:
    """Stands in for the kernel behind nested tensors. Its mask 1 is causal from the first key."""
    query, key, value, _, query_offsets, key_offsets, *maxima, _, mask = args
    _require_offsets(query_offsets, key_offsets, *maxima)
    _require(query.shape[2] == key.shape[2], "as many heads of keys as of queries")
    _require(mask != 1 or torch.equal(query_offsets, key_offsets), "mask 2 for a cache")
    starts = key_offsets.tolist()

    def keys_of(row: int) -> Any:
        return (each[0, starts[row] : starts[row + 1]] for each in (key, value))

    mixed = _by_rows(query[0], query_offsets, keys_of, scale, window_size - 1, 0 if mask else -1)
    return mixed[None], *[torch.empty(0)] * 3, *maxima


def _flash_attention(*args: Any) -> tuple[Tensor, ...]:
    """Stands in for FlashAttention 2, which may read its keys from pages."""
    query, key, value, query_offsets, key_offsets, most_queries, most_keys, *rest = args
    _, scale, window, _, counts, table, _ = (*rest, *[None] * (7 - len(rest)))
    _require_offsets(query_offsets, key_offsets, most_queries, most_keys)
    _require(query.itemsize == 2 and query.shape[2] % 8 == 0, "half precision, in eights")
    _require(table is None or key.shape[1] % 256 == 0, "pages of a multiple of 256 tokens")
    _require(table is None or table.dtype == counts.dtype == torch.int32, "pages in int32")
    starts = key_offsets.tolist()

    def keys_of(row: int) -> Any:
        if table is None:
            return (each[starts[row] : starts[row + 1]] for each in (key, value))
        pages = table[row, : math.ceil(counts[row] / key.shape[1])]
        return (each[pages].flatten(0, 1)[: counts[row]] for each in (key, value))

    mixed = _by_rows(query, query_offsets, keys_of, scale, *window or (-1, -1))
    return mixed, torch.empty(0), torch.empty(0)


_STAND_INS: dict[str, Callable[..., Any]] = {
    "_efficient_attention_forward": _efficient_attention,
    "_varlen_attn": _flash_attention,
}


class _Graph:
    """It repeats its operators on the very same tensors, and so knows nothing else of a call."""

    def __init__(self, gpu: PretendCuda) -> None:
        self._gpu, self._operators = gpu, list[Any]()

    def capture_begin(self, *_: Any, **__: Any) -> None:
        self._gpu.captured = self._operators

    def capture_end(self) -> None:
        self._gpu.captured = None

    def replay(self) -> None:
        self._gpu.check()
        self._gpu.launches, self._gpu.replays = self._gpu.launches + 1, self._gpu.replays + 1
        with _disable_current_modes(), torch._C.DisableTorchFunction(), torch.inference_mode():
            for function, args, kwargs, recorded in self._operators:
                results = _tensors([function(*args, **kwargs)])
                for place, result in zip(_tensors([recorded]), results, strict=True):
                    place.copy_(result)


class _Generator(torch.Generator):
    """A CPU generator that says it is on the device it was made for."""

    device = CPU

    def __new__(cls, device: Any = CPU) -> "_Generator":
        made = super().__new__(cls)
        made.device = CUDA if torch.device(device).type == "cuda" else CPU
        return made


def _runtime(gpu: PretendCuda) -> dict[str, Any]:
    """What replaces parts of `torch.cuda`. Work is done at once, so a wait is only counted."""

    def returning(value: Any) -> Callable[..., Any]:
        return lambda *_, **__: value

    class Queue(contextlib.nullcontext[None]):
        """An event, a stream, or the context that selects a stream or a device."""

        cuda_stream, enter_result = 0, None
        __init__ = record = wait = wait_event = wait_stream = returning(None)

        def synchronize(self, device: Any = None) -> None:
            gpu.wait("synchronize")

        def query(self) -> bool:
            gpu.check()
            return True

        def record_event(self, event: Any = None) -> Any:
            gpu.check()
            return event or Queue()

    queues = ("Event", "Stream", "current_stream", "default_stream", "stream", "device")
    ignored = ("set_device", "empty_cache", "get_rng_state", "set_rng_state", "manual_seed_all")
    return {
        **dict.fromkeys(queues, Queue),
        **dict.fromkeys((*ignored, "seed_all", "graph_pool_handle"), returning(None)),
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), returning(True)),
        "is_current_stream_capturing": lambda: gpu.captured is not None,
        "CUDAGraph": lambda: _Graph(gpu),
        "get_device_name": returning("a pretend GPU"),
        "device_count": returning(1),
        "current_device": returning(0),
        "get_device_capability": returning((8, 0)),
        "synchronize": Queue().synchronize,
        "mem_get_info": lambda *_: (MEMORY_BYTES - gpu.live_bytes, MEMORY_BYTES),
    }


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _is_resident(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return tensor.layout is torch.strided and hasattr(tensor.untyped_storage(), "is_resident")
