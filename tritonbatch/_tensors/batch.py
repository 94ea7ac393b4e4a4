"""The batch that a model receives."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from numpy.typing import NDArray


class Batch(dict[str, Any]):
    """A dict from name to torch tensor (BYTES: NumPy object array), rows first.

    Attributes:
        parameters: The `group_by` parameters that the batch's requests sent.
        context: A dict for each row, as decoders and the input hook left it. Empty without them.
    """

    parameters: Mapping[str, Any] = MappingProxyType({})
    context: Sequence[dict[str, Any]] = ()
    _layout: Any  # The Layout that collated it.
    _shapes: list[NDArray[Any]]  # For each input, the shape that each request sent.


def hook_argument(
    values: Mapping[str, Any], parameters: Mapping[str, Any], context: Sequence[Any] = ()
) -> Batch:
    """The mapping that a hook receives. Its parameters are a copy, which the hook may change."""
    batch = Batch(values)
    batch.parameters, batch.context = dict(parameters), context
    return batch
