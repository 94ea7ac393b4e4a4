"""The parts of a Triton model config that batching depends on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .dtypes import DTYPES, DType, dtype_of

# The request parameter that repeats Triton's `priority`, which a model cannot see. The batch
# strategy adds it where the client has not.
LEVEL_PARAMETER = "priority_level"
# The strategy also adds the time at which it first saw the request, as by `time.monotonic_ns`.
ARRIVAL_PARAMETER = "triton_batch_arrived"
# It marks a request that only ends its sequence, and that needs no computing.
DISCARD_PARAMETER = "tritonbatch_discard"
# The output that carries "CODE: message" from a server with no error for a single request.
ERROR_OUTPUT = "tritonbatch_error"
_LABELLED_LEVELS = 16


@dataclass(frozen=True)
class TensorConfig:
    name: str
    dtype: DType
    dims: tuple[int, ...]  # as the model sees them: after `reshape`, without the rows
    wire_dims: tuple[int, ...]  # as the client sees them
    optional: bool = False
    ragged: bool = False

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> "TensorConfig":
        wire_dims = tuple(map(int, entry.get("dims", ())))
        reshape = entry.get("reshape")
        return cls(
            entry["name"],
            dtype_of(entry["data_type"]),
            wire_dims if reshape is None else tuple(map(int, reshape.get("shape", ()))),
            wire_dims,
            bool(entry.get("optional")),
            bool(entry.get("allow_ragged_batch")),
        )


class SequencePlace(NamedTuple):
    """Where a request stands in its sequence."""

    id: int | str
    starts: bool
    ends: bool


class Control(NamedTuple):
    """An input that Triton adds to each request of a sequence."""

    tensor: TensorConfig
    kind: str  # START, END, READY or CORRID.
    false_and_true: tuple[Any, ...]

    @classmethod
    def read(cls, name: str, entry: Mapping[str, Any]) -> "Control":
        kind = entry.get("kind", "CONTROL_SEQUENCE_START").removeprefix("CONTROL_SEQUENCE_")
        listed = (
            (key, entry.get(f"{key.lower()}_false_true")) for key in ("FP32", "INT32", "BOOL")
        )
        spelt, values = next((each for each in listed if each[1]), (entry.get("data_type"), ()))
        return cls(TensorConfig(name, dtype_of(spelt), (1,), (1,)), kind, tuple(values or ()))

    def value(self, place: SequencePlace) -> Any:
        if self.kind == "CORRID":
            return str(place.id) if self.tensor.dtype is DTYPES["BYTES"] else place.id
        return self.false_and_true[{"START": place.starts, "END": place.ends}.get(self.kind, True)]


@dataclass(frozen=True)
class SequenceConfig:
    idle_seconds: float  # After this long without a request, Triton has forgotten a sequence.
    controls: tuple[Control, ...]

    @classmethod
    def read(cls, entry: Mapping[str, Any]) -> "SequenceConfig":
        strategy = entry.get("oldest") or entry.get("direct") or {}
        idle = int(entry.get("max_sequence_idle_microseconds", 0)) or 1_000_000
        controls = tuple(
            Control.read(each["name"], control)
            for each in entry.get("control_input", ())
            for control in each.get("control", ())
        )
        return cls((idle + int(strategy.get("max_queue_delay_microseconds", 0))) / 1e6, controls)


@dataclass(frozen=True)
class ModelConfig:
    """With no inputs and outputs, it stands for a server that has no config for tensors."""

    name: str = "model"
    max_batch_size: int = 0
    inputs: Mapping[str, TensorConfig] = field(default_factory=dict)
    outputs: Mapping[str, TensorConfig] = field(default_factory=dict)
    parameters: Mapping[str, str] = field(default_factory=dict)
    dynamic_batching: bool = False
    sequences: SequenceConfig | None = None
    ensemble: bool = False
    decoupled: bool = False
    response_cache: bool = False
    levels: int = 0
    default_level: int = 0
    timeouts: Mapping[int, float] = field(default_factory=dict)  # seconds; 0 is every other level
    limits_queue: bool = False  # Whether it bounds Triton's own queue or its lists.
    random_warmup: frozenset[str] = frozenset()

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> "ModelConfig":
        """Reads the JSON form, whether 64-bit integers are spelt as numbers or as strings."""
        sequences = config.get("sequence_batching")
        batching = config.get("dynamic_batching") or {}
        policies = {0: batching.get("default_queue_policy", {})}
        policies.update({int(k): v for k, v in batching.get("priority_queue_policy", {}).items()})
        return cls(
            name=config.get("name", "model"),
            max_batch_size=int(config.get("max_batch_size", 0)),
            inputs={each["name"]: TensorConfig.read(each) for each in config.get("input", ())},
            outputs={each["name"]: TensorConfig.read(each) for each in config.get("output", ())},
            parameters={
                key: value.get("string_value", "")
                for key, value in config.get("parameters", {}).items()
            },
            dynamic_batching="dynamic_batching" in config,
            sequences=None if sequences is None else SequenceConfig.read(sequences),
            ensemble="ensemble_scheduling" in config,
            decoupled=bool(config.get("model_transaction_policy", {}).get("decoupled")),
            response_cache=bool(config.get("response_cache", {}).get("enable")),
            levels=int(batching.get("priority_levels", 0)),
            default_level=int(batching.get("default_priority_level", 0)),
            timeouts={
                level: int(policy.get("default_timeout_microseconds", 0)) / 1e6
                if policy.get("timeout_action", "REJECT") == "REJECT"
                else 0.0
                for level, policy in policies.items()
            },
            limits_queue="max_list_elements" in config.get("parameters", {})
            or any(int(policy.get("max_queue_size", 0)) for policy in policies.values()),
            random_warmup=frozenset(
                name
                for sample in config.get("model_warmup", ())
                for name, given in sample.get("inputs", {}).items()
                if given.get("random_data")
            ),
        )

    @property
    def has_ragged_input(self) -> bool:
        return any(tensor.ragged and -1 in tensor.dims for tensor in self.inputs.values())

    def level_label(self, level: int) -> str:
        """A config may allow billions of levels, and each label makes a set of metrics."""
        is_named = level == self.default_level or level in self.timeouts
        return str(level) if level <= _LABELLED_LEVELS or is_named else "other"

    def timeout(self, level: int, requested: float) -> float:
        """The seconds that a request may wait: the shorter of its own limit and its level's."""
        configured = self.timeouts.get(level, self.timeouts.get(0, 0.0))
        return min(requested, configured) if requested and configured else requested or configured

    def batching_advice(self) -> list[tuple[str, str]]:
        """`(key or input at fault, advice)` for each setting that defeats batching."""
        if self.max_batch_size == 0:
            return []
        advice = [
            (
                name,
                f"input '{name}' has a variable axis but is not ragged, so Triton batches equal "
                "shapes only. If the model can be padded, add to that input: "
                "allow_ragged_batch: true",
            )
            for name, tensor in self.inputs.items()
            if -1 in tensor.wire_dims and not tensor.ragged
        ]
        if self.response_cache and any(-1 in each.wire_dims for each in self.inputs.values()):
            text = (
                "the response cache ignores shapes, so one row of 6 values gets the answer to two "
                "rows of 3. Unless every request has one row and one variable axis, remove: "
                "response_cache"
            )
            advice.append(("response_cache", text))
        if not (self.dynamic_batching or self.sequences):
            text = "Triton will hand over one request at a time. Add the line: dynamic_batching { }"
            advice.insert(0, ("max_batch_size", text))
        return advice


def matches(shape: tuple[int, ...], dims: tuple[int, ...]) -> bool:
    return len(shape) == len(dims) and all(
        wanted in (-1, size) for size, wanted in zip(shape, dims, strict=True)
    )


def reshaped(
    shape: tuple[int, ...], row_axes: int, before: tuple[int, ...], after: tuple[int, ...]
) -> tuple[int, ...]:
    """A shape that has the dims `before`, relabelled as Triton's `reshape` does it."""
    variable = (size for size, dim in zip(shape[row_axes:], before, strict=True) if dim < 0)
    return (*shape[:row_axes], *(dim if dim >= 0 else next(variable) for dim in after))
