"""Answer OpenAI's HTTP API in front of a Triton server that is already running.

`serve --openai-port` does the same beside a server of its own. A model's name is its folder's.
API keys come from --api-key, or else from TRITONBATCH_API_KEYS, with commas between them.
"""

import argparse
import contextlib
import os
import socket
import threading
import time
from collections.abc import Iterator

from .._errors import ToolError

_GRACE_SECONDS = 30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", default="grpc://127.0.0.1:8001", help="Triton's address; default: %(default)s"
    )
    add_flags(parser, default_port=8080)


def add_flags(parser: argparse.ArgumentParser, default_port: int | None) -> None:
    group = parser.add_argument_group("OpenAI's API")
    described = "default: %(default)s" if default_port else "also answer it, on this port"
    group.add_argument("--openai-port", type=int, default=default_port, metavar="N", help=described)
    group.add_argument(
        "--openai-address", default="127.0.0.1", metavar="HOST", help="default: %(default)s"
    )
    group.add_argument(
        "--api-key",
        action="append",
        default=[],
        metavar="KEY",
        help="require this key; repeat it for several, which then have a prefix cache each",
    )
    group.add_argument(
        "--max-body-mib", type=int, default=32, metavar="N", help="default: %(default)s"
    )


def run(options: argparse.Namespace) -> int:
    with front_end(options, options.url) as (url, thread), contextlib.suppress(KeyboardInterrupt):
        print(f"Ready: {url}. Ctrl-C stops it.", flush=True)
        while thread.is_alive():
            time.sleep(1)
        raise ToolError("the front end has stopped")
    return 0


@contextlib.contextmanager
def front_end(
    options: argparse.Namespace, triton_url: str
) -> Iterator[tuple[str, threading.Thread]]:
    """Yields its URL, and the thread that it runs on."""
    try:
        from .._openai.app import make_app, serving
    except ImportError as error:
        problem = f"OpenAI's API needs the package {error.name}"
        raise ToolError(f"{problem}. Install tritonbatch with its extra `openai`") from None
    listed = os.environ.get("TRITONBATCH_API_KEYS")
    keys = [
        each.strip() for each in options.api_key or ([] if listed is None else listed.split(","))
    ]
    if not all(keys):  # A variable that a script has failed to fill must not open the server.
        raise ToolError("got an empty API key, expected at least one character")
    host, port = options.openai_address, options.openai_port
    try:
        app = make_app(triton_url, keys, options.max_body_mib << 20)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except ValueError as error:
        raise ToolError(str(error)) from None
    except (OSError, OverflowError) as error:
        problem = f"cannot listen on port {port} of {host} ({error})"
        raise ToolError(f"{problem}. Choose another with --openai-port") from None
    shown = f"[{host}]" if ":" in host else host
    with listener, serving(app, listener, _GRACE_SECONDS) as thread:
        yield f"http://{shown}:{listener.getsockname()[1]}/v1", thread
