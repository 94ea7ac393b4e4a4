"""Opens a client's image with Pillow: from its bytes alone, and within a limit on its pixels."""

import contextlib
import functools
import importlib
import importlib.util
import io
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

from .._errors import RequestError
from ._base import require

# Pillow starts Ghostscript for EPS, and opens the content of an IPTC file in any format, EPS too.
# It has no decoder for the others.
_LEFT_OUT = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_TILE_WIDTH, _TILE_LENGTH = 322, 323  # These are tags of a TIFF.
_USUAL_TILE_PIXELS = 1 << 20  # A tile may be this large, however small its image is.
_max_pixels: ContextVar[int | None] = ContextVar("max_pixels", default=None)


@functools.cache
def load_pillow() -> Any:
    """`PIL.Image` with all its formats.

    An icon can hold a far larger picture than its header states. Pillow checks the size of every
    such picture in one function, but only against a limit for the whole process. That function is
    wrapped here, and stays as it was for all code outside `open_image`.
    """
    pillow = require("PIL.Image", "pillow")
    pillow.init()
    if importlib.util.find_spec("pillow_heif"):
        importlib.import_module("pillow_heif").register_heif_opener()
    usual_check = pillow._decompression_bomb_check

    def check(size: tuple[int, int], *others: Any, **options: Any) -> None:
        if (most := _max_pixels.get()) is None:
            usual_check(size, *others, **options)
        else:
            _check_size(*size, most)

    pillow._decompression_bomb_check = check
    return pillow


def _check_size(width: int, height: int, most: int) -> None:
    if width * height > most:
        raise RequestError(f"got {width}x{height} pixels, expected at most {most}")


@contextlib.contextmanager
def open_image(forms: list[bytes], max_pixels: int) -> Iterator[tuple[Any, bytes]]:
    """The first of an element's forms that is an image, opened and as bytes. Whatever Pillow
    raises within the block becomes a RequestError."""
    limit, kind = _max_pixels.set(max_pixels), "image"
    try:
        image, data = _identified(forms)
        with image:
            kind = f"{image.format} image"
            if image.format == "TIFF":  # Its decoder takes the memory for a whole tile.
                width, length = (image.tag_v2.get(tag, 1) for tag in (_TILE_WIDTH, _TILE_LENGTH))
                _check_size(int(width), int(length), max(max_pixels, _USUAL_TILE_PIXELS))
            yield image, data
    except (RequestError, MemoryError):
        raise
    except Exception as error:  # Pillow raises many kinds for damaged data.
        if "MAX_TEXT_CHUNK" in str(error) or "Decompressed Data Too Large" in str(error):
            raise RequestError(
                "got a PNG with a large compressed comment or profile, expected at most 1 MiB"
            ) from None
        raise RequestError(
            f"got a damaged or truncated {kind}, or a variant that Pillow cannot read, expected a "
            "whole one"
        ) from None
    finally:
        _max_pixels.reset(limit)


def _identified(forms: list[bytes]) -> tuple[Any, bytes]:
    pillow = load_pillow()
    # Formats with no signature come last, since each of them would try to parse any file.
    formats = [name for name in pillow.ID if name not in _LEFT_OUT]
    formats.sort(key=lambda name: pillow.OPEN[name][1] is None)
    for data in forms:
        with contextlib.suppress(pillow.UnidentifiedImageError):
            return pillow.open(io.BytesIO(data), formats=formats), data
    remedy = "" if "HEIF" in formats else ". For HEIC, run on the server: pip install pillow-heif"
    raise RequestError(
        f"got {len(forms[-1])} bytes that start with {forms[-1][:12]!r}, expected an image that "
        f"Pillow reads by itself, such as JPEG or PNG, raw or in base64{remedy}"
    )
