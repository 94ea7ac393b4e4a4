"""An HTTP client that costs far less than tritonclient's, so the server gets a soak's time."""

import re
import selectors
import socket
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

_CONTENT_LENGTH = re.compile(rb"\nContent-Length: (\d+)")
_SILENCE_SECONDS, _LOST_SECONDS = 0.004, 120
_HEAD = (
    b"POST /v2/models/%s/infer HTTP/1.1\r\nHost: soak\r\n"
    b"Inference-Header-Content-Length: %d\r\nContent-Length: %d\r\n\r\n"
)


class Reply(NamedTuple):
    tag: Any  # That of its request. It is None for bytes that no request was waiting for.
    status: int  # It is 0 if the server has closed the connection.
    body: bytes


def message(model: bytes, header: bytes, tensors: bytes) -> bytes:
    return _HEAD % (model, len(header), len(header) + len(tensors)) + header + tensors


def exchange(port: int, messages: Iterable[tuple[Any, bytes]], callers: int) -> Iterator[Reply]:
    """Keeps so many of the tagged messages under way, and gives the replies.

    With priority levels, Triton's batcher can fall asleep until the next request arrives. So in
    each silence one more is sent, up to twice the number of callers.
    """
    unsent = iter(messages)
    idle = [socket.create_connection(("127.0.0.1", port)) for _ in range(2 * callers)]
    waiting: dict[socket.socket, tuple[Any, bytes]] = {}
    selector, silences = selectors.DefaultSelector(), 0
    for connection in idle:
        selector.register(connection, selectors.EVENT_READ)

    def send_one() -> bool:
        if not (idle and (following := next(unsent, None))):
            return False
        connection = idle.pop(0)
        waiting[connection] = following[0], b""
        connection.sendall(following[1])
        return True

    while silences * _SILENCE_SECONDS < _LOST_SECONDS:
        while len(waiting) < callers and send_one():
            pass
        if not waiting:
            break
        events = selector.select(_SILENCE_SECONDS)
        silences = 0 if events or send_one() else silences + 1
        for key, _ in events:
            connection = key.fileobj
            tag, received = waiting.pop(connection, (None, b""))
            new = connection.recv(1 << 16)
            head, gap, body = (received + new).partition(b"\r\n\r\n")
            size = int(_CONTENT_LENGTH.search(head)[1]) if gap else None
            if not new or tag is None:
                selector.unregister(connection)
                yield Reply(tag, 0, new)
            elif size is None or len(body) < size:
                waiting[connection] = tag, received + new
            else:
                idle.append(connection)
                yield Reply(tag, int(head[9:12]), body[:size])
                if len(body) > size:
                    yield Reply(None, 0, body[size:])
    for connection in (*idle, *waiting):
        connection.close()
    selector.close()
