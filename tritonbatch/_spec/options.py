"""Options for a whole model, from `model.py` and from the config's `parameters`."""

import dataclasses
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from .._errors import ConfigError
from .dtypes import is_count

MAX_BYTES = 1 << 30


class _Rule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]
    parse: Callable[[str], Any]


def _words(text: str) -> list[str]:
    return [word.strip("\"' ") for word in text.strip("[]() ").split(",") if word.strip()]


def _choice(*words: str) -> _Rule:
    return _Rule(" or ".join(map(repr, words)), lambda value: value in words, str)


def _or_none(rule: _Rule) -> _Rule:
    return rule._replace(accepts=lambda value: value is None or rule.accepts(value))


_COUNT = _Rule("a whole number from 1 up", lambda value: is_count(value) and value < 2**63, int)
_THREADS = _Rule("a whole number from 1 to 1024", lambda v: is_count(v) and v <= 1024, int)
_SIZES = _Rule(
    "whole numbers from 1 up, such as 8, 16, 32",
    lambda value: isinstance(value, tuple) and all(map(_COUNT.accepts, value)),
    lambda text: [int(word) for word in re.split(r"[\s,]+", text.strip("[]() ,")) if word],
)
_MILLISECONDS = _Rule(
    "a number of milliseconds above 0",
    lambda value: type(value) in (int, float) and 0 < value < math.inf,
    float,
)
_SWITCH_WORDS = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCH_WORDS |= dict.fromkeys(("false", "no", "off", "0"), False)
_SWITCH = _Rule(
    "true or false",
    lambda value: isinstance(value, bool),
    lambda text: _SWITCH_WORDS[text.lower()],
)
_RULES = {
    "plan": _choice("auto", "single"),
    "max_rows": _or_none(_COUNT),
    "max_elements": _or_none(_COUNT),
    "max_bytes": _COUNT,
    "max_retries": _Rule("a whole number from 0 up", lambda value: is_count(value, 0), int),
    "allowed_rows": _SIZES,
    "allowed_lengths": _SIZES,
    "group_by": _Rule(
        "names of request parameters or of inputs",
        lambda value: isinstance(value, tuple) and all(isinstance(name, str) for name in value),
        _words,
    ),
    "keep_on_device": _SWITCH,
    "scheduler": _or_none(_choice("inline", "preemptive")),
    "time_slice_ms": _or_none(_MILLISECONDS),
    "max_wait_ms": _MILLISECONDS,
    "max_queue_rows": _COUNT,
    "max_queue_bytes": _COUNT,
    "metrics": _SWITCH,
    "arrays": _choice("torch", "numpy"),
    "join": _or_none(_choice("stack", "rows")),
    "max_fan_out": _COUNT,
    "until": _Rule(
        "a key that predict returns", lambda v: v is None or (isinstance(v, str) and v != ""), str
    ),
    "max_steps": _COUNT,
    "max_state_bytes": _or_none(_COUNT),
    "prefix_cache": _or_none(_SWITCH),
    "instance_threads": _or_none(_THREADS),
    "torch_threads": _or_none(_THREADS),
}
OPTION_NAMES = tuple(name for name in _RULES if name != "until")  # That one belongs to the code.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """Options for a model. The same keys under `parameters` in config.pbtxt win over these.

    Attributes:
        plan: "auto" cuts a batch into several calls where measured costs show a gain. "single"
            makes as few calls as the budgets allow.
        max_rows: The most rows in a call. The default is the config's `max_batch_size`.
        max_elements: The most elements, padding included, in any one input of a call.
        max_bytes: The most bytes in all padded inputs and masks of a call.
        max_retries: The most extra calls made to find the cause of one failed call. Use 0 for a
            model with side effects.
        allowed_rows: The only row counts that the model sees. Calls are filled up to one.
        allowed_lengths: The only sizes that the model sees on a variable axis.
        group_by: Request parameters, or inputs with one value in each row, whose values may not
            share a call.
        keep_on_device: Leave outputs on the GPU, for a next step there.
        scheduler: "inline" works within `execute`. "preemptive" queues and works in time slices.
            The default is "preemptive" for a config with priority levels, and for rows with steps.
        time_slice_ms: The length of a preemptive call. The default follows the model's cost.
        max_wait_ms: The age at which a queued request starts to take turns with more urgent ones.
        max_queue_rows: The most rows that the preemptive scheduler holds.
        max_queue_bytes: The most input bytes that the preemptive scheduler holds.
        metrics: Report counters on the server's metrics endpoint.
        arrays: What a batch holds: "torch" tensors, or "numpy" arrays, with torch never imported.
        join: Batches a model with `max_batch_size: 0`. With "stack" each request is one row, and
            with "rows" its first axis is its rows.
        max_fan_out: The most rows that `fan_out` and decoders may make of one request.
        until: A row takes further steps until `predict` returns true for it under this key.
        max_steps: The most steps that a row takes.
        max_state_bytes: The memory for state. Beyond it, rows wait and new sequences are refused.
            The default is 1 GiB, and for a generator on a GPU half of the free memory.
        prefix_cache: True lets all clients of a `tb.Generator` share the prefixes of their
            prompts, and False shares none. By default, only one request or one `cache_salt` does.
        instance_threads: The threads of torch, BLAS, OpenMP and ONNX Runtime in each instance.
            By default, the instances that are busy share the cores.
        torch_threads: The same for torch alone. `instance_threads` wins over it.
    """

    plan: Literal["auto", "single"] = "auto"
    max_rows: int | None = None
    max_elements: int | None = None
    max_bytes: int = MAX_BYTES
    max_retries: int = 256
    allowed_rows: Sequence[int] = ()
    allowed_lengths: Sequence[int] = ()
    group_by: Sequence[str] = ()
    keep_on_device: bool = False
    scheduler: Literal["inline", "preemptive"] | None = None
    time_slice_ms: float | None = None
    max_wait_ms: float = 1000
    max_queue_rows: int = 4096
    max_queue_bytes: int = 256 << 20
    metrics: bool = True
    arrays: Literal["torch", "numpy"] = "torch"
    join: Literal["stack", "rows"] | None = None
    max_fan_out: int = 4096
    until: str | None = None
    max_steps: int = 1024
    max_state_bytes: int | None = None
    torch_threads: int | None = None
    prefix_cache: bool | None = None
    instance_threads: int | None = None

    @property
    def state_budget(self) -> int:
        return self.max_state_bytes or 1 << 30

    def __post_init__(self) -> None:
        for name in ("group_by", "allowed_rows", "allowed_lengths"):
            value = getattr(self, name)
            listed = isinstance(value, list | tuple | range | set)
            object.__setattr__(self, name, tuple(value) if listed else (value,))
        for name, rule in _RULES.items():
            if not rule.accepts(value := getattr(self, name)):
                raise ConfigError(f"option {name} is {value!r}, expected {rule.expected}")
        for name in ("allowed_rows", "allowed_lengths"):
            object.__setattr__(self, name, tuple(sorted(set(getattr(self, name)))))


def round_up(size: int, allowed: Sequence[int]) -> int:
    """The smallest of the allowed sizes that holds `size`, or `size` itself if there is none."""
    return next((each for each in allowed if each >= size), size)


def with_parameters(options: Options, parameters: Mapping[str, str]) -> Options:
    """`options`, overridden by a config's parameters. Other keys are the model's own."""
    changes = {}
    for name in parameters.keys() & OPTION_NAMES:
        rule, text = _RULES[name], parameters[name]
        try:
            changes[name] = rule.parse(text.strip())
            dataclasses.replace(options, **changes)
        except (ValueError, KeyError):
            raise ConfigError(
                f"option {name} is {text!r}, expected {rule.expected}. If that parameter of the "
                "config is a setting of your own, give it another key"
            ) from None
    return dataclasses.replace(options, **changes)
