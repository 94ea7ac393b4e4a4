"""What every request passes: its key is checked, its body is read within the limit, and its work
is cancelled if the client hangs up."""

import asyncio
import hashlib
import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .replies import ApiError


class Gate:
    """With several keys, it puts a secret that stands for the request's own into its `state`."""

    def __init__(self, app: ASGIApp, keys: Sequence[str], most_bytes: int) -> None:
        self._app, self._most_bytes = app, most_bytes
        self._digests = {hashlib.sha256(each.encode()).digest() for each in keys}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        try:
            scope["state"] = {"cache_owner": self._owner(headers.get("authorization", ""))}
            body = await self._body(int(headers.get("content-length", 0)), receive)
        except ApiError as error:
            return await error.reply()(scope, receive, send)
        if body is not None:
            await self._until_hung_up(scope, body, receive, send)

    def _owner(self, authorization: str) -> str:
        scheme, _, key = authorization.partition(" ")
        digest = hashlib.sha256(key.strip().encode("latin-1")).digest()
        is_known = any(hmac.compare_digest(digest, each) for each in self._digests)
        if self._digests and not (is_known and scheme.lower() == "bearer"):
            problem = "got no valid API key, expected one in the header: Authorization: Bearer KEY"
            raise ApiError(problem, status=401, code="invalid_api_key")
        return digest.hex() if len(self._digests) > 1 else ""

    async def _body(self, stated_bytes: int, receive: Receive) -> bytes | None:
        """None if the client has gone."""
        body = bytearray()
        while max(stated_bytes, len(body)) <= self._most_bytes:
            if (message := await receive())["type"] == "http.disconnect":
                return None
            body += message["body"]
            if not message.get("more_body") and len(body) <= self._most_bytes:
                return bytes(body)
        found = f"the body has {max(stated_bytes, len(body))} bytes or more"
        raise ApiError(f"{found}, expected at most {self._most_bytes}", status=413)

    async def _until_hung_up(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        async def read_body() -> Message:
            return {"type": "http.request", "body": body}

        work = asyncio.ensure_future(self._app(scope, read_body, send))
        hanging_up = asyncio.ensure_future(receive())  # No other message follows the body.
        hanging_up.add_done_callback(lambda _: work.cancel())
        try:
            await asyncio.wait([work])
        finally:
            hanging_up.cancel()
        if not work.cancelled():
            work.result()
