"""Turns a chat's messages into a prompt, by the tokenizer's own template."""

import contextlib
import os
from typing import Any

from .._errors import RequestError
from .settings import parse_json


class ChatTemplate:
    """What the client sent is only ever the template's data.

    Args:
        system_prompt: The system message of each chat that has none.
    """

    def __init__(self, tokenizer: Any, system_prompt: str | None) -> None:
        self._tokenizer, self._system_prompt = tokenizer, system_prompt

    def render(self, sent: Any) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError("input 'messages' needs a chat template, and this model has none")
        listed = parse_json("messages", sent, list) or [None]
        messages = [_checked(number, each) for number, each in enumerate(listed)]
        if self._system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        options = {"tokenize": False, "add_generation_prompt": True}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template raises for a chat that it does not allow.
            raise RequestError(f"the chat template refused 'messages': {error!s:.200}") from None

    def openings(self) -> list[str]:
        """The texts that come before the first word of a client's, in each form of chat."""
        found = []
        for roles in (["user"], ["system", "user"]):
            with contextlib.suppress(RequestError):
                chats = ([{"role": role, "content": word} for role in roles] for word in "AB")
                found.append(os.path.commonprefix(list(map(self.render, chats))))
        return found


def _checked(number: int, message: Any) -> dict[str, Any]:
    """The message, with the parts of its content joined."""
    content = message.get("content") if isinstance(message, dict) else None
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not (isinstance(content, str) and isinstance(message.get("role"), str)):
        raise RequestError(
            f"in input 'messages', message {number} is {message!r:.80}, expected an object with a "
            "role, and a content that is a text or a list of text parts"
        )
    return {**message, "content": content}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str
