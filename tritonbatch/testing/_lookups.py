"""Finds inputs that index a table and have no bounds. On a GPU, an id beyond the table would kill
the CUDA context, and with it every later request."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..client import InferenceError
from ..client._arrays import to_requests
from ._local import LocalModel, Request
from ._variant import find_instance, in_one_call

_MOST_TABLES = 8


def unbounded_ids(model: LocalModel, request: Request) -> Iterator[tuple[str, int]]:
    """Each such input with its greatest valid id. `request` is one that the model answers."""
    instance = find_instance(model)
    if not instance or "torch" not in sys.modules or model._config.sequences:
        return
    if instance.engine.device.is_asynchronous:
        return  # The trial itself would kill the context.
    declared = instance.engine.signature.inputs
    arrays = to_requests(request.inputs, model._config)[0][0]
    suspects = [
        name
        for name, array in arrays.items()
        if array.dtype.kind in "iu"
        and array.size
        and not (name in declared and (declared[name].bounds or declared[name].decode))
    ]

    def fails_with(name: str, value: int) -> bool:
        changed = arrays[name].copy()
        changed.flat[0] = value
        (reply,) = model.execute([Request(arrays | {name: changed}, parameters=request.parameters)])
        return isinstance(reply, InferenceError) and reply.code == "INTERNAL"

    if not suspects:
        return
    with in_one_call(model, {}, lambda batch: None):  # It computes on this thread.
        sizes = _table_sizes(lambda: model.execute([request]))
        found = {
            name: size - 1
            for name in suspects
            for size in sizes
            if size <= np.iinfo(arrays[name].dtype).max
            and fails_with(name, size)
            and not fails_with(name, size - 1)
        }
    yield from found.items()


def _table_sizes(work: Callable[[], object]) -> list[int]:
    """The rows of the largest tables that the work looks something up in."""
    torch, sizes = sys.modules["torch"], set()
    functional = torch.nn.functional

    class Watch(torch.overrides.TorchFunctionMode):  # type: ignore[name-defined, misc]
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function in (functional.embedding, functional.embedding_bag):
                sizes.add(len(args[1]))
            elif function is torch.Tensor.__getitem__ and torch.is_tensor(args[1]):
                sizes.update(args[0].shape[:1])
            return function(*args, **(kwargs or {}))

    with Watch():
        work()
    return sorted(sizes - {0})[-_MOST_TABLES:]
