"""Image files to upright RGB arrays, on a pool of threads."""

import contextlib
import io
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from .._errors import ConfigError, RequestError
from .._spec.declarations import Decoded
from .._spec.dtypes import is_count
from .._tensors.arrays import torch_module
from ._base import Decoder, ParallelDecoder, check_limits, require
from ._colour import Pixels, flattened, in_srgb
from ._pillow import load_pillow, open_image
from ._text import file_reader

_JPEG = ("JPEG", "MPO")
_MOST_SCANS = 1000  # of a progressive JPEG: each costs a pass over the whole image
_DAMAGE = ("premature end", "bad huffman", "bad arithmetic", "instead of rst")
# For each EXIF orientation: whether to swap the axes, and then which of them to reverse.
_UPRIGHT = {
    2: (0, (1,)),
    3: (0, (0, 1)),
    4: (0, (0,)),
    5: (1, ()),
    6: (1, (1,)),
    7: (1, (0, 1)),
    8: (1, (0,)),
}


class _Image(ParallelDecoder):
    _dtype = np.uint8

    def __init__(
        self,
        size: tuple[int, int] | None,
        resample: str,
        max_bytes: int,
        max_pixels: int,
        backend: Any,
        as_stored: bool,
    ) -> None:
        super().__init__(self._read, max_bytes, self._example)
        self._dims = (3, *(size or (-1, -1)))
        self._size = size
        self._resample = resample
        self._max_pixels = max_pixels
        self._as_stored = as_stored
        self._pillow = load_pillow()
        self._file = file_reader()
        self._turbo = require("simplejpeg", "simplejpeg") if backend == "turbo" else None
        self._own: Callable[[bytes], Pixels] | None = backend if callable(backend) else None
        self._runs_on_own_thread = not self._own

    def _example(self, words: str) -> bytes:
        shape = (32 + len(words) % 97, 32 + len(words) % 61, 3)
        file = io.BytesIO()
        pixels = np.random.default_rng(len(words)).integers(0, 256, shape, np.uint8)
        self._pillow.fromarray(pixels).save(file, "JPEG")
        return file.getvalue()

    def _decoded_bytes(self, item: bytes) -> int:
        if self._size:
            return 3 * math.prod(self._size)
        if len(item) <= self._max_bytes:
            with contextlib.suppress(RequestError), self._opened(item) as (opened, _):
                return 3 * int(math.prod(opened.size))
        return 0  # Decoding will refuse it, and say why.

    def _opened(self, item: bytes) -> contextlib.AbstractContextManager[tuple[Any, bytes]]:
        data = self._file(item)  # An image in plain text, such as a PGM, may pass for base64.
        return open_image([item] if data is item else [data, item], self._max_pixels)

    def _read(self, item: bytes) -> Decoded:
        with self._opened(item) as (opened, data):
            return self._upright(opened, data)

    def _upright(self, opened: Any, data: bytes) -> Decoded:
        if opened.info.get("progressive") and data.count(b"\xff\xda") > _MOST_SCANS:
            raise RequestError(f"got a progressive JPEG, expected at most {_MOST_SCANS} scans")
        if opened.format not in _JPEG and self._own is None:
            opened.load()  # A PNG's EXIF may follow its pixels, and a TIFF is turned as it loads.
        width, height = opened.size
        try:
            swap, flips = _UPRIGHT.get(opened.getexif().get(0x0112), (0, ()))
        except Exception:
            swap, flips = 0, ()  # damaged EXIF does not spoil the picture
        size = self._size and (self._size[::-1] if swap else self._size)
        pixels, mode = self._pixels(opened, data, size)
        if size:
            pixels = self._resized(pixels, mode, size)
        colours = {} if self._as_stored else opened.info
        pixels = in_srgb(pixels[..., :3] if mode == "RGB" else pixels, mode, colours)
        pixels = np.flip(pixels.swapaxes(0, 1) if swap else pixels, flips)
        original = (width, height) if swap else (height, width)
        return Decoded(np.ascontiguousarray(pixels.transpose(2, 0, 1)), {"size": original})

    def _resized(self, pixels: Pixels, mode: str, size: tuple[int, int]) -> Pixels:
        if pixels.shape[:2] == size:
            return pixels
        if self._may_use_torch:
            return cast(Pixels, torch_module().resize(pixels, size, self._resample))
        mode = "RGBX" if mode == "RGB" and pixels.shape[2] == 4 else mode
        whole = self._pillow.frombytes(mode, pixels.shape[1::-1], pixels.tobytes())
        resample = self._pillow.Resampling[self._resample.upper()]
        return cast(Pixels, np.atleast_3d(np.asarray(whole.resize(size[::-1], resample))))

    def _pixels(self, opened: Any, data: bytes, size: tuple[int, int] | None) -> tuple[Pixels, str]:
        """The pixels as RGB, L or CMYK, at no less than `size`."""
        if self._own:
            return np.asarray(self._own(data)), "RGB"
        if size:
            # A JPEG is then decoded at 1/2, 1/4 or 1/8 scale, which have vectorised code.
            opened.draft(None, size[::-1])
        if self._turbo and opened.format in _JPEG:
            try:
                if opened.mode == "RGB":
                    width, height = opened.size
                    space = "RGBX" if size else "RGB"  # Four channels are resized twice as fast.
                    pixels = self._turbo.decode_jpeg(
                        data, space, min_height=height, min_width=width
                    )
                    return pixels, "RGB"
                # Only to find damage, which Pillow would paint over in grey.
                space = "GRAY" if opened.mode == "L" else "CMYK"
                self._turbo.decode_jpeg(data, space, min_height=1, min_width=1)
            except ValueError as error:
                # It also objects to harmless flaws, such as stray bytes, which Pillow passes over.
                if any(sign in str(error).lower() for sign in _DAMAGE):
                    raise
        if self._as_stored:
            opened.info.pop("transparency", None)  # Pillow would warn that it is dropped.
        image = opened.convert("RGB") if self._as_stored else flattened(opened)
        return np.atleast_3d(np.asarray(image)), image.mode


def image(
    size: tuple[int, int] | None = None,
    *,
    resample: str = "bilinear",
    max_bytes: int = 32 << 20,
    max_pixels: int = 1 << 26,
    backend: str | Callable[[bytes], Pixels] = "turbo",
    as_stored: bool = False,
) -> Decoder:
    """A file that Pillow reads, raw or in base64, as upright uint8 sRGB of shape `[3, H, W]`.

    Transparency is laid over white. The row's context gets `{"size": (H, W)}`, the size before any
    resizing, under the input's name. A PNG's compressed comment or profile may unpack to 1 MiB.

    Args:
        size: `(H, W)` to resize to. By default images keep their size.
        resample: "bilinear" or "bicubic". Both are antialiased, as in Pillow.
        max_bytes: A longer file is refused.
        max_pixels: A larger image is refused on its header alone.
        backend: "turbo" (simplejpeg for JPEG), "pillow", or a function from a file's bytes to its
            stored pixels, as `[H, W, 3]` uint8 RGB. Such a function runs on several threads.
            Pillow fills in grey a JPEG that ends early but has its end marker.
        as_stored: Ignore transparency and colour profiles, as Pillow's `convert("RGB")` and
            transformers' pipelines do.
    """
    check_limits(max_pixels=max_pixels)
    if size is not None and not (
        isinstance(size, tuple | list) and len(size) == 2 and all(map(is_count, size))
    ):
        raise ConfigError(f"size is {size!r}, expected (height, width)")
    if resample not in ("bilinear", "bicubic"):
        raise ConfigError(f'resample is {resample!r}, expected "bilinear" or "bicubic"')
    if not callable(backend) and backend not in ("turbo", "pillow"):
        raise ConfigError(f'backend is {backend!r}, expected "turbo", "pillow" or a function')
    size = size and (size[0], size[1])
    return _Image(size, resample, max_bytes, max_pixels, backend, as_stored)
