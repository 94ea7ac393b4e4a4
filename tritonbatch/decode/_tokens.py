"""Text to token ids, through a Hugging Face fast tokenizer."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from .._errors import ConfigError, RequestError
from ._base import Decoder, check_limits, require
from ._text import read_text


def _own_copy(given: Any) -> Any:
    kind = require("tokenizers", "'tokenizers<1'").Tokenizer
    if not hasattr(kind, "no_padding"):
        raise ImportError("tokenizers 1.0 has another API. Run: pip install 'tokenizers<1'")
    if isinstance(given, str | os.PathLike):
        path = Path(given, "tokenizer.json") if Path(given).is_dir() else Path(given)
        return kind.from_file(str(path)) if path.is_file() else kind.from_pretrained(str(given))
    fast = getattr(given, "backend_tokenizer", given)
    if not isinstance(fast, kind):
        raise ConfigError(f"got a {type(given).__name__}, expected a fast tokenizer or its name")
    copy = kind.from_str(fast.to_str())
    copy.encode_special_tokens = fast.encode_special_tokens
    return copy


class _Tokens(Decoder):
    _dims = (-1,)
    _dtype = np.int64

    def __init__(self, tokenizer: Any, max_length: int, special: bool, max_bytes: int) -> None:
        # While it works, the tokenizer keeps a hundred bytes or so for each token.
        super().__init__(read_text, max_bytes, expansion=100)
        self._encode = getattr(tokenizer, "encode_batch_fast", tokenizer.encode_batch)
        self._max_length = max_length
        self._special = special

    def __call__(self, items: list[bytes]) -> list[Any]:
        values = super().__call__(items)
        good = [index for index, value in enumerate(values) if isinstance(value, str)]
        encoded = self._encode([values[index] for index in good], add_special_tokens=self._special)
        for index, encoding in zip(good, encoded, strict=True):
            if len(encoding) <= self._max_length:
                values[index] = np.array(encoding.ids, np.int64)
            else:
                values[index] = RequestError(
                    f"got {len(encoding)} tokens, expected at most {self._max_length}"
                )
        return values


def tokens(
    tokenizer: Any,
    *,
    max_length: int = 512,
    truncate: bool = False,
    add_special_tokens: bool = True,
    max_bytes: int = 1 << 20,
) -> Decoder:
    """UTF-8 text as int64 token ids, in one call to the tokenizer for all texts.

    Args:
        tokenizer: A fast tokenizer, a hub name, or the path of a tokenizer.json or of its folder.
            Its own padding and truncation settings are not used, and it is not changed.
        max_length: The most tokens in a text, special ones included.
        truncate: Cut a longer text at its end. By default it is refused.
        add_special_tokens: As the tokenizer's own argument.
        max_bytes: A longer text is refused before it is tokenized.
    """
    check_limits(max_length=max_length)
    own = _own_copy(tokenizer)
    own.no_padding()
    own.no_truncation()
    if truncate:
        own.enable_truncation(max_length)
    return _Tokens(own, max_length, add_special_tokens, max_bytes)
