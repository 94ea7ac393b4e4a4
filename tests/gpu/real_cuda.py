"""Counts on a real GPU what the pretend one counts, so that the same tests can hold both to it."""

import contextlib
import warnings
from collections import Counter
from unittest import mock

import torch
from pretend_cuda import _NO_KERNEL, _tensors
from torch.utils._python_dispatch import TorchDispatchMode


class RealCuda(contextlib.ExitStack):
    """It sees the calling thread only. torch itself reports each wait, as a warning."""

    def __enter__(self):
        def replay(graph, real=torch.cuda.CUDAGraph.replay):
            self.launches, self.replays = self.launches + 1, self.replays + 1
            real(graph)

        self._warnings = self.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        self.callback(torch.cuda.set_sync_debug_mode, "default")
        self.enter_context(mock.patch.object(torch.cuda.CUDAGraph, "replay", replay))
        self.reset()
        self.enter_context(_Counting(self))
        return self

    def reset(self):
        self.launches = self.uploads = self.replays = self.largest_bytes = 0
        self.math_attention = Counter()
        self._warnings.clear()

    @property
    def syncs(self):
        return sum("synchroniz" in str(each.message) for each in self._warnings)

    @property
    def fault(self):
        try:
            return torch.cuda.synchronize() or ""
        except RuntimeError as error:
            return str(error)


class _Counting(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        gpu, name = self._gpu, func.overloadpacket.__name__
        with self:
            if (result := func.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result, given = func(*args, **kwargs or {}), list(_tensors(args))
        made = [each for each in _tensors([result]) if each.is_cuda]
        if made and not func.is_view:
            gpu.launches += not _NO_KERNEL.match(name)
            gpu.uploads += name in ("copy_", "_to_copy") and given[-1].is_cpu
            gpu.largest_bytes = max(
                gpu.largest_bytes, *(0 if name[-1] == "_" else x.nbytes for x in made)
            )
        return result
