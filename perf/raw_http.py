"""An HTTP client that costs a tenth of tritonclient's, so that a soak's time goes to the server."""

import re
import selectors
import socket
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_CONTENT_LENGTH = re.compile(rb"\nContent-Length: (\d+)")
_HEAD = (
    b"POST /v2/models/%s/infer HTTP/1.1\r\nHost: soak\r\n"
    b"Inference-Header-Content-Length: %d\r\nContent-Length: %d\r\n\r\n"
)


class Reply(NamedTuple):
    tag: Any  # That of its request. It is None for bytes that no request was waiting for.
    status: int  # It is 0 if the request got no reply.
    body: bytes


def message(model: bytes, header: bytes, tensors: bytes) -> bytes:
    return _HEAD % (model, len(header), len(header) + len(tensors)) + header + tensors


def exchange(port: int, messages: Iterable[tuple[Any, bytes]], callers: int) -> Iterator[Reply]:
    """Sends each tagged message on one of so many connections, and gives the replies."""
    unsent = iter(messages)
    waiting: dict[socket.socket, tuple[Any, bytes]] = {}

    def send_next(connection: socket.socket) -> None:
        if following := next(unsent, None):
            waiting[connection] = following[0], b""
            connection.sendall(following[1])
        else:
            selector.unregister(connection)
            connection.close()

    with selectors.DefaultSelector() as selector:
        for _ in range(callers):
            connection = socket.create_connection(("127.0.0.1", port))
            selector.register(connection, selectors.EVENT_READ)
            send_next(connection)
        while waiting and (events := selector.select(60) or selector.select(1)):
            for key, _ in events:
                connection = key.fileobj
                tag, received = waiting.pop(connection)
                if not (new := connection.recv(1 << 16)):
                    selector.unregister(connection)
                    yield Reply(tag, 0, b"")
                    continue
                head, gap, body = (received + new).partition(b"\r\n\r\n")
                size = int(_CONTENT_LENGTH.search(head)[1]) if gap else None
                if size is None or len(body) < size:
                    waiting[connection] = tag, received + new
                    continue
                yield Reply(tag, int(head[9:12]), body[:size])
                if len(body) > size:
                    yield Reply(None, 0, body[size:])
                send_next(connection)
    yield from (Reply(tag, 0, b"") for tag, _ in waiting.values())
