"""The part of a config that `tune` varies, and how it is written into the config's text."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from ..._errors import ToolError
from ..._spec.pbtxt import without_comments

_PARAMETERS = ("instance_threads", "max_rows", "max_elements")
_NUMBER = r"\s*:\s*(\w+)"


class Setting(NamedTuple):
    """Where the config says nothing, a value is 0."""

    max_batch_size: int
    delay_microseconds: int
    instances: int
    instance_threads: int
    max_rows: int
    max_elements: int
    has_dynamic_batching: bool = True

    @classmethod
    def of(cls, text: str) -> "Setting":
        config = text_format.Parse(text, model_config_pb2.ModelConfig())
        values = {key: each.string_value.strip() for key, each in config.parameters.items()}
        threads, rows, elements = (
            int(values[key]) if values.get(key, "").isdecimal() else 0 for key in _PARAMETERS
        )
        return cls(
            max_batch_size=config.max_batch_size,
            delay_microseconds=config.dynamic_batching.max_queue_delay_microseconds,
            instances=next((group.count for group in config.instance_group), 0) or 1,
            instance_threads=threads,
            max_rows=rows,
            max_elements=elements,
            has_dynamic_batching=config.HasField("dynamic_batching"),
        )

    def __str__(self) -> str:
        words = [f"batch {self.max_batch_size}"]
        if self.has_dynamic_batching:
            words.append(f"delay {self.delay_microseconds / 1000:g} ms")
        words.append(f"instances {self.instances}")
        return ", ".join(words + [f"{k} {v}" for k in _PARAMETERS if (v := getattr(self, k))])


def rewritten(text: str, setting: Setting) -> str:
    """The config with this setting. Its other lines, and all its comments, stay as they are."""
    before = Setting.of(text)
    for key, value in setting._asdict().items():
        if value == getattr(before, key):
            continue
        if key in _PARAMETERS:
            pattern = rf"""key\s*:\s*["']{key}["'][^}}]*?string_value\s*:\s*["']([^"']*)"""
            line = f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
            text = _replaced(text, pattern, str(value)) or _appended(text, line)
        elif key == "max_batch_size":
            text = _replaced(text, rf"\bmax_batch_size{_NUMBER}", str(value)) or text
        elif key == "has_dynamic_batching":
            if not Setting.of(text).has_dynamic_batching:  # A delay may have brought the block.
                text = _appended(text, "dynamic_batching { }")
        elif key == "instances":
            text = _set_in_block(text, "instance_group", "count", value)
        else:
            text = _set_in_block(text, "dynamic_batching", "max_queue_delay_microseconds", value)
    try:
        is_right = Setting.of(text) == setting
    except text_format.ParseError:
        is_right = False
    if not is_right:
        raise ToolError("the config is laid out in a way that tune cannot edit; see configs/ragged")
    return text


def _set_in_block(text: str, block: str, key: str, value: int) -> str:
    opening = rf"\b{block}\s*:?\s*\[?\s*\{{"
    # One level of inner braces may come before the key, as a queue policy's do.
    before_key = r"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*?"
    return (
        _replaced(text, rf"{opening}{before_key}\b{key}{_NUMBER}", str(value))
        or _replaced(text, f"{opening}()", f" {key}: {value} ")
        or _appended(text, f"{block} {{ {key}: {value} }}")
    )


def _replaced(text: str, pattern: str, new: str) -> str | None:
    """Replaces the pattern's group at its first match outside the comments."""
    if not (found := re.search(pattern, without_comments(text))):
        return None
    rest = text[found.end(1) :]
    return text[: found.start(1)] + (new.rstrip() if rest[:1].isspace() else new) + rest


def _appended(text: str, line: str) -> str:
    return f"{text.rstrip()}\n{line}\n"


def choices(
    config: Mapping[str, Any],
    p95_ms: float,
    cores: int,
    row_elements: int,
    is_ours: bool,
    least_rows: int = 1,
) -> list[list[dict[str, int]]]:
    """For each thing that can be tuned in this model, the changes to try. The weightiest is first.

    `cores` is 0 for a model on a GPU. `row_elements` is the size of the largest row in
    the samples, or 0 if that is not known. `least_rows` is the most rows that a sample has.
    """
    found: list[list[dict[str, int]]] = []
    if len(config.get("instance_group", ())) <= 1:
        if cores and is_ours:
            layouts = [(n, cores // n) for n in (1, 2, 4, 8) if n <= cores]
            layouts += [(1, cores // 2)] * (cores > 1)
            found.append([{"instances": n, "instance_threads": threads} for n, threads in layouts])
        else:
            found.append([{"instances": n} for n in (1, 2, 3)])
    if config.get("max_batch_size") and "sequence_batching" not in config:
        if "dynamic_batching" not in config:
            found.insert(0, [{"has_dynamic_batching": True}])
        found.append([{"max_batch_size": rows} for rows in (8, 32, 128) if rows >= least_rows])
        delays = [0, *(int(float(f"{p95_ms * 1000 * share:.1g}")) for share in (0.02, 0.2))]
        found.append(
            [{"delay_microseconds": each, "has_dynamic_batching": True} for each in delays]
        )
        if is_ours:
            budgets = [{"max_rows": 16}]
            if row_elements:
                budgets.append({"max_elements": 1 << (8 * row_elements - 1).bit_length()})
            found.append(budgets)
    return found
