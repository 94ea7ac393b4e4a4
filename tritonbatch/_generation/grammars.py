"""Keeps a text within a JSON schema, a regular expression or a choice, by llguidance."""

import contextlib
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from .._errors import RequestError
from .settings import Settings

_MOST_GRAMMAR_BYTES = 1 << 17
_COMPILING_THREADS = 4
# llguidance follows a chain of `$ref`s by recursion, which would overflow a usual stack.
_STACK_BYTES = 256 << 20
# Where any spacing is allowed, a small model may write nothing but spaces.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ANY_OBJECT = {"type": "object"}


class Grammars:
    """Compiles grammars for one vocabulary, on threads that leave the steps undisturbed."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: list[int]) -> None:
        self._pool = ThreadPoolExecutor(_COMPILING_THREADS, "tritonbatch-grammar")
        self._tokenizer, self._problem = None, ""
        try:
            from llguidance.hf import from_tokenizer

            # This holds the GIL for long, so it cannot wait until a request needs it.
            size = max(vocabulary, len(tokenizer))
            self._tokenizer = from_tokenizer(tokenizer, size, end_tokens or None)
        except ImportError:
            self._problem = "the package llguidance is not installed"
        except (TypeError, ValueError) as error:
            self._problem = f"llguidance cannot read its tokenizer ({error!s:.100})"

    def compile(self, setting: str, grammar: str) -> "Future[Matcher]":
        if not self._tokenizer:
            problem = f"which this model cannot follow, because {self._problem}"
            raise RequestError(f"got the setting '{setting}', {problem}")
        if len(grammar) > _MOST_GRAMMAR_BYTES:
            found = f"setting '{setting}' makes a grammar of {len(grammar)} bytes"
            raise RequestError(f"{found}, expected at most {_MOST_GRAMMAR_BYTES}")
        usual = threading.stack_size(_STACK_BYTES)
        try:
            return self._pool.submit(self._compiled, setting, grammar)
        finally:
            threading.stack_size(usual)

    def _compiled(self, setting: str, grammar: str) -> "Matcher":
        from llguidance import LLMatcher, LLParserLimits

        assert self._tokenizer
        limits = LLParserLimits(verbose_errors=False)
        matcher = Matcher(setting, LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits))
        matcher.forbidden()  # The first mask finishes the compiling.
        return matcher


class Matcher:
    """One text's place in its grammar."""

    def __init__(self, setting: str, matcher: Any) -> None:
        self._setting, self._matcher = setting, matcher

    def copy(self) -> "Matcher":
        return Matcher(self._setting, self._matcher.deep_copy())

    def forbidden(self) -> Any:
        """For each token, whether it may not come next."""
        return np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) == 0

    def is_complete_after(self, token: int) -> bool:
        self._matcher.consume_token(token)
        return bool(self._matcher.is_stopped())

    @property
    def problem(self) -> str:
        """It is empty unless the grammar is invalid, or has proved too costly."""
        error = self._matcher.get_error()
        return error and f"setting '{self._setting}' cannot be followed: {error.strip():.300}"


def json_rule(schema: Any) -> str:
    """The right side of a rule in Lark's syntax. Each such schema has its own `$defs`."""
    return "%json " + json.dumps({**schema, "x-guidance": _SPACING}, separators=(",", ":"))


def requested_grammar(settings: Settings) -> tuple[str, str] | None:
    """The name of the setting that constrains the text, and its grammar."""
    if settings.structured_outputs and settings.response_format:
        raise RequestError("got both 'structured_outputs' and 'response_format', expected one")
    if settings.structured_outputs:
        return "structured_outputs", _of_structured_outputs(settings.structured_outputs)
    given = settings.response_format
    if given is None or given.get("type") == "text":
        return None
    match given:
        case {"type": "json_object", **rest} if not any(rest.values()):
            schema = _ANY_OBJECT
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            pass
        case _:
            raise RequestError(
                f"setting 'response_format' is {given!r:.80}, expected only the type 'text' or "
                "'json_object', or 'json_schema' with an object under json_schema.schema"
            )
    return "response_format", f"start: {json_rule(schema)}"


def _of_structured_outputs(given: Mapping[str, Any]) -> str:
    """vLLM's form has a key for each kind of grammar, and leaves the others null or false."""
    from llguidance import LLMatcher

    with contextlib.suppress(ValueError, RecursionError):
        match [(key, value) for key, value in given.items() if value or value == {}]:
            case [("json_object", True)]:
                return f"start: {json_rule(_ANY_OBJECT)}"
            case [("json", dict(schema))]:
                return f"start: {json_rule(schema)}"
            case [("json", str(text))]:
                return _of_structured_outputs({"json": json.loads(text)})
            case [("regex", str(pattern))]:
                return LLMatcher.grammar_from_regex(pattern)
            case [("choice", list(texts))] if all(isinstance(each, str) for each in texts):
                return "start: " + " | ".join(json.dumps(t, ensure_ascii=False) for t in texts)
    raise RequestError(
        f"setting 'structured_outputs' is {given!r:.80}, expected one of the keys 'json', "
        "'json_object', 'regex' and 'choice'"
    )
