"""The batch that a model receives."""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Batch(dict[str, Any]):
    """A dict from name to torch tensor, rows first. BYTES, and with `arrays="numpy"` all
    inputs, are NumPy arrays.

    Attributes:
        parameters: The `group_by` parameters that the batch's requests sent.
        context: A dict for each row, as decoders and the input hook left it. Empty without them.
        row_parameters: For each row, all the parameters of its request.
    """

    parameters: Mapping[str, Any] = MappingProxyType({})
    context: Sequence[dict[str, Any]] = ()
    _layout: Any  # The Layout that collated it.
    _shapes: list[NDArray[Any]]  # For each input, the shape that each request sent.
    _senders: Sequence[tuple[Any, int]] = ()  # Parameters, and the rows that have them.

    @functools.cached_property
    def row_parameters(self) -> list[dict[str, Any]]:
        senders = self._senders
        if not senders and hasattr(self, "_shapes"):
            senders = [({}, int(self._shapes[0][:, 0].sum()))]
        return [parameters.copy() for parameters, rows in senders for _ in range(rows)]


class Results(Batch):
    """What `fan_in` gets: the results of all rows that one request became, in order.

    Attributes:
        parameters: All of the request's parameters.
        inputs: The request's inputs, as it sent them.
        rows: For each row that it sent, the slice of the results that came of it.
    """

    inputs: Mapping[str, Any]
    rows: list[slice]

    def __missing__(self, name: str) -> Any:
        if self:
            raise KeyError(name)
        return np.empty(0, np.float32)  # With no rows, `predict` was never asked for its keys.


def hook_argument(values: Mapping[str, Any], parameters: Any, context: Sequence[Any] = ()) -> Batch:
    """The mapping that a hook receives. Its parameters are a copy, which the hook may change."""
    batch = Batch(values)
    batch.parameters, batch.context = parameters.copy(), context
    return batch
