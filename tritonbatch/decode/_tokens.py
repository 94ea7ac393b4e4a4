"""Text to token ids, through a Hugging Face fast tokenizer."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from .._errors import ConfigError, RequestError
from .._hub import model_file, model_json
from .._spec.declarations import Window, Windows
from .._spec.dtypes import is_count
from ._base import Decoder, check_limits, require
from ._text import read_text

_MOST_WINDOW_TOKENS = 1 << 22  # In all the windows of one text, however much they overlap.


def _own_copy(given: Any) -> tuple[Any, str]:
    """The copy, and the side at which the tokenizer would cut a text."""
    kind = require("tokenizers", "'tokenizers<1'").Tokenizer
    if not hasattr(kind, "no_padding"):
        raise ImportError("tokenizers 1.0 has another API. Run: pip install 'tokenizers<1'")
    side = getattr(given, "truncation_side", None)
    if not isinstance(given, str | os.PathLike):
        fast = getattr(given, "backend_tokenizer", given)
        if not isinstance(fast, kind):
            raise ConfigError(
                f"got a {type(given).__name__}, expected a fast tokenizer or its name"
            )
        copy = kind.from_str(fast.to_str())
        copy.encode_special_tokens = fast.encode_special_tokens
    elif Path(given).is_file():
        copy = kind.from_file(str(given))
    elif path := model_file(str(given), "tokenizer.json"):
        copy = kind.from_file(str(path))
        side = model_json(str(given), "tokenizer_config.json").get("truncation_side")
    else:  # An older model has only a vocabulary, from which transformers builds the tokenizer.
        loader = require("transformers", "transformers").AutoTokenizer
        return _own_copy(loader.from_pretrained(given, trust_remote_code=False))
    return copy, side or (copy.truncation or {}).get("direction", "right")


@dataclass(frozen=True)
class _Settings:
    max_length: int
    add_special_tokens: bool
    types: str | None
    stride: int | None
    offsets: bool


class _Tokens(Decoder):
    _dims = (-1,)
    _dtype = np.int64
    _runs_beside = True

    def __init__(
        self, tokenizer: Any, settings: _Settings, after: str | None, max_bytes: int
    ) -> None:
        # While it works, the tokenizer keeps a hundred bytes or so for each token.
        super().__init__(read_text, max_bytes, expansion=100)
        self._settings = settings
        self._after = after
        self._aligned = (settings.types,) if settings.types else ()
        self._fans_out = settings.stride is not None
        self._gives_windows = bool(self._fans_out or settings.types or settings.offsets)
        self._encode = tokenizer.encode_batch
        if not settings.offsets:
            self._encode = getattr(tokenizer, "encode_batch_fast", self._encode)

    def __call__(self, items: list[Any]) -> list[Any]:
        values = list(map(self._pair if self._after else self._one, items))
        good = [index for index, value in enumerate(values) if not isinstance(value, RequestError)]
        special = self._settings.add_special_tokens
        encoded = self._encode([values[index] for index in good], add_special_tokens=special)
        for index, encoding in zip(good, encoded, strict=True):
            text = values[index][1] if self._after else values[index]
            values[index] = self._value(encoding, text)
        return values

    def _pair(self, items: tuple[bytes, bytes]) -> Any:
        first, second = map(self._one, items)
        if isinstance(first, RequestError):
            return RequestError(f"in '{self._after}', {first}")
        return second if isinstance(second, RequestError) else (first, second)

    def _value(self, encoding: Any, text: str) -> Any:
        settings = self._settings
        if len(encoding) > settings.max_length and settings.stride is None:
            return RequestError(
                f"got {len(encoding)} tokens, expected at most {settings.max_length}"
            )
        ids = np.array(encoding.ids, np.int64)
        if not self._gives_windows:
            return ids
        own = np.array([each == bool(self._after) for each in encoding.sequence_ids], bool)
        spans = self._spans(own)
        if isinstance(spans, RequestError):
            return spans
        aligned = {name: np.array(encoding.type_ids, np.int64) for name in self._aligned}
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) if settings.offsets else None
        windows = Windows()
        for span in spans:
            note = None
            if offsets is not None:
                note = {"text": text, "offsets": np.where(own[span, None], offsets[span], -1)}
            windows.append(Window(ids[span], {k: v[span] for k, v in aligned.items()}, note))
        return windows

    def _spans(self, own: Any) -> list[Any] | RequestError:
        """The places of each window's tokens. All hold the tokens that are not the text's own."""
        max_length, stride = self._settings.max_length, self._settings.stride or 0
        if len(own) <= max_length:
            return [slice(None)]
        places = np.flatnonzero(own)
        others = len(own) - len(places)
        room = max_length - others
        if room <= stride:
            most = max_length - stride - 1
            where = f", in '{self._after}' and special tokens" if self._after else ""
            found = f"got {others} tokens beside this text{where}"
            return RequestError(f"{found}, expected at most {most}")
        # Beside a long first text, the overlap shrinks, so that the windows stay few.
        step = max(room - stride, min(room, (max_length - stride) // 4))
        starts = range(0, len(places) - (room - step), step)
        if len(starts) * max_length > _MOST_WINDOW_TOKENS:
            most = _MOST_WINDOW_TOKENS // max_length
            return RequestError(f"got a text of {len(starts)} windows, expected at most {most}")
        before, after = np.arange(places[0]), np.arange(places[-1] + 1, len(own))
        return [np.concatenate([before, places[at : at + room], after]) for at in starts]


def tokens(
    tokenizer: Any,
    *,
    max_length: int = 512,
    truncate: bool | Literal["left", "right"] = False,
    add_special_tokens: bool = True,
    max_bytes: int = 1 << 20,
    after: str | None = None,
    types: str | None = None,
    stride: int | None = None,
    offsets: bool = False,
) -> Decoder:
    """UTF-8 text as int64 token ids, in one call to the tokenizer for all texts.

    Args:
        tokenizer: A fast tokenizer, a hub name, or the path of a tokenizer.json or of its folder.
            Its own padding and length are not used, and it is not changed.
        max_length: The most tokens in a text, special ones included.
        truncate: Cut a longer text: "right" keeps its start, "left" its end, and True does as the
            tokenizer would. By default it is refused.
        add_special_tokens: As the tokenizer's own argument.
        max_bytes: A longer text is refused before it is tokenized.
        after: Encode pairs, whose first text is that of the input with this name. That input is
            used up. With `truncate`, the longer text of a pair is cut.
        types: The name of a further input, to hold the token type ids.
        stride: Make a row of each window of a longer text. Windows overlap by this many tokens,
            and each holds the whole first text of a pair.
        offsets: Put `{"text", "offsets"}` into the row's context, under the input's name. For each
            token, the offsets hold its first and its end character, or -1 if it is not of the text.
    """
    check_limits(max_length=max_length)
    if stride is not None and (truncate or not is_count(stride, 0) or stride >= max_length):
        raise ConfigError(
            f"stride is {stride!r}, expected a whole number below max_length, and no truncate=True"
        )
    if isinstance(truncate, str) and truncate not in ("left", "right"):
        raise ConfigError(f'truncate is {truncate!r}, expected True, False, "left" or "right"')
    own, side = _own_copy(tokenizer)
    own.no_padding()
    own.no_truncation()
    if truncate:
        own.enable_truncation(max_length, direction=truncate if isinstance(truncate, str) else side)
    return _Tokens(
        own, _Settings(max_length, add_special_tokens, types, stride, offsets), after, max_bytes
    )
