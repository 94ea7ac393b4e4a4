"""Joins a config with a model's declarations, and refuses whatever they leave open."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import ConfigError
from . import adapting
from .config import ModelConfig, TensorConfig
from .declarations import Decoder, Input, Output, State
from .dtypes import BYTES, DTYPES, dtype_of
from .fields import InputField, OutputField, find_ties
from .options import Options, with_parameters
from .state import state_fields


def check_declarations(declared: Any, kind: type) -> dict[str, Any]:
    """`inputs` or `outputs` as a dict, if it maps names to declarations of the right kind."""
    declared = {} if declared is None else declared
    if not isinstance(declared, Mapping) or not all(isinstance(v, kind) for v in declared.values()):
        attribute = {Input: "inputs", Output: "outputs", State: "state"}[kind]
        raise ConfigError(
            f'{attribute} is {declared!r:.200}, expected a dict such as {{"name": '
            f"tb.{kind.__name__}()}}. If it is a value of your own, give it another name"
        )
    return dict(declared)


class Signature:
    """Everything about a model's tensors that is known at load.

    Attributes:
        config: The config as the model works with it, after `join=` and `trim=`.
        batched: Whether `predict` gets rows.
        adds_row_axis: Whether requests and responses have no rows, so that each counts as one.
        fans_out: Whether one row of a request may become another number of rows.
        state: Each state, as the input that it is to the next step.
        step_keys: What `predict` must return for that step.
        streams: Whether each step is a response of its own.
        shows_until: Whether a client can see that a row was not finished.
        received: The inputs as requests carry them. Empty where the server has no config.
        prepared: Whether decoders or hooks stand between those and the model.
        results: What `predict` must return. None where only its return value can tell.
        parameter_users: What makes an answer depend on the parameters of its request.
        pads: Whether rows of different shapes may share a call.
        needs_slices: Whether a long call can hold up urgent work or a stream.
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
        has_fan_out: bool = False,
        state: Mapping[str, State] | None = None,
        has_fan_in: bool = False,
    ) -> None:
        if not isinstance(options, Options | None):
            raise ConfigError(f"options is {options!r}, expected tb.Options(...)")
        self.options = with_parameters(options or Options(), config.parameters)
        self.inputs: dict[str, Input] = check_declarations(inputs, Input)
        self.outputs: dict[str, Output] = check_declarations(outputs, Output)
        config = adapting.with_controls(config)
        self.state = state_fields(check_declarations(state, State), config, self.options)
        self.makes_inputs = makes_inputs or not config.inputs
        if not self.makes_inputs:
            _check_names("input", self.inputs, config.inputs)
        self.adds_row_axis = not config.max_batch_size and self.options.join != "rows"
        self._sent = config = adapting.joined(config, self.inputs, self.options)
        self.trims = adapting.find_trims(config, self.inputs)
        self.config = config = adapting.trimmed(config, self.inputs, self.trims)
        self.batched = config.max_batch_size > 0
        self.prepared = self.makes_inputs or any(each.decode for each in self.inputs.values())
        decoders = [each.decode for each in self.inputs.values()]
        self.fans_out = has_fan_out or any(getattr(d, "_fans_out", False) for d in decoders)
        self._declare_companions()
        self.grouping_inputs = [name for name in self.options.group_by if name in config.inputs]
        self.grouping_parameters = [n for n in self.options.group_by if n not in config.inputs]
        self.parameter_users = [*parameter_users, *["group_by"] * bool(self.grouping_parameters)]
        self._check_model()
        until = self.options.until
        self.streams = bool(until) and config.decoupled
        self.needs_slices = bool(config.levels > 1 or until or self.options.time_slice_ms)
        self.has_timeouts = any(config.timeouts.values())
        self.shows_until = until in config.outputs
        keys = (key for f in self.state for key in (f.name, f.declared.mask or f.declared.lengths))
        self.step_keys = [key for key in (*keys, until) if key]
        if (self.streams and makes_outputs) or (
            self.fans_out and (self.streams or config.sequences)
        ):
            raise ConfigError(
                "a stream or a sequence goes on with one row, so its rows cannot fan out, and a "
                "stream has no fan_in or output_fn. Use preprocess and postprocess"
            )

        self.received = [self._received(tensor) for tensor in config.inputs.values()]
        find_ties(self.received)
        replaced = {field.name for field in self.state}
        find_ties([*(each for each in self.received if each.name not in replaced), *self.state])
        self.followed = {
            field.name: self._followed(field)
            for field in self.received
            if field.axes and field.default is not None and field.default.ndim == 0
        }
        self.pads = bool(self.options.allowed_lengths) or (
            self.batched and (self.makes_inputs or any(map(self.is_ragged, config.inputs.values())))
        )

        self.pads |= self.batched and any(field.axes for field in self.state)
        self.answers = {name: self._answer(name, makes_outputs) for name in config.outputs}
        if has_fan_in:
            self.answers |= self._declared_replies()
        self.results = None if makes_outputs or not config.inputs else self.answers
        if self.results is not None:
            _check_names("output", self.outputs, config.outputs)
            for field in self.results.values():
                self._check_result(field)

    def visible(self, parameters: Mapping[str, Any]) -> Any:
        """What the author's code gets of a request's parameters. Triton's response cache ignores
        them, so under it no answer may depend on any."""
        return _SealedParameters() if self.config.response_cache else parameters

    def advice(self) -> list[str]:
        """What the load log should say of declarations that may surprise."""
        never_padded = [
            name
            for name, tensor in self.config.inputs.items()
            if self.options.join
            and -1 in tensor.dims
            and not (tensor.ragged or self.prepared)
            and self.inputs.get(name, Input()).ragged is None
        ]
        return [
            f"input '{name}' is never padded, so only requests of equal shape share a call. If the "
            f'model can be padded, add to inputs: "{name}": tb.Input(ragged=True)'
            for name in never_padded
        ]

    def _declare_companions(self) -> None:
        """A client's mask and a decoder's token types are padded like the input they go with."""
        for trim in self.trims:
            if trim.is_mask:
                declared = self.inputs.get(trim.source, Input())
                side: Any = "left" if trim.left else "right"
                self.inputs[trim.source] = dataclasses.replace(declared, side=side, pad=0)
        for name, declared in list(self.inputs.items()):
            if not isinstance(decoder := declared.decode, Decoder):
                continue
            for companion in decoder._aligned:
                packed, side = declared.packed, declared.side
                aligned = Input(dims=(-1,), side=side, packed=packed, ragged=declared.ragged)
                self.inputs.setdefault(companion, aligned)
            if decoder._after and not self.makes_inputs and decoder._after not in self._sent.inputs:
                raise ConfigError(
                    f"the decoder of '{name}' has after='{decoder._after}', expected one of "
                    f"{list(self._sent.inputs)}"
                )

    def _check_model(self) -> None:
        options = self.options
        for name in self.grouping_inputs:
            if set(self.config.inputs[name].dims) - {1}:
                raise ConfigError(
                    f"group_by names input '{name}', which has dims "
                    f"{list(self.config.inputs[name].dims)}, expected one value in each row"
                )
        if self.fans_out and not self.batched:
            raise ConfigError('rows that fan out need batching. Add to the options: join="stack"')
        if options.arrays == "numpy" and options.keep_on_device:
            raise ConfigError(
                'NumPy arrays are on the host. Remove keep_on_device, or arrays="numpy"'
            )
        if self.config.response_cache and self.parameter_users:
            raise ConfigError(cache_refusal(self.parameter_users[0]))
        by_rows = options.allowed_rows or any(each.packed for each in self.inputs.values())
        if not self.batched and (by_rows or any(each.counts for each in self.outputs.values())):
            raise ConfigError(
                "allowed_rows, packed= and counts= need rows, and max_batch_size is 0. "
                'Add the line: max_batch_size: 8, or add to the options: join="stack"'
            )
        described = any(each.dims or each.decode for each in self.inputs.values())
        if options.allowed_lengths and self.makes_inputs and not described:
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
        declared = self.inputs.get(tensor.name, Input())
        decoded_ragged = declared.decode and -1 in getattr(declared.decode, "_dims", (-1,))
        ragged = bool(decoded_ragged) or (tensor.ragged and -1 in tensor.dims)
        return ragged and declared.ragged is not False

    def element_dims(self, name: str) -> tuple[int, ...] | None:
        """The dims of a config's input, where a file sent as UINT8 counts as one element."""
        tensor = self.config.inputs.get(name)
        is_file = tensor and tensor.dtype is not BYTES and self.inputs.get(name, Input()).decode
        return (1,) if is_file else tensor.dims if tensor else None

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
        is_file = tensor.dtype is DTYPES["UINT8"] and tensor.dims == (-1,)
        if declared.decode and tensor.dtype is not BYTES and not is_file:
            raise ConfigError(
                f"input '{name}' is {tensor.dtype.name} {list(tensor.dims)}, but decode= reads "
                "BYTES, or a file as UINT8 [-1]. Write: data_type: TYPE_STRING"
            )
        if name in self.config.random_warmup and declared.bounds and not declared.decode:
            raise ConfigError(
                f"input '{name}' has bounds, which random warm-up data would break. "
                "In model_warmup, write: zero_data: true"
            )
        if declared.decode or self.makes_inputs:
            # The declaration describes what is made from the request, not the request.
            bare = Input(default=declared.default)
            # The sizes of raw input say nothing of the rows that a decoder or fan_out makes of it.
            ragged = tensor.ragged or self.fans_out or bool(declared.decode and is_file)
            return InputField(name, tensor.dtype, tensor.dims, bare, ragged=ragged)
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
        dims, wire_dims = tensor.dims, tensor.wire_dims
        if declared.dims is not None:
            dims = wire_dims = tuple(declared.dims)
        elif declared.flat and self.options.join == "rows":
            dims = wire_dims = (-1, *dims)
        elif declared.like and -1 not in dims:
            # A config that fixes the length to which clients pad fixes it for their outputs too.
            axes = [axis for trim in self.trims for axis in trim.axes.get(declared.like, ())]
            padded = {self._sent.inputs[declared.like].dims[axis - 1] for axis in axes}
            sizes = enumerate(dims, 1)
            dims = tuple(-1 if axis in axes and size in padded else size for axis, size in sizes)
        per_step = bool(self.options.until) and not made_later
        if per_step and self.pads and name not in self.outputs and dims[:1] == (-1,):
            # A longer step might hold padding, which nothing says how to cut.
            dims = wire_dims = (1, *dims[1:])
        return OutputField(name, declared, tensor.dtype, dims, wire_dims, self.batched, per_step)

    def _declared_replies(self) -> dict[str, OutputField]:
        """On an output of the config, `dims=` and `flat=` describe what `fan_in` returns."""
        replies = {}
        for name, tensor in self.config.outputs.items():
            declared = self.outputs.get(name, Output())
            cuts = declared.like or declared.lengths or declared.counts
            if (declared.flat or declared.dims is not None) and not cuts:
                del self.outputs[name]
                dims = tensor.dims if declared.dims is None else tuple(declared.dims)
                if declared.flat and not self.adds_row_axis and self.options.join != "rows":
                    dims = dims[1:]  # Its items take the place of the rows.
                replies[name] = OutputField(name, Output(), tensor.dtype, dims, dims, self.batched)
        return replies

    def _check_result(self, field: OutputField) -> None:
        name, like = field.name, field.declared.like
        if self.pads and -1 in (field.dims or ()) and name not in self.outputs:
            ragged = [each.name for each in self.config.inputs.values() if self.is_ragged(each)]
            raise ConfigError(
                f"output '{name}' has a variable axis and the inputs are padded, so say how it is "
                f'cut. Add to outputs: "{name}": tb.Output(like="{(ragged or ["..."])[0]}"), or '
                "lengths=, or counts=, or tb.Output() to trim nothing"
            )
        if like is None or self.makes_inputs or any(like == each.name for each in self.state):
            return
        if like not in self.config.inputs:
            raise ConfigError(
                f"output '{name}' has like='{like}', expected one of {list(self.config.inputs)}"
            )
        if not self.inputs.get(like, Input()).decode and not field.declared.flat:
            field.axes_like(next(each for each in self.received if each.name == like))


class _SealedParameters(Mapping[str, Any]):
    def _refuse(self, *_: Any) -> Any:
        raise ConfigError(cache_refusal("a hook"))

    __getitem__ = __iter__ = __len__ = _refuse

    def copy(self) -> "_SealedParameters":
        return self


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
