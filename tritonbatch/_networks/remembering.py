"""Keeps the result of a race in the user's cache folder, so that later loads skip it and agree."""

import contextlib
import hashlib
import os
import re
import tempfile
import zlib
from pathlib import Path

import torch
from torch import nn

from .. import _layers


class Choices:
    """The choice for one network, question, processor and version. A cache that is damaged or
    cannot be written costs only time, since whoever reads a choice checks it like any other."""

    def __init__(self, net: nn.Module, *question: object) -> None:
        weights = [(name, w.shape, w.dtype, w.device.type) for name, w in net.named_parameters()]
        versions = (torch.__version__, zlib.crc32(Path(_layers.__file__).read_bytes()))
        facts = (net, weights, question, _processor(net), torch.get_num_threads(), versions)
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        folder = os.environ.get("TRITONBATCH_CACHE") or Path(home, "tritonbatch")
        self._path = Path(folder, hashlib.sha256(repr(facts).encode()).hexdigest()[:32])
        self._is_stale = False

    def read(self) -> str:
        """The name that was chosen, or "" if there is none."""
        with contextlib.suppress(OSError, ValueError), self._path.open() as file:
            self._is_stale = True  # Whoever goes on to write has found it of no use.
            return file.read(100)
        return ""

    def write(self, name: str) -> str:
        """Returns the name, or that of another load which has raced at the same time."""
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            if self._is_stale:
                self._path.unlink()
            with tempfile.NamedTemporaryFile("w", dir=self._path.parent) as file:
                file.write(name)
                file.flush()
                os.link(file.name, self._path)  # It fails if the other load was first.
        return self.read() or name


def _processor(net: nn.Module) -> object:
    if (device := next(net.parameters()).device).type == "cuda":
        return torch.cuda.get_device_name(device)
    described = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    return re.findall(r"(?m)^(?:model|cpu family|flags|Features|CPU part).*", described)
