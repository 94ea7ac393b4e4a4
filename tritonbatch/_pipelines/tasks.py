"""The pipeline tasks that take one text, image or recording, and the arguments of each.

A pipeline hands some arguments on to its tokenizer or to `generate()`, where a client could make
them take any time or memory. So only those that are listed here may be sent.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

from .._errors import RequestError

_MOST_TEXTS, _LONGEST_TEXT = 1000, 1000


class _Argument(NamedTuple):
    expected: str
    accepts: Callable[[Any], Any]


def _number(least: float, most: float, kinds: tuple[type, ...] = (int, float)) -> _Argument:
    expected = f"a {'whole ' * (float not in kinds)}number from {least} to {most}"
    return _Argument(expected, lambda value: type(value) in kinds and least <= value <= most)


def _whole(least: int, most: int) -> _Argument:
    return _number(least, most, (int,))


def _one_of(*values: str) -> _Argument:
    return _Argument(f"one of {list(values)}", lambda value: value in values)


def _or_null(argument: _Argument) -> _Argument:
    return _Argument(f"{argument.expected}, or null", lambda v: v is None or argument.accepts(v))


def _texts(least: int) -> _Argument:
    def accepts(value: Any) -> bool:
        listed = value.split(",") if isinstance(value, str) else value
        is_list = isinstance(listed, list) and least <= len(listed) <= _MOST_TEXTS
        return is_list and all(isinstance(t, str) and 0 < len(t) <= _LONGEST_TEXT for t in listed)

    expected = f"a list of {least} to {_MOST_TEXTS} texts of 1 to {_LONGEST_TEXT} characters"
    return _Argument(expected, accepts)


_SWITCH = _Argument("true or false", lambda value: type(value) is bool)
_SHARE, _COUNT, _FINITE = _number(0, 1), _whole(1, 100_000), _number(-1e6, 1e6)
_LABELS = _Argument(_texts(1).expected, lambda value: type(value) is list and _texts(1)[1](value))
# The pipeline calls its `format`, which would follow attributes or pad to any width.
_TEMPLATE = _Argument(
    f"a text of up to {_LONGEST_TEXT} characters, with one {{}} and no other braces",
    lambda v: type(v) is str and len(v) <= _LONGEST_TEXT and re.fullmatch("[^{}]*{}[^{}]*", v),
)
_SCORING = {"top_k": _or_null(_COUNT), "function_to_apply": _one_of("softmax", "sigmoid", "none")}
_ZERO_SHOT = {"candidate_labels": _LABELS, "hypothesis_template": _TEMPLATE}


class Task(NamedTuple):
    """
    Attributes:
        is_batched: Whether the pipeline calls its network with one row of each tensor.
        shared_inputs: Those tensors of the network that hold all labels, in place of one row.
        outputs: Those that the pipeline reads. By default it gets all that have a row.
    """

    takes: Literal["text", "image", "audio"]
    arguments: Mapping[str, _Argument]
    is_batched: bool = True
    shared_inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()

    def check(self, arguments: Any) -> None:
        if not isinstance(arguments, dict):
            raise RequestError(f"input 'arguments' holds {arguments!r:.80}, expected an object")
        for name, value in arguments.items():
            if name not in self.arguments:
                expected = f"one of {list(self.arguments)}" if self.arguments else "none"
                raise RequestError(f"input 'arguments' has {name!r:.80}, expected {expected}")
            if not self.arguments[name].accepts(value):
                found = f"in input 'arguments', '{name}' is {value!r:.80}"
                raise RequestError(f"{found}, expected {self.arguments[name].expected}")
        if "candidate_labels" in self.arguments.keys() - arguments.keys():
            expected = self.arguments["candidate_labels"].expected
            raise RequestError(f"input 'arguments' has no 'candidate_labels', expected {expected}")


_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
TASKS = {
    "feature-extraction": Task("text", {"truncation": _SWITCH}),
    "fill-mask": Task("text", {"top_k": _COUNT, "targets": _texts(1)}),
    "text-classification": Task("text", _SCORING | {"truncation": _SWITCH}),
    "token-classification": Task(
        "text",
        {
            "aggregation_strategy": _one_of("none", "simple", "first", "average", "max"),
            "ignore_labels": _texts(0),
            "stride": _whole(0, 256),
        },
    ),
    "zero-shot-classification": Task(
        "text", _ZERO_SHOT | {"candidate_labels": _texts(1), "multi_label": _SWITCH}
    ),
    "text-to-audio": Task("text", {}, is_batched=False),
    "image-classification": Task("image", _SCORING),
    "image-feature-extraction": Task("image", {"pool": _SWITCH}),
    "object-detection": Task("image", {"threshold": _SHARE}),
    "image-segmentation": Task(
        "image",
        {
            "subtask": _one_of("semantic", "instance", "panoptic"),
            "threshold": _SHARE,
            "mask_threshold": _SHARE,
            "overlap_mask_area_threshold": _SHARE,
        },
    ),
    "depth-estimation": Task("image", {}),
    "zero-shot-image-classification": Task(
        "image", _ZERO_SHOT, shared_inputs=_TEXT_INPUTS, outputs=("logits_per_image",)
    ),
    "zero-shot-object-detection": Task(
        "image",
        {"candidate_labels": _LABELS, "threshold": _SHARE, "top_k": _COUNT},
        is_batched=False,
    ),
    "mask-generation": Task(
        "image",
        {
            "points_per_batch": _whole(1, 256),
            "points_per_crop": _whole(1, 64),
            "crops_n_layers": _whole(0, 2),
            "crop_overlap_ratio": _SHARE,
            "crops_nms_thresh": _SHARE,
            "pred_iou_thresh": _SHARE,
            "stability_score_thresh": _SHARE,
            "stability_score_offset": _FINITE,
            "mask_threshold": _FINITE,
            "output_rle_mask": _SWITCH,
            "output_bboxes_mask": _SWITCH,
        },
        is_batched=False,
    ),
    "audio-classification": Task("audio", _SCORING),
    "automatic-speech-recognition": Task(
        "audio",
        {
            "chunk_length_s": _number(1, 120),
            "stride_length_s": _number(0, 30),
            "return_timestamps": _Argument(
                "'word', 'char', true or false",
                lambda value: value in ("word", "char", True, False),
            ),
        },
    ),
    "zero-shot-audio-classification": Task(
        "audio", _ZERO_SHOT, shared_inputs=_TEXT_INPUTS, outputs=("logits_per_audio",)
    ),
}
