"""Turns a row's tokens into text as they come: whole characters, and no part of a stop string."""

import os
import re
from collections.abc import Sequence
from typing import Any

from .settings import Settings

_CONTEXT_TOKENS = 8  # Whether a token starts with a space may depend on those before it.
_MOST_TOKENS = 32  # With more, decoding starts again from the last few.
_BROKEN = "\ufffd"  # What the bytes of an incomplete character decode to.
# A tokenizer that tidies spaces may yet take one out of such an end, as before "." or "n't".
_UNTIDY_END = re.compile(r"(?: | n| n'| '| 'v| 'r)\Z")


class TextStream:
    """The pieces that it gives add up to what the tokenizer's `decode` gives for all the tokens.

    Args:
        tokenizer: One of transformers.
        prompt: The tokens that the text continues.
    """

    def __init__(self, tokenizer: Any, prompt: Sequence[int], settings: Settings) -> None:
        self.has_stopped = False
        self._tokenizer, self._settings = tokenizer, settings
        self._ids, self._given = self._context(prompt)  # `_given` is the text of `_ids` so far.
        self._prompt_text: str | None = self._given
        self._held, self._count = "", 0

    def add(self, token: int) -> str:
        """The text that can be sent now."""
        self._count += 1
        if self._stops() and (stop := self._stop_through(token)) is not None:
            return stop
        self._ids.append(token)
        text = self._decode(self._ids)
        if self._may_be_tidied():
            return ""
        piece = self._new_part(text.rstrip(_BROKEN))
        if len(self._ids) > _MOST_TOKENS and self._given == text:
            self._ids, self._given = self._context(self._ids)
        return self._release(piece)

    def finish(self) -> str:
        """What was held back, for a stop string or the rest of a character that never came."""
        text = "" if self.has_stopped else self._release(self._new_part(self._decode(self._ids)))
        return text + self._held

    def _context(self, ids: Sequence[int]) -> tuple[list[int], str]:
        """The last few tokens, which start and end with a whole character, and their text."""
        tails = (list(ids[-count:]) for count in range(min(_CONTEXT_TOKENS, len(ids)), 0, -1))
        decoded = ((tail, self._decode(tail)) for tail in tails)
        return next((each for each in decoded if _BROKEN not in each[1]), ([], ""))

    def _decode(self, ids: list[int]) -> str:
        skips = self._settings.skip_special_tokens
        return str(self._tokenizer.decode(ids, skip_special_tokens=skips))

    def _may_be_tidied(self) -> bool:
        if not self._tokenizer.clean_up_tokenization_spaces:
            return False
        skips = self._settings.skip_special_tokens
        untidy = self._tokenizer.decode(self._ids, skips, clean_up_tokenization_spaces=False)
        return bool(_UNTIDY_END.search(untidy))

    def _new_part(self, text: str) -> str:
        if self._prompt_text is not None and not self._prompt_text.startswith(text):
            # Tidying may have taken a space from the prompt's end, which must cost no new letter.
            self._given, self._prompt_text = os.path.commonprefix([self._prompt_text, text]), None
        piece = text[len(self._given) :]
        self._given += piece
        return piece

    def _stops(self) -> tuple[str, ...]:
        may_stop = self._count > (self._settings.min_tokens or 0)
        return (self._settings.stop or ()) if may_stop else ()

    def _stop_through(self, token: int) -> str | None:
        """A special token is left out of the text, and yet may be a stop string or a part of one.
        Returns the rest of the text if it is."""
        if self._decode([token]) or not (special := self._tokenizer.decode([token])):
            return None
        unsent = self._held + self._decode(self._ids)[len(self._given) :]
        for stop in self._stops():
            before, found, _ = stop.partition(special)
            if found and unsent.endswith(before):
                self.has_stopped, self._held = True, ""
                if self._settings.include_stop_str_in_output:
                    return unsent + str(special)
                return unsent.removesuffix(before)
        return None

    def _release(self, piece: str) -> str:
        stops, text = self._stops(), self._held + piece
        if found := [(text.index(stop) + len(stop), -len(stop)) for stop in stops if stop in text]:
            end, before = min(found)
            self.has_stopped, self._held = True, ""
            return text[: end if self._settings.include_stop_str_in_output else end + before]
        starts = (n for n in range(len(text)) if any(stop.startswith(text[n:]) for stop in stops))
        sure = next(starts, len(text))
        self._held = text[sure:]
        return text[:sure]
