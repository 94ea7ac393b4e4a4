"""Brings an image's stored values to sRGB, as its colour profile or its gamma asks."""

import functools
import io
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import RequestError

Pixels = NDArray[np.uint8]  # [H, W, channels]

_MOST_PROFILE_BYTES = 4 << 20
_SRGB_GAMMA = 1 / 2.2  # as a PNG states it
_BITS_PER_SAMPLE = 258  # This is a tag of a TIFF.


def flattened(image: Any) -> Any:
    """The image in Pillow's mode RGB, L or CMYK, with its transparency laid over white."""
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # `convert` would clip these deeper greys.
        values = np.asarray(image)
        grey = np.rint(values * np.float32(255 / _white(image, values))).astype(np.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        return Image.fromarray(grey)
    mode = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode, "RGB")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _white(image: Any, values: NDArray[Any]) -> int:
    """The value of white. Files of floats or of 32 bits state none, so their range decides."""
    if image.mode.startswith("I;16") or (image.format, image.mode) == ("PPM", "I"):
        bits: int = image.tag_v2[_BITS_PER_SAMPLE][0] if image.format == "TIFF" else 16
        return (1 << bits) - 1
    least, most = values.min(), values.max()
    if not 0 <= least <= most <= 65535:
        raise RequestError(f"got grey values from {least} to {most}, expected 0 to 65535")
    return next(white for white in (1, 255, 65535) if most <= white)


def in_srgb(pixels: Pixels, mode: str, info: Mapping[str, Any]) -> Pixels:
    """RGB, from Pillow's modes RGB, L and CMYK. `info` is the opened image's."""
    from PIL import Image

    profile, gamma = info.get("icc_profile"), info.get("gamma", _SRGB_GAMMA)
    usable = profile and len(profile) < _MOST_PROFILE_BYTES
    transform = _conversion(profile, mode) if usable else None
    if not profile and "srgb" not in info and abs(gamma - _SRGB_GAMMA) > 0.02 and 0.1 < gamma < 3:
        pixels = _tone_curve(gamma)[pixels]
    if mode == "RGB" and transform is None:
        return pixels
    image = Image.frombytes(mode, (pixels.shape[1], pixels.shape[0]), pixels.tobytes())
    return np.array(transform.apply(image) if transform else image.convert("RGB"))


def _tone_curve(gamma: float) -> Pixels:
    light = np.linspace(0, 1, 256) ** (1 / gamma)
    encoded = np.where(light <= 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    curve: Pixels = np.rint(255 * encoded).astype(np.uint8)
    return curve


@functools.lru_cache(maxsize=8)
def _conversion(profile: bytes, mode: str) -> Any:
    """The conversion that an embedded colour profile calls for, or None."""
    from PIL import Image, ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError):
        return None  # as viewers do, ignore a profile that is damaged or made for another mode
    if mode != "RGB":
        return transform
    # Most profiles are sRGB and need no work. The name does not tell: linear ones bear it too.
    probe = np.array([list(itertools.product(range(0, 256, 17), repeat=3))], np.uint8)
    converted = np.asarray(transform.apply(Image.fromarray(probe)), int)
    return transform if np.abs(converted - probe).max() > 2 else None
