"""One request's settings, under vLLM's names, and what they mean to transformers."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from .._errors import RequestError

_MOST_STOPS, _LONGEST_STOP, _LONGEST_SALT = 64, 256, 1024
_MOST_CHOICES, _MOST_LOGPROBS, _MOST_BIASES, _LONGEST_PROMPT = 128, 20, 1024, 1 << 16
# What is expected, and a function that gives the value, or None if it is not that.
_Reader = tuple[str, Callable[[Any], Any]]


def _number(kind: type, expected: str, accepts: Callable[[Any], bool]) -> _Reader:
    def read(value: Any) -> Any:
        with contextlib.suppress(ValueError, OverflowError):
            if isinstance(value, str):  # vLLM's own sample client sends numbers as text.
                value = int(value) if value.lstrip("-").isdigit() else float(value)
            is_number = type(value) in (int, float) and math.isfinite(value)
            if is_number and kind(value) == value and accepts(value):
                return kind(value)
        return None

    return expected, read


def _stops(value: Any) -> Any:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list) or len(stops) > _MOST_STOPS:
        return None
    are_texts = all(isinstance(each, str) and 0 < len(each) <= _LONGEST_STOP for each in stops)
    return tuple(stops) if are_texts else None


def _token_ids(value: Any) -> Any:
    value = [value] if type(value) is int else value
    is_list = isinstance(value, list) and len(value) <= _MOST_STOPS
    return tuple(value) if is_list and all(type(n) is int and n >= 0 for n in value) else None


def _biases(value: Any) -> Any:
    if not isinstance(value, dict) or len(value) > _MOST_BIASES:
        return None
    biases = tuple((_TOKEN_ID[1](token), _BIAS[1](amount)) for token, amount in value.items())
    return None if any(None in each for each in biases) else biases


def _text(longest: int) -> _Reader:
    def read(value: Any) -> Any:
        return value if isinstance(value, str) and len(value) <= longest else None

    return f"a text of up to {longest} characters", read


def _document(expected: str, *kinds: type) -> _Reader:
    """A request parameter cannot hold an object or a list, so JSON text will do too."""

    def read(value: Any) -> Any:
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value) if isinstance(value, str) else value
        return value if isinstance(value, kinds) else None

    return expected, read


_SWITCH: _Reader = ("true or false", lambda v: {"true": True, "false": False}.get(str(v).lower()))
_TEXT, _SALT = _text(_LONGEST_PROMPT), _text(_LONGEST_SALT)
_TOKEN_ID = _number(int, "a token id", lambda value: value >= 0)
_BIAS = _number(float, "a number from -100 to 100", lambda value: -100 <= value <= 100)
_LENGTH = _number(int, "a whole number from 1 up", lambda value: value >= 1)
_CHOICES = _number(
    int, f"a whole number from 1 to {_MOST_CHOICES}", lambda value: 1 <= value <= _MOST_CHOICES
)
_PENALTY = _number(float, "a number from -2 to 2", lambda value: -2 <= value <= 2)
_SHARE = _number(float, "a number from 0 to 1", lambda value: 0 <= value <= 1)
_READERS: dict[str, _Reader] = {
    "max_tokens": _LENGTH,
    "max_completion_tokens": _LENGTH,
    "min_tokens": _number(int, "a whole number from 0 up", lambda value: value >= 0),
    "temperature": _number(float, "a number from 0 to 100", lambda value: 0 <= value <= 100),
    "top_p": _number(float, "a number above 0 and up to 1", lambda value: 0 < value <= 1),
    "top_k": _number(int, "a whole number from -1 up", lambda value: -1 <= value < 2**31),
    "min_p": _SHARE,
    "seed": _number(int, "a whole number of 64 bits", lambda value: -(2**63) <= value < 2**64),
    "repetition_penalty": _number(float, "a number from 0.01 to 100", lambda v: 0.01 <= v <= 100),
    "presence_penalty": _PENALTY,
    "frequency_penalty": _PENALTY,
    "stop": (f"up to {_MOST_STOPS} texts of 1 to {_LONGEST_STOP} characters", _stops),
    "stop_token_ids": (f"a list of up to {_MOST_STOPS} token ids", _token_ids),
    "include_stop_str_in_output": _SWITCH,
    "ignore_eos": _SWITCH,
    "skip_special_tokens": _SWITCH,
    "num_beams": _number(int, "a whole number from 1 to 16", lambda value: 1 <= value <= 16),
    "n": _CHOICES,
    "best_of": _number(int, "1, since no text is thrown away", lambda value: value == 1),
    "logprobs": _number(
        int, f"a whole number from 0 to {_MOST_LOGPROBS}", lambda v: 0 <= v <= _MOST_LOGPROBS
    ),
    "logit_bias": (f"up to {_MOST_BIASES} token ids, each with {_BIAS[0]}", _biases),
    "response_format": _document('an object, such as {"type": "json_object"}', dict),
    "structured_outputs": _document('an object, such as {"json": SCHEMA}', dict),
    "tools": _document("a list of tools", list),
    "tool_choice": _document('"auto", "none", "required" or a function', str, dict),
    "parallel_tool_calls": _SWITCH,
    "cache_salt": _SALT,
    "prompt_cache_key": _SALT,
    "language": _TEXT,
    "task": _TEXT,
    "prompt": _TEXT,
    "return_timestamps": _SWITCH,
    "no_speech_threshold": _SHARE,
    "compression_ratio_threshold": _number(float, "a number from 1 up", lambda value: value >= 1),
}
# These are OpenAI's.
_OTHER_NAMES = {"prompt_cache_key": "cache_salt", "max_completion_tokens": "max_tokens"}
NAMES = frozenset(_READERS)
# Below this, dividing by the temperature could overflow, and would pick the best token anyway.
_COLDEST = 1e-5


@dataclass(frozen=True)
class Settings:
    """None stands for the value in the network's generation config."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: tuple[str, ...] | None = None
    stop_token_ids: tuple[int, ...] = ()
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    num_beams: int | None = None
    n: int = 1
    logprobs: int | None = None
    logit_bias: tuple[tuple[int, float], ...] = ()
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    tools: list[Any] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    language: str | None = None
    task: str | None = None
    prompt: str | None = None
    return_timestamps: bool | None = None
    no_speech_threshold: float | None = None
    compression_ratio_threshold: float | None = None
    cache_salt: str | None = None

    @classmethod
    def read(cls, *sent: Mapping[str, Any], fixed: Mapping[str, Any] | None = None) -> "Settings":
        """A client has several ways to send a setting, which must agree. The model's own `fixed`
        settings win over the client's."""
        values: dict[str, Any] = {}
        for name, value in (item for each in sent for item in _checked(each)):
            if values.setdefault(name, value) != value:
                both = f"{values[name]!r:.80} and {value!r:.80}"
                raise RequestError(f"setting '{name}' is sent twice, as {both}, expected one value")
        values.update(_checked(fixed or {}))
        if values.get("seed") == -1:  # As in vLLM, it stands for no seed.
            del values["seed"]
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    def for_generate(self) -> dict[str, Any]:
        """The arguments of `generate()` that differ from its config, but for the length."""
        top_k = self.top_k and max(self.top_k, 0)
        warpers = {
            "temperature": self.temperature,
            "top_p": self.top_p,
            "top_k": top_k,
            "min_p": self.min_p,
        }
        changed: dict[str, Any] = {name: v for name, v in warpers.items() if v is not None}
        if self.temperature is not None and self.temperature < _COLDEST:
            changed = {"do_sample": False}
        elif changed:
            changed["do_sample"] = True
        others = {
            "min_new_tokens": self.min_tokens,
            "repetition_penalty": self.repetition_penalty,
            "num_beams": self.num_beams,
        }
        return changed | {name: value for name, value in others.items() if value is not None}


def _checked(sent: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A setting that is null asks for nothing, whatever its name."""
    for name, value in sent.items():
        if value is None or (name == "logprobs" and _SWITCH[1](value) is False):
            continue
        if name not in _READERS:
            raise RequestError(f"got the setting {name!r:.80}, expected one of {list(_READERS)}")
        expected, read = _READERS[name]
        if (checked := read(value)) is None:
            raise RequestError(f"setting '{name}' is {value!r:.80}, expected {expected}")
        yield _OTHER_NAMES.get(name, name), checked


def parse_json(name: str, value: Any, kind: type) -> Any:
    """A hook may give the value itself, in place of its JSON text."""
    if isinstance(value, bytes | str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"input '{name}' is not JSON: {error!s:.200}") from None
    if not isinstance(value, kind):
        expected = "an object" if kind is dict else "a list"
        raise RequestError(f"input '{name}' holds {value!r:.80}, expected {expected} in JSON")
    return value
