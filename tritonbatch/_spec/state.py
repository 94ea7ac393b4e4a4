"""Joins a model's `state` with its config and options, and refuses what they leave open."""

from collections.abc import Mapping

from .._errors import ConfigError
from .config import ModelConfig
from .declarations import Input, State
from .dtypes import BYTES, dtype_of
from .fields import InputField
from .options import Options


def state_fields(
    state: Mapping[str, State], config: ModelConfig, options: Options
) -> list[InputField]:
    """Each state as the input that it is to the next step."""
    if config.sequences and not state:
        raise ConfigError(
            "sequence_batching is for a model with state. Add to the model: state = "
            '{"name": tb.State(dims=(1,), dtype="FP32")}, or use: dynamic_batching { }'
        )
    if state and not (config.sequences or options.until):
        raise ConfigError(
            'the model has state but no next step. Add to its options: until="done", or to its '
            "config: sequence_batching { oldest { max_candidate_sequences: 64 } }"
        )
    if config.sequences and options.scheduler == "preemptive" and not options.join:
        raise ConfigError(
            "Triton batches sequences itself, keeps their requests in order and gives them no "
            'priority levels, so scheduler="preemptive" has nothing to add. Remove the option'
        )
    fields = []
    for name, declared in state.items():
        if config.sequences and name in config.inputs:
            raise ConfigError(f"state '{name}' has the name of an input. Choose another name")
        dtype = dtype_of(declared.dtype)
        initial = "" if dtype is BYTES and isinstance(declared.initial, int) else declared.initial
        padding = {key: getattr(declared, key) for key in ("pad", "side", "mask", "lengths")}
        as_input = Input(default=initial, **padding)
        allowed = tuple(options.allowed_lengths)
        fields.append(InputField(name, dtype, tuple(declared.dims), as_input, allowed))
    return fields
