"""Turns a chat's messages into a prompt, by the tokenizer's own template."""

import contextlib
import functools
import json
import os
import re
from typing import Any

from .._errors import RequestError
from .settings import parse_json
from .tools import Tools

# A template that knows nothing of tools gets this in its first message.
_INSTRUCTION = (
    "You can call these functions:\n{}\n"
    'To call one, answer only with JSON, as in {{"name": "its_name", "arguments": {{"key": 1}}}}'
)
_EXAMPLE = "example_function"
_QUESTION = {"role": "user", "content": "A"}
_EXAMPLE_TOOL = {"name": _EXAMPLE, "description": "B", "parameters": {"properties": {}}}
_EXAMPLE_CALL = {"id": "123456789", "function": {"name": _EXAMPLE, "arguments": {}}}


class ChatTemplate:
    """What the client sent is only ever the template's data.

    Args:
        system_prompt: The system message of each chat that has none.
    """

    def __init__(self, tokenizer: Any, system_prompt: str | None) -> None:
        self._tokenizer, self._system_prompt = tokenizer, system_prompt

    def render(self, sent: Any, tools: Tools | None = None) -> str:
        if not self._tokenizer.chat_template:
            raise RequestError("input 'messages' needs a chat template, and this model has none")
        listed = parse_json("messages", sent, list) or [None]
        messages = [_checked(number, each) for number, each in enumerate(listed)]
        if self._system_prompt and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._system_prompt})
        if not self._knows_tools:
            return self._applied(_spelt_out(messages, tools))
        return self._applied(messages, tools=tools.listed if tools else None)

    def openings(self) -> list[str]:
        """The texts that come before the first word of a client's, in each form of chat."""
        found = []
        for roles in (["user"], ["system", "user"]):
            with contextlib.suppress(RequestError):
                chats = ([{"role": role, "content": word} for role in roles] for word in "AB")
                found.append(os.path.commonprefix(list(map(self.render, chats))))
        return found

    def call_opening(self) -> str | None:
        """What the model writes before the JSON of a call, as the template shows. It is None if
        calls have another form, which the tokenizer can read."""
        if not self._knows_tools:
            return ""
        answer = {"role": "assistant", "content": "", "tool_calls": [_as_function(_EXAMPLE_CALL)]}
        tools = [_as_function({"function": _EXAMPLE_TOOL})]
        question = self._applied([_QUESTION], tools=tools)
        chat = self._applied([_QUESTION, answer], tools=tools, add_generation_prompt=False)
        reply = chat[len(os.path.commonprefix([question, chat])) :]
        if found := re.search(rf'(\S*)\s*\{{\s*"name":\s*"{_EXAMPLE}"', reply):
            ids = self._tokenizer.encode(found[1], add_special_tokens=False)
            return str(self._tokenizer.decode(ids, skip_special_tokens=True)).strip()
        if getattr(self._tokenizer, "response_template", None):
            return None
        raise RequestError(
            "setting 'tool_choice' is 'auto', expected 'required' or a function, since this "
            "model's own calls are not JSON, and its tokenizer has no response_template for them"
        )

    @functools.cached_property
    def _knows_tools(self) -> bool:
        with contextlib.suppress(RequestError):
            tools = [_as_function({"function": _EXAMPLE_TOOL})]
            return _EXAMPLE in self._applied([_QUESTION], tools=tools)
        return False

    def _applied(self, messages: list[Any], **options: Any) -> str:
        options = {"tokenize": False, "add_generation_prompt": True} | options
        try:
            return str(self._tokenizer.apply_chat_template(messages, **options))
        except Exception as error:  # A template raises for a chat that it does not allow.
            raise RequestError(f"the chat template refused 'messages': {error!s:.200}") from None


def _as_function(described: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", **described}


def _checked(number: int, message: Any) -> dict[str, Any]:
    """The message as templates take it: its content is one text, and arguments are objects."""
    sent = message if isinstance(message, dict) else {}
    content, calls = sent.get("content"), sent.get("tool_calls")
    content = "" if calls and content is None else content
    if isinstance(content, list) and all(map(_is_text_part, content)):
        content = "\n".join(part["text"] for part in content)
    if not (isinstance(content, str) and isinstance(sent.get("role"), str)):
        raise RequestError(
            f"in input 'messages', message {number} is {message!r:.80}, expected an object with a "
            "role, and a content that is a text or a list of text parts"
        )
    checked = {key: value for key, value in sent.items() if value} | {"content": content}
    if calls:
        listed = calls if isinstance(calls, list) else [calls]
        checked["tool_calls"] = [_checked_call(number, each) for each in listed]
    return {**checked, "role": sent["role"]}


def _checked_call(number: int, call: Any) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        match call:
            case {"function": {"name": str(name), "arguments": str() | dict() as sent}}:
                arguments = json.loads(sent or "{}") if isinstance(sent, str) else sent
                return {**call, "function": {"name": name, "arguments": arguments}}
    raise RequestError(
        f"in input 'messages', message {number} has the call {call!r:.80}, expected a function "
        "with a name, and with arguments in JSON"
    )


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and type(part.get("text")) is str


def _spelt_out(messages: list[dict[str, Any]], tools: Tools | None) -> list[dict[str, Any]]:
    """Puts the tools and the calls into the contents, where a plain template will show them."""
    for message in messages:
        calls = (json.dumps(each["function"]) for each in message.pop("tool_calls", ()))
        message["content"] = "\n".join(filter(None, (message["content"], *calls)))
    if not tools:
        return messages
    listing = "\n".join(json.dumps(each["function"], ensure_ascii=False) for each in tools.listed)
    # Some templates allow no system message, so the first message takes them, whatever its role.
    first, instruction = messages[0], _INSTRUCTION.format(listing)
    return [{**first, "content": f"{instruction}\n\n{first['content']}"}, *messages[1:]]
