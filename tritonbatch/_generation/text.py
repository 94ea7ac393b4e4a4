"""Turns a row's tokens into text as they come: whole characters, and no part of a stop string."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from .settings import Settings

_CONTEXT_TOKENS = 8  # Whether a token starts with a space may depend on those before it.
_BROKEN = "\ufffd"  # What the bytes of an incomplete character decode to.


class TextStream:
    """
    Args:
        tokenizer: One of transformers.
        prompt: The tokens that the text continues.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], settings: Settings) -> None:
        fast = getattr(tokenizer, "backend_tokenizer", None)
        self.has_stopped = False
        self._tokenizer, self._settings = fast or tokenizer, settings
        # The context must start and end with a whole character.
        tails = (list(prompt[-count:]) for count in range(_CONTEXT_TOKENS, 0, -1))
        self._ids = next((ids for ids in tails if _BROKEN not in self._tokenizer.decode(ids)), [])
        self._stream = fast and DecodeStream(self._ids or None, settings.skip_special_tokens)
        self._length = len(self._decoded())  # Of all the text that the stream has given.
        self._held, self._tokens = "", 0

    def add(self, token: int) -> str:
        """The text that can be sent now."""
        self._ids.append(token)
        self._tokens += 1
        return self._release(self._next_piece(token))

    def _release(self, piece: str) -> str:
        self._length += len(piece)
        may_stop = self._tokens > (self._settings.min_tokens or 0)
        stops = (self._settings.stop or ()) if may_stop else ()
        text = self._held + piece
        if found := [(text.index(stop) + len(stop), -len(stop)) for stop in stops if stop in text]:
            end, before = min(found)
            self.has_stopped, self._held = True, ""
            return text[: end if self._settings.include_stop_str_in_output else end + before]
        starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in stops))
        sure = next(starts, len(text))
        self._held = text[sure:]
        return text[:sure]

    def finish(self) -> str:
        """What was held back, for a stop string or the rest of a character that never came."""
        text = "" if self.has_stopped else self._release(self._decoded()[self._length :])
        return text + self._held

    def _next_piece(self, token: int) -> str:
        if self._stream:
            try:
                return self._stream.step(self._tokenizer, token) or ""
            except Exception:  # The network has made bytes that are not UTF-8.
                self._stream = None
        return self._decoded().rstrip(_BROKEN)[self._length :]

    def _decoded(self) -> str:
        skips = self._settings.skip_special_tokens
        return str(self._tokenizer.decode(self._ids, skip_special_tokens=skips))
