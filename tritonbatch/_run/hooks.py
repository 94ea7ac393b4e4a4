"""The user's functions, in the order that a request meets them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._tensors.batch import Batch


@dataclass(frozen=True, kw_only=True)
class Hooks:
    check: Callable[[Batch], Any] | None = None  # one request
    read: Callable[[Batch], Mapping[str, Any]] | None = None  # one request; may change its rows
    preprocess: Callable[[Batch], Mapping[str, Any]] | None = None  # many rows, not yet padded
    predict: Callable[[Batch], Any]  # one call
    postprocess: Callable[[Any, Batch], Any] | None = None  # one call, not yet trimmed
    write: Callable[[Batch], Mapping[str, Any]] | None = None  # one request's outputs


def with_parameters(values: Mapping[str, Any], parameters: Mapping[str, Any]) -> Batch:
    """The mapping that a hook receives."""
    batch = Batch(values)
    batch.parameters = dict(parameters)
    return batch
