"""A GPU made of CPU tensors, which is as slow and as unforgiving as a real one may be."""

import contextlib
import weakref

import torch

from tritonbatch import _kernel


class Mark:
    """Copies land only when an event after them is awaited, as late as a device might do them."""

    def __init__(self, channel):
        self.channel, self.copies = channel, len(channel.sizes)

    def query(self):
        self.channel.require_context()
        return self.channel.landed >= self.copies

    def synchronize(self):
        self.channel.finish(self.copies)


class Channel:
    """Torch tensors stand for rows on the device, and NumPy arrays for rows on the host."""

    device = torch.device("cpu")
    dlpack_type = 1
    current = contextlib.nullcontext

    def __init__(self):
        self.buffers, self.pinned, self.sizes, self.launches = [], [], [], 0
        self.pending, self.landed = [], 0
        self.dead = False
        self.freed_while_dead = 0  # On a real GPU, each of these would abort the process.

    def require_context(self):
        if self.dead:
            raise RuntimeError("CUDA error: device-side assert triggered")

    def is_resident(self, value):
        return isinstance(value, torch.Tensor)

    def adopt(self, value):
        return value

    def host_buffer(self, size, pinned):
        self.buffers.append(size)
        buffer = torch.full((size,), 0xAB, dtype=torch.uint8)
        if pinned:
            self.pinned.append(size)
            weakref.finalize(buffer, self._freed)
        return buffer

    def _freed(self):
        self.freed_while_dead += self.dead

    def copy(self, target, source):
        self.require_context()
        self.sizes.append(len(source))
        self.pending.append((target, source))

    def mark(self):
        self.require_context()
        return Mark(self)

    def finish(self, copies=None):
        self.require_context()
        while self.pending and (copies is None or self.landed < copies):
            target, source = self.pending.pop(0)
            with torch.inference_mode():
                target.copy_(source)
            self.landed += 1

    def launch(self, *arguments):
        self.finish()  # A stream runs in order.
        self.launches += 1
        _kernel.simulate(*arguments)
