"""The batch that a model receives."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from .layout import Layout


class Batch(dict[str, Any]):
    """A dict from name to torch tensor (BYTES: NumPy object array), rows first.

    Attributes:
        parameters: The `group_by` parameters that the batch's requests sent.
        context: A dict for each row, as decoders and the input hook left it. Empty without them.
    """

    parameters: Mapping[str, Any] = MappingProxyType({})
    context: Sequence[dict[str, Any]] = ()
    _layout: "Layout"
    _shapes: list[NDArray[Any]]  # for each input, the shape that each request sent
