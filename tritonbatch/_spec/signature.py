"""Joins a config with a model's declarations, and refuses whatever they leave open."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import ConfigError
from .config import ModelConfig, TensorConfig
from .declarations import Input, Output
from .dtypes import BYTES, dtype_of
from .fields import InputField, OutputField, find_ties
from .options import Options, with_parameters


def check_declarations(declared: Any, kind: type) -> dict[str, Any]:
    """`inputs` or `outputs` as a dict, if it maps names to declarations of the right kind."""
    declared = {} if declared is None else declared
    if not isinstance(declared, Mapping) or not all(isinstance(v, kind) for v in declared.values()):
        raise ConfigError(
            f"{kind.__name__.lower()}s is {declared!r}, expected a dict such as "
            f'{{"name": tb.{kind.__name__}()}}'
        )
    return dict(declared)


class Signature:
    """Everything about a model's tensors that is known at load.

    Attributes:
        received: The inputs as requests carry them. Empty where the server has no config.
        prepared: Whether decoders or hooks stand between those and the model.
        results: What `predict` must return. None where only its return value can tell.
        parameter_users: What makes an answer depend on the parameters of its request.
        pads: Whether rows of different shapes may share a call.
    """

    def __init__(
        self,
        config: ModelConfig,
        inputs: Mapping[str, Input] | None,
        outputs: Mapping[str, Output] | None,
        options: Options | None,
        makes_inputs: bool = False,
        makes_outputs: bool = False,
        parameter_users: Sequence[str] = (),
    ) -> None:
        if not isinstance(options, Options | None):
            raise ConfigError(f"options is {options!r}, expected tb.Options(...)")
        self.config = config
        self.options = with_parameters(options or Options(), config.parameters)
        self.inputs: dict[str, Input] = check_declarations(inputs, Input)
        self.outputs: dict[str, Output] = check_declarations(outputs, Output)
        self.batched = config.max_batch_size > 0
        self._makes_inputs = makes_inputs or not config.inputs
        self.prepared = self._makes_inputs or any(each.decode for each in self.inputs.values())
        self.parameter_users = [*parameter_users, *["group_by"] * bool(self.options.group_by)]
        self._check_model()

        if not self._makes_inputs:
            _check_names("input", self.inputs, config.inputs)
        self.received = [self._received(tensor) for tensor in config.inputs.values()]
        find_ties(self.received)
        self.followed = {
            field.name: self._followed(field)
            for field in self.received
            if field.axes and field.default is not None and field.default.ndim == 0
        }
        self.pads = bool(self.options.allowed_lengths) or (
            self.batched
            and (self._makes_inputs or any(map(self.is_ragged, config.inputs.values())))
        )

        self.answers = {name: self._answer(name, makes_outputs) for name in config.outputs}
        self.results = None if makes_outputs or not config.outputs else self.answers
        if self.results is not None:
            _check_names("output", self.outputs, config.outputs)
            for field in self.results.values():
                self._check_result(field)

    def _check_model(self) -> None:
        options = self.options
        if self.config.sequence_batching:
            raise ConfigError(
                "sequence_batching ties each request to a slot, and tritonbatch reorders rows. "
                "Use: dynamic_batching { }"
            )
        if self.config.response_cache and self.parameter_users:
            raise ConfigError(cache_refusal(self.parameter_users[0]))
        by_rows = options.allowed_rows or any(each.packed for each in self.inputs.values())
        if not self.batched and (by_rows or any(each.counts for each in self.outputs.values())):
            raise ConfigError(
                "allowed_rows, packed= and counts= need rows, and max_batch_size is 0. "
                "Add the line: max_batch_size: 8"
            )
        described = any(each.dims or each.decode for each in self.inputs.values())
        if options.allowed_lengths and self._makes_inputs and not described:
            raise ConfigError(
                "allowed_lengths needs to know which axes are variable, and no config describes "
                'the rows. Add to inputs, for each tensor with axes: "name": tb.Input(dims=(-1,))'
            )
        if options.allowed_rows and options.max_rows and options.max_rows < options.allowed_rows[0]:
            raise ConfigError(
                f"option max_rows is {options.max_rows}, expected at least the smallest of "
                f"allowed_rows, {options.allowed_rows[0]}"
            )

    def is_ragged(self, tensor: TensorConfig) -> bool:
        decoder = self.inputs.get(tensor.name, Input()).decode
        decoded_ragged = decoder is not None and -1 in getattr(decoder, "_dims", (-1,))
        return decoded_ragged or (tensor.ragged and -1 in tensor.dims)

    def _received(self, tensor: TensorConfig) -> InputField:
        name = tensor.name
        declared = self.inputs.get(name, Input())
        if tensor.optional and declared.default is None:
            raise ConfigError(
                f"input '{name}' is optional and has no default. "
                f'Add to inputs: "{name}": tb.Input(default=...)'
            )
        if declared.default is not None and not tensor.optional:
            raise ConfigError(
                f"input '{name}' has a default, but the config requires it. "
                "Add to that input: optional: true"
            )
        if declared.decode and tensor.dtype is not BYTES:
            raise ConfigError(
                f"input '{name}' is {tensor.dtype.name}, but decode= reads BYTES. "
                "Write: data_type: TYPE_STRING"
            )
        if name in self.config.random_warmup and declared.bounds and not declared.decode:
            raise ConfigError(
                f"input '{name}' has bounds, which random warm-up data would break. "
                "In model_warmup, write: zero_data: true"
            )
        if declared.decode or self._makes_inputs:
            # The declaration describes what is made from the request, not the request.
            bare = Input(default=declared.default)
            return InputField(name, tensor.dtype, tensor.dims, bare, ragged=tensor.ragged)
        _check_restated(f"input '{name}'", declared.dims, tensor)
        if declared.dtype is not None and dtype_of(declared.dtype) is not tensor.dtype:
            raise ConfigError(
                f"input '{name}' has dtype={declared.dtype!r}, but the config says "
                f"{tensor.dtype.name}. Remove dtype="
            )
        allowed = tuple(self.options.allowed_lengths)
        return InputField(name, tensor.dtype, tensor.dims, declared, allowed, tensor.ragged)

    def _followed(self, field: InputField) -> list[InputField]:
        """The required inputs whose sizes a scalar default takes on its variable axes."""
        alike = [
            other
            for other in self.received
            if other.default is None and len(other.axes) == len(field.axes)
        ]
        if not alike:
            raise ConfigError(
                f"input '{field.name}' has a scalar default and dims {list(field.dims)}, and no "
                "required input gives its size. Give a whole row, as in default=[0]"
            )
        return [other for other in alike if set(other.companions) & set(field.companions)] or alike

    def _answer(self, name: str, made_later: bool) -> OutputField:
        tensor = self.config.outputs[name]
        declared = Output() if made_later else self.outputs.get(name, Output())
        _check_restated(f"output '{name}'", declared.dims, tensor)
        return OutputField(
            name, declared, tensor.dtype, tensor.dims, tensor.wire_dims, self.batched
        )

    def _check_result(self, field: OutputField) -> None:
        name, like = field.name, field.declared.like
        if self.pads and -1 in (field.dims or ()) and name not in self.outputs:
            ragged = [each.name for each in self.config.inputs.values() if self.is_ragged(each)]
            raise ConfigError(
                f"output '{name}' has a variable axis and the inputs are padded, so say how it is "
                f'cut. Add to outputs: "{name}": tb.Output(like="{(ragged or ["..."])[0]}"), or '
                "lengths=, or counts=, or tb.Output() to trim nothing"
            )
        if like is None or self._makes_inputs:
            return
        if like not in self.config.inputs:
            raise ConfigError(
                f"output '{name}' has like='{like}', expected one of {list(self.config.inputs)}"
            )
        if not self.inputs.get(like, Input()).decode:
            field.axes_like(next(each for each in self.received if each.name == like))


def cache_refusal(parameter_user: str) -> str:
    return (
        f"{parameter_user} makes an answer depend on the request's parameters, which Triton's "
        "response cache ignores, so one client would get another's answer. Remove from the "
        "config: response_cache { enable: true }, or send the setting as an input tensor"
    )


def _check_names(kind: str, declared: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in declared.keys() - known.keys():
        raise ConfigError(
            f"{kind} '{name}' is declared, but the config's {kind}s are {list(known)}. Correct the "
            f'name, or add to config.pbtxt: {kind} {{ name: "{name}" data_type: ... dims: [...] }}'
        )


def _check_restated(label: str, dims: Any, tensor: TensorConfig) -> None:
    if dims is not None and dims != tensor.dims:
        raise ConfigError(
            f"{label} has dims={dims}, but the config says {list(tensor.dims)}. Remove dims="
        )
