"""JPEG, PNG and WebP to upright RGB arrays, on a pool of threads."""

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
from ._colour import Pixels, in_srgb
from ._text import base64_reader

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


def _format_of(data: bytes) -> str | None:
    if data.startswith(b"\xff\xd8\xff"):
        return "JPEG"
    if data.startswith(b"\x89PNG\r\n\x1a\n"):
        return "PNG"
    return "WEBP" if data[:4] == b"RIFF" and data[8:12] == b"WEBP" else None


class _Image(ParallelDecoder):
    _dtype = np.uint8

    def __init__(
        self,
        size: tuple[int, int] | None,
        resample: str,
        max_bytes: int,
        max_pixels: int,
        backend: Any,
    ) -> None:
        super().__init__(self._read, max_bytes, self._example)
        self._dims = (3, *(size or (-1, -1)))
        self._size = size
        self._resample = resample
        self._max_pixels = max_pixels
        self._pillow = require("PIL.Image", "pillow")
        if self._pillow.MAX_IMAGE_PIXELS and max_pixels > 2 * self._pillow.MAX_IMAGE_PIXELS:
            raise ConfigError(
                f"max_pixels is {max_pixels}, which Pillow refuses. "
                f"First set: PIL.Image.MAX_IMAGE_PIXELS = {max_pixels}"
            )
        self._from_base64 = base64_reader()
        self._turbo = require("simplejpeg", "simplejpeg") if backend == "turbo" else None
        self._own: Callable[[bytes], Pixels] | None = backend if callable(backend) else None
        self._runs_beside = not self._own

    def _example(self, words: str) -> bytes:
        shape = (32 + len(words) % 97, 32 + len(words) % 61, 3)
        file = io.BytesIO()
        pixels = np.random.default_rng(len(words)).integers(0, 256, shape, np.uint8)
        self._pillow.fromarray(pixels).save(file, "JPEG")
        return file.getvalue()

    def _decoded_bytes(self, item: bytes) -> int:
        if self._size:
            return 3 * math.prod(self._size)
        try:
            data, kind = self._file(item if len(item) <= self._max_bytes else b"")
            with self._pillow.open(io.BytesIO(data), formats=[kind]) as opened:
                pixels: int = math.prod(opened.size)
        except Exception:
            return 0  # Decoding will refuse it, and say why.
        return 3 * pixels if pixels <= self._max_pixels else 0

    def _file(self, item: bytes) -> tuple[bytes, str]:
        """The image file that an element holds, raw or in base64, and its format."""
        data = item
        if _format_of(item) is None:
            try:
                data = self._from_base64(item)
            except RequestError:
                data = b""
        kind = _format_of(data)
        if kind is None:
            raise RequestError(
                f"got {len(item)} bytes that start with {item[:12]!r}, expected a JPEG, PNG or "
                "WebP image, as raw bytes or base64"
            )
        return data, kind

    def _read(self, item: bytes) -> Decoded:
        data, kind = self._file(item)
        try:
            with self._pillow.open(io.BytesIO(data), formats=[kind]) as opened:
                return self._upright(opened, data)
        except (RequestError, MemoryError):
            raise
        except self._pillow.DecompressionBombError:
            raise RequestError(
                f"got a huge image, expected at most {self._max_pixels} pixels"
            ) from None
        except Exception as error:  # Pillow raises many kinds for damaged data
            if "MAX_TEXT_CHUNK" in str(error) or "Decompressed Data Too Large" in str(error):
                raise RequestError(
                    "got a PNG with a large compressed comment or profile, expected at most 1 MiB"
                ) from None
            raise RequestError(
                f"got a damaged or truncated {kind} image, expected a whole one"
            ) from None

    def _upright(self, opened: Any, data: bytes) -> Decoded:
        width, height = opened.size
        if width * height > self._max_pixels:
            raise RequestError(f"got {width}x{height} pixels, expected at most {self._max_pixels}")
        if opened.info.get("progressive") and data.count(b"\xff\xda") > _MOST_SCANS:
            raise RequestError(f"got a progressive JPEG, expected at most {_MOST_SCANS} scans")
        if opened.format == "PNG" and self._own is None:
            opened.load()  # its EXIF may come after the pixels
        try:
            swap, flips = _UPRIGHT.get(opened.getexif().get(0x0112), (0, ()))
        except Exception:
            swap, flips = 0, ()  # damaged EXIF does not spoil the picture
        size = self._size and (self._size[::-1] if swap else self._size)
        pixels, mode = self._pixels(opened, data, size)
        if size:
            pixels = self._resized(pixels, mode, size)
        pixels = in_srgb(pixels[..., :3] if mode == "RGB" else pixels, mode, opened.info)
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
        if self._turbo and opened.format in ("JPEG", "MPO"):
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
        image = opened
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
            wide = np.asarray(image).astype(np.uint32)
            grey = np.where(wide == image.info.get("transparency", -1), 255, (wide + 128) // 257)
            return grey.astype(np.uint8)[..., None], "L"
        mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
        if image.has_transparency_data:
            white = self._pillow.new("RGBA", image.size, "white")
            image = self._pillow.alpha_composite(white, image.convert("RGBA"))
        return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode))), mode


def image(
    size: tuple[int, int] | None = None,
    *,
    resample: str = "bilinear",
    max_bytes: int = 32 << 20,
    max_pixels: int = 1 << 26,
    backend: str | Callable[[bytes], Pixels] = "turbo",
) -> Decoder:
    """A JPEG, PNG or WebP file, raw or in base64, as upright uint8 sRGB of shape `[3, H, W]`.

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
    return _Image(size and (size[0], size[1]), resample, max_bytes, max_pixels, backend)
