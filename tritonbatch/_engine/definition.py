"""All that a model's author has written: the config, the declarations and the functions."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._spec.config import ModelConfig
from .._spec.declarations import Input, Output
from .._spec.options import Options
from .._spec.signature import Signature
from .._tensors.batch import Batch


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """The author's functions, in the order in which a request meets them."""

    check: Callable[[Batch], Any] | None = None  # Sees one request.
    read: Callable[[Batch], Mapping[str, Any]] | None = None  # Makes rows from one request.
    preprocess: Callable[[Batch], Mapping[str, Any]] | None = None  # Maps rows, before padding.
    predict: Callable[[Batch], Any]
    postprocess: Callable[[Any, Batch], Any] | None = None  # Maps a call's results, still padded.
    write: Callable[[Batch], Mapping[str, Any]] | None = None  # Makes one request's response.

    def parameter_users(self) -> list[str]:
        """The hooks that get all of a request's parameters, and may act on them."""
        names_in_check = getattr(getattr(self.check, "__code__", None), "co_names", ())
        used = {
            "input_fn": self.read,
            "output_fn": self.write,
            "check": "parameters" in names_in_check,
        }
        return [name for name, uses in used.items() if uses]


@dataclass(frozen=True)
class Definition:
    config: ModelConfig
    hooks: Hooks
    inputs: Mapping[str, Input] | None = None
    outputs: Mapping[str, Output] | None = None
    options: Options | None = None
    device: Any = "cpu"

    def signature(self) -> Signature:
        return Signature(
            self.config,
            self.inputs,
            self.outputs,
            self.options,
            makes_inputs=bool(self.hooks.read or self.hooks.preprocess),
            makes_outputs=bool(self.hooks.write),
            parameter_users=self.hooks.parameter_users(),
        )
