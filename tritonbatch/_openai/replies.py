"""Replies in OpenAI's forms: JSON, a stream of events, or an error."""

import contextlib
import re
from collections.abc import AsyncGenerator
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..client import InferenceError
from ..client._protocols import WRONG_PORT

_STATUSES = {
    "INVALID_ARG": 400,
    "UNSUPPORTED": 400,
    "NOT_FOUND": 503,  # The model was there a moment ago, and may be loading again.
    "UNAVAILABLE": 503,
    "DEADLINE_EXCEEDED": 504,
}
_FIELDS = {"text_input": "prompt", "audio": "file", "text": "input", "passage": "documents"}
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx would hold the events back.
]


class ApiError(Exception):
    """`param` names the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    @classmethod
    def of(cls, error: InferenceError) -> "ApiError":
        named = re.search(r"(?:setting|input) '(\w+)'", error.message)
        param = named and _FIELDS.get(named[1], named[1])
        return cls(error.message.removesuffix(WRONG_PORT), param, _STATUSES.get(error.code, 500))

    def reply(self) -> Response:
        return json_reply(self.body, self.status)


def json_reply(body: Any, status: int = 200) -> Response:
    content = orjson.dumps(body, option=orjson.OPT_SERIALIZE_NUMPY)
    return Response(content, status, media_type="application/json")


class EventStream(Response):
    """Nothing is sent before the first events are there, so a refusal still gets its status."""

    def __init__(self, events: AsyncGenerator[list[Any], None]) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(events: list[Any], end: bytes = b"") -> None:
            body = b"".join(b"data: %b\n\n" % orjson.dumps(each) for each in events) + end
            await send({"type": "http.response.body", "body": body, "more_body": not end})

        async with contextlib.aclosing(self._events) as events:
            first, last = await anext(events), []
            await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            await write(first)
            try:
                async for each in events:
                    await write(each)
            except InferenceError as error:
                last = [ApiError.of(error).body]
            await write(last, b"data: [DONE]\n\n")
