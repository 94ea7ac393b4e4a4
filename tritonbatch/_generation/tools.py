"""The tools that a chat may call: the grammar of a call that it must make, and how its calls are
told from its text."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from .._errors import RequestError
from .grammars import json_rule
from .settings import Settings

_MOST_TOOLS = 128
_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*(?=\{)')
_CALL_START = re.compile(r'\{\s*"(?:name|arguments)"')


@dataclass(frozen=True)
class Tools:
    """
    Attributes:
        listed: The tools in OpenAI's form, as chat templates take them.
        schemas: The parameters of each function that may be called.
        is_required: Whether the reply must be a call.
    """

    listed: list[Any]
    schemas: dict[str, Any]
    is_required: bool
    allows_several: bool

    @classmethod
    def read(cls, settings: Settings) -> "Tools | None":
        """None stands for a chat that is not to know of any tool."""
        listed, choice = settings.tools or [], settings.tool_choice or "auto"
        if len(listed) > _MOST_TOOLS:
            raise RequestError(f"setting 'tools' has {len(listed)}, expected at most {_MOST_TOOLS}")
        schemas = dict(_function(number, each) for number, each in enumerate(listed))
        match choice:
            case "none":
                return None
            case "auto" | "required" if schemas:
                return cls(listed, schemas, choice == "required", settings.parallel_tool_calls)
            case "auto":
                return None
            case {"type": "function", "function": {"name": str(name)}} if name in schemas:
                return cls(listed, {name: schemas[name]}, True, False)
        raise RequestError(
            f"setting 'tool_choice' is {choice!r:.80}, expected 'auto', 'none', or with 'tools' "
            f"also 'required' or one of its functions, which are {list(schemas)}"
        )

    def grammar(self, of_text: str = "") -> str:
        """That of one call or, if the grammar of a text in Lark's syntax is given, of either."""
        choices = [f"call{number}" for number in range(len(self.schemas))] + ["text"] * bool(
            of_text
        )
        rules = [f"start: {' | '.join(choices)}", of_text.replace("start:", "text:", 1)]
        for number, (name, schema) in enumerate(self.schemas.items()):
            opening = json.dumps(f'{{"name": "{name}", "arguments": ')
            rules.append(f'call{number}: {opening} arguments{number} "}}"')
            rules.append(f"arguments{number}: {json_rule({'type': 'object', **schema})}")
        return "\n".join(rules)


def _function(number: int, tool: Any) -> tuple[str, Any]:
    match tool:
        case {"type": "function", "function": {"name": str(name), **rest}} if _NAME.fullmatch(name):
            schema = rest.get("parameters") or _NO_PARAMETERS
            if isinstance(schema, dict) and schema.get("type", "object") == "object":
                return name, schema
    raise RequestError(
        f"in setting 'tools', tool {number} is {tool!r:.80}, expected a function whose parameters "
        "are an object, and a name of up to 64 letters, digits, '_', '-' or '.'"
    )


class CallReader:
    """Passes a reply's text on, and holds it back from where a call may begin.

    Args:
        opening: What the model writes before the JSON of a call, such as "<tool_call>". With None,
            its calls have another form, which its tokenizer can read.
    """

    def __init__(self, tools: Tools, opening: str | None, tokenizer: Any) -> None:
        self._tools, self._tokenizer = tools, tokenizer
        self._is_json = tools.is_required or opening is not None
        self._holds_all = tools.is_required or opening is None
        self._signs = ['{"name"', '{\n  "name"', *([opening] if opening else [])]
        self._held = ""

    def add(self, piece: str) -> str:
        """The text that is sure to be no part of a call."""
        text = self._held + piece
        starts = (n for n in range(len(text)) if self._may_begin_call(text[n:].lstrip()))
        sure = 0 if self._holds_all else next(starts, len(text))
        self._held = text[sure:]
        return text[:sure]

    def finish(self, prompt: Sequence[int], tokens: Sequence[int]) -> tuple[str, list[Any]]:
        """The text that was held back and has turned out to be none of the calls, and the calls."""
        text, found = "", list(self._json_calls())
        if not self._is_json:
            with contextlib.suppress(ValueError):  # A reply that was cut off may not parse.
                known = {"prefix": list(prompt), "tools": self._tools.listed}
                reply = self._tokenizer.parse_response(list(tokens), **known)
                functions = [each["function"] for each in reply.get("tool_calls") or ()]
                found = [(each["name"], json.dumps(each["arguments"])) for each in functions]
                text = reply.get("content") or ""
        calls = [
            {"name": name, "arguments": sent} for name, sent in found if name in self._tools.schemas
        ]
        return text if calls else self._held, calls if self._tools.allows_several else calls[:1]

    def _may_begin_call(self, text: str) -> bool:
        return any(text.startswith(sign) or sign.startswith(text) for sign in self._signs)

    def _json_calls(self) -> Iterator[tuple[str, str]]:
        """The arguments stay as they were written, since a number may not fit a float."""
        text, decode, end = self._held, json.JSONDecoder().raw_decode, 0
        with contextlib.suppress(ValueError, RecursionError):
            while start := _CALL_START.search(text, end):
                call, end = decode(text, start.start())
                if key := _ARGUMENTS_KEY.search(text, start.start(), end):
                    yield str(call.get("name")), text[key.end() : decode(text, key.end())[1]]
