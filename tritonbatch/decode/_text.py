"""Text, JSON and base64."""

import codecs
import contextlib
import functools
import json as standard_json
import re
from base64 import b64encode
from collections.abc import Callable
from typing import Any

from .. import _kernel
from .._errors import RequestError
from ._base import Decoder, check_limits, require

_JSON_EXPANSION = 32  # The three bytes of "[]," become a list and a reference to it.
_EXACT_DIGITS = 18  # orjson turns an integer beyond 64 bits into a float.
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DATA_PREFIX = re.compile(rb"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


def read_text(item: bytes) -> str:
    try:
        return item.decode().removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise RequestError(
            f"got byte 0x{item[error.start]:02X} at position {error.start}, expected UTF-8 text"
        ) from None


def text(*, max_bytes: int = 16 << 20) -> Decoder:
    """UTF-8, with or without a byte-order mark, as `str`."""
    return Decoder(read_text, max_bytes, expansion=4)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def json(
    *, max_bytes: int = 16 << 20, max_depth: int = 64, backend: Callable[[bytes], Any] | None = None
) -> Decoder:
    """A JSON document, as Python objects. `backend` replaces `orjson.loads`."""
    check_limits(max_depth=max_depth)
    fast = backend or require("orjson", "orjson").loads

    def read(item: bytes) -> Any:
        item = item.removeprefix(codecs.BOM_UTF8)
        depth, digits = _kernel.measure_json(item)
        if depth > max_depth:
            raise RequestError(f"got JSON nested {depth} deep, expected at most {max_depth}")
        try:
            if backend is None and digits > _EXACT_DIGITS:
                return standard_json.loads(item.decode(), parse_constant=_refuse_constant)
            return fast(item)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"expected JSON, but: {error!s:.200}") from None

    def sample(words: str) -> bytes:
        return standard_json.dumps({"text": words}).encode()

    return Decoder(read, max_bytes, sample, _JSON_EXPANSION)


def base64_reader(backend: Callable[[bytes], bytes] | None = None) -> Callable[[bytes], bytes]:
    strict: Any = backend or functools.partial(
        require("pybase64", "pybase64").b64decode, validate=True
    )

    def read(item: bytes) -> Any:
        item = item.removeprefix(codecs.BOM_UTF8)
        start = found.end() if (found := _DATA_PREFIX.match(item)) else 0
        if backend is None:
            try:
                return strict(memoryview(item)[start:])
            except ValueError:
                pass  # not the clean form, which needs no copy
        bare = item[start:].translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        try:
            return strict(bare + b"=" * (-len(bare) % 4))
        except ValueError:
            stray = re.search(rb"[^A-Za-z0-9+/]", bare)
            what = f"byte 0x{stray[0][0]:02X}" if stray else f"{len(bare)} digits"
            raise RequestError(f"got {what}, expected base64") from None

    return read


def file_reader() -> Callable[[bytes], bytes]:
    """Gives the file that an element holds, raw or in base64."""
    from_base64 = base64_reader()

    def read(item: bytes) -> bytes:
        start = item[:64].removeprefix(codecs.BOM_UTF8)
        with contextlib.suppress(RequestError):
            if start.isascii() and b"\0" not in start:
                return from_base64(item)
        return item

    return read


def base64(
    *, max_bytes: int = 64 << 20, backend: Callable[[bytes], bytes] | None = None
) -> Decoder:
    """Base64, as `bytes`: with or without a `data:` prefix, line breaks and `=`, in either
    alphabet. `backend` replaces pybase64, and gets the clean form."""
    return Decoder(base64_reader(backend), max_bytes, lambda words: b64encode(words.encode()))
