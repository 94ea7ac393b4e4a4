"""Text to token ids, through a Hugging Face fast tokenizer."""

import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import ConfigError, RequestError
from .._spec.declarations import Window, Windows
from .._spec.dtypes import is_count
from ._base import Decoder, check_limits, require
from ._text import read_text

_MOST_WINDOW_TOKENS = 1 << 22  # In all the windows of one text, however much they overlap.

_Ids = NDArray[np.int64]


class _Source(NamedTuple):
    tokenizer: Any  # This is a copy, which neither pads nor cuts.
    side: str  # The original would cut a text at this side.
    pad_id: int


def _load(given: Any) -> _Source:
    kind = require("tokenizers", "'tokenizers<1'").Tokenizer
    if not hasattr(kind, "no_padding"):
        raise ImportError("tokenizers 1.0 has another API. Run: pip install 'tokenizers<1'")
    if isinstance(given, str | os.PathLike):
        if Path(given).is_file():
            given = kind.from_file(str(given))
        else:
            loader = require("transformers", "transformers").AutoTokenizer
            given = loader.from_pretrained(given, trust_remote_code=False)
    fast = getattr(given, "backend_tokenizer", given)
    if not isinstance(fast, kind):
        raise ConfigError(f"got a {type(given).__name__}, expected a fast tokenizer or its name")
    copy = kind.from_str(fast.to_str())
    copy.encode_special_tokens = getattr(given, "split_special_tokens", fast.encode_special_tokens)
    side = getattr(given, "truncation_side", (copy.truncation or {}).get("direction", "right"))
    pad_id = getattr(given, "pad_token_id", (copy.padding or {}).get("pad_id"))
    copy.no_padding()
    copy.no_truncation()
    return _Source(copy, side, pad_id or 0)


class _Template:
    """Where the tokenizer puts its special tokens around one text or two, and the types it gives.

    The tokenizer could join a pair itself. But it would tokenize both texts anew for every pair,
    and in cutting them it would build every combination of their overflowing parts.
    """

    def __init__(self, tokenizer: Any, texts: int, add_special_tokens: bool) -> None:
        kind = require("tokenizers", "tokenizers").Encoding
        first, second = kind.merge([]), kind.merge([])
        first.pad(1)  # One token stands for each text.
        second.pad(1, pad_type_id=1)
        example = tokenizer.post_process(first, second if texts == 2 else None, add_special_tokens)
        self._texts: list[int | None] = example.sequence_ids  # A special token has None.
        self._ids = list(np.array(example.ids, np.int64)[:, None])
        self._types = np.array(example.type_ids, np.int64)
        self._is_last_text = np.array([each == texts - 1 for each in self._texts])
        self.special_tokens = self._texts.count(None)

    def ids(self, texts: list[_Ids]) -> _Ids:
        parts = zip(self._texts, self._ids, strict=True)
        return np.concatenate([special if text is None else texts[text] for text, special in parts])

    def types(self, texts: list[_Ids]) -> _Ids:
        return self._types.repeat(self._lengths(texts))

    def offsets(self, texts: list[_Ids], of_last_text: _Ids) -> _Ids:
        is_last_text = self._is_last_text.repeat(self._lengths(texts))
        offsets = np.full((len(is_last_text), 2), -1, np.int64)
        offsets[is_last_text] = of_last_text
        return offsets

    def _lengths(self, texts: list[_Ids]) -> list[int]:
        return [1 if text is None else len(texts[text]) for text in self._texts]


@dataclass(frozen=True)
class _Settings:
    max_length: int
    cut_side: str | None
    add_special_tokens: bool
    types: str | None
    stride: int | None
    offsets: bool


class _FirstText(NamedTuple):
    item: bytes | str  # Holding it keeps any other text from getting its `id`.
    length: int
    ids: _Ids  # These are only those that a row has room for.


class _LastCall(threading.local):
    """The first texts of this thread's last call, since a request's pairs may take many calls.

    They are found by identity. If an equal text were found, the time taken would tell a client
    what another has sent.
    """

    def __init__(self) -> None:
        self.first_texts: dict[int, _FirstText | RequestError] = {}


class _Tokens(Decoder):
    _dims = (-1,)
    _dtype = np.int64
    _runs_on_own_thread = True

    def __init__(
        self, source: _Source, settings: _Settings, after: str | None, max_bytes: int
    ) -> None:
        # While it works, the tokenizer keeps a hundred bytes or so for each token.
        super().__init__(read_text, max_bytes, expansion=100)
        self._settings = settings
        self._after = after
        self._pad = source.pad_id
        self._aligned = (settings.types,) if settings.types else ()
        self._fans_out = settings.stride is not None
        self._gives_windows = bool(self._fans_out or settings.types or settings.offsets)
        self._template = _Template(source.tokenizer, 2 if after else 1, settings.add_special_tokens)
        self._room = settings.max_length - self._template.special_tokens
        if self._room < 1:
            raise ConfigError(
                f"max_length is {settings.max_length}, expected more than the "
                f"{self._template.special_tokens} special tokens"
            )
        tokenizer = source.tokenizer
        self._encode = tokenizer.encode_batch if settings.offsets else tokenizer.encode_batch_fast
        self._last_call = _LastCall()

    def __call__(self, items: list[Any]) -> list[Any]:
        firsts: list[Any] = [None] * len(items)
        if self._after:
            firsts = self._first_texts([first for first, _ in items])
            items = [second for _, second in items]
        values: list[Any] = [
            first if isinstance(first, RequestError) else self._one(item)
            for first, item in zip(firsts, items, strict=True)
        ]
        good = [index for index, value in enumerate(values) if not isinstance(value, RequestError)]
        encoded = self._encode([values[index] for index in good], add_special_tokens=False)
        for index, encoding in zip(good, encoded, strict=True):
            try:
                values[index] = self._value(firsts[index], values[index], encoding)
            except RequestError as error:
                values[index] = RequestError(str(error))  # Its frames would hold all encodings.
        return values

    def _first_texts(self, items: list[bytes | str]) -> list[_FirstText | RequestError]:
        known, distinct = self._last_call.first_texts, {id(item): item for item in items}
        found = {key: known.get(key) or self._first_text(item) for key, item in distinct.items()}
        self._last_call.first_texts = {
            key: each for key, each in found.items() if isinstance(each, _FirstText)
        }
        return [found[id(item)] for item in items]

    def _first_text(self, item: bytes | str) -> _FirstText | RequestError:
        text = self._one(item.encode(errors="surrogatepass") if isinstance(item, str) else item)
        if isinstance(text, RequestError):
            return RequestError(f"in '{self._after}', {text}")
        ids = self._encode([text], add_special_tokens=False)[0].ids
        return _FirstText(item, len(ids), np.array(ids[self._kept(len(ids), self._room)], np.int64))

    def _value(self, first: _FirstText | None, text: str, encoding: Any) -> Any:
        settings, template = self._settings, self._template
        ids = np.array(encoding.ids, np.int64)
        first_length, spans = self._spans(first.length if first else 0, len(ids))
        before = [first.ids[self._kept(len(first.ids), first_length)]] if first else []
        if not self._gives_windows:
            return template.ids([*before, ids[spans[0]]])
        offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2) if settings.offsets else None
        windows = Windows()
        for span in spans:
            texts, note = [*before, ids[span]], None
            if offsets is not None:
                note = {"text": text, "offsets": template.offsets(texts, offsets[span])}
            aligned = {name: template.types(texts) for name in self._aligned}
            windows.append(Window(template.ids(texts), aligned, note))
        return windows

    def _spans(self, first_length: int, length: int) -> tuple[int, list[slice]]:
        """How many of the first text's tokens each row keeps, and which of this text's."""
        settings, room = self._settings, self._room
        if first_length + length <= room:
            return first_length, [slice(None)]
        if settings.stride is not None:
            return first_length, self._windows(first_length, length, settings.stride)
        if not settings.cut_side:
            total = first_length + length + self._template.special_tokens
            raise RequestError(f"got {total} tokens, expected at most {settings.max_length}")
        # As in the tokenizer's "longest_first", the shorter text keeps up to half of the room.
        shorter = min(first_length, length, room // 2)
        first_length = shorter if first_length <= length else room - shorter
        return first_length, [self._kept(length, room - first_length)]

    def _kept(self, length: int, most: int) -> slice:
        is_left = self._settings.cut_side == "left"
        return slice(max(length - most, 0), None) if is_left else slice(most)

    def _windows(self, first_length: int, length: int, stride: int) -> list[slice]:
        max_length, room = self._settings.max_length, self._room - first_length
        if room <= stride:
            where = f", in '{self._after}' and special tokens" if self._after else ""
            found = f"got {max_length - room} tokens beside this text{where}"
            raise RequestError(f"{found}, expected at most {max_length - stride - 1}")
        # Beside a long first text, the overlap shrinks, so that the windows stay few.
        step = max(room - stride, min(room, (max_length - stride) // 4))
        starts = range(0, length - (room - step), step)
        if len(starts) * max_length > _MOST_WINDOW_TOKENS:
            most = _MOST_WINDOW_TOKENS // max_length
            raise RequestError(f"got a text of {len(starts)} windows, expected at most {most}")
        return [slice(start, start + room) for start in starts]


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
        tokenizer: A fast tokenizer, the path of a tokenizer.json, or a hub name or a folder for
            `AutoTokenizer`. It is not changed, and its own length is not used. Its pad id pads the
            input, unless that has a `pad=`.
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
    source = _load(tokenizer)
    cut_side = truncate if isinstance(truncate, str) else source.side if truncate else None
    settings = _Settings(max_length, cut_side, add_special_tokens, types, stride, offsets)
    return _Tokens(source, settings, after, max_bytes)
