"""All that a model's author has written: the config, the declarations and the functions."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import ConfigError
from .._spec.config import ModelConfig
from .._spec.declarations import Input, Output, State
from .._spec.options import Options
from .._spec.signature import Signature
from .._tensors.batch import Batch, Results
from .awaiting import blocking


def refuse_generator(predict: Any) -> None:
    for function in (inspect.unwrap(predict), type(predict).__call__):
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(
                "predict yields, so its rows could not join or leave between steps. To stream, "
                "return one step at a time, keep the rest in tb.State, set "
                'tb.Options(until="done"), and add to the config: '
                "model_transaction_policy { decoupled: true }"
            )


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """The author's functions, in the order in which a request meets them."""

    check: Callable[[Batch], Any] | None = None  # Sees one request.
    read: Callable[[Batch], Mapping[str, Any]] | None = None  # Makes rows from one request.
    fan_out: Callable[[Batch], Mapping[str, Any]] | None = None  # Makes rows from one row.
    preprocess: Callable[[Batch], Mapping[str, Any]] | None = None  # Maps rows, before padding.
    predict: Callable[[Batch], Any]
    postprocess: Callable[[Any, Batch], Any] | None = None  # Maps a call's results, still padded.
    write: Callable[[Batch], Mapping[str, Any]] | None = None  # Makes one request's response.
    fan_in: Callable[[Results], Mapping[str, Any]] | None = None  # The same, for rows that fan out.

    def __post_init__(self) -> None:
        refuse_generator(self.predict)
        for name, hook in vars(self).items():
            object.__setattr__(self, name, blocking(hook, overlaps=name == "check"))

    def parameter_users(self) -> list[str]:
        """The hooks that always act on a request's parameters."""
        return [name for name, hook in (("input_fn", self.read), ("output_fn", self.write)) if hook]


@dataclass(frozen=True)
class Definition:
    config: ModelConfig
    hooks: Hooks
    inputs: Mapping[str, Input] | None = None
    outputs: Mapping[str, Output] | None = None
    options: Options | None = None
    device: Any = "cpu"
    state: Mapping[str, State] | None = None
    make_store: Any = None  # Makes a `_state.Store`. The default is the one for `tb.State`.

    def signature(self) -> Signature:
        return Signature(
            self.config,
            self.inputs,
            self.outputs,
            self.options,
            makes_inputs=bool(self.hooks.read or self.hooks.fan_out or self.hooks.preprocess),
            makes_outputs=bool(self.hooks.write or self.hooks.fan_in),
            state=self.state,
            has_fan_out=bool(self.hooks.fan_out),
            has_fan_in=bool(self.hooks.fan_in),
            parameter_users=self.hooks.parameter_users(),
        )
