"""The decoders, with no server."""

import base64
import io
from collections.abc import Iterator

import numpy as np
from PIL import Image

import tritonbatch as tb

from .rounds import Figure, rates, ratio


def photos(count: int) -> list[bytes]:
    """1280x720 JPEGs of some 140 kB, with detail at every scale as a photograph has."""
    random = np.random.default_rng(0)
    files = []
    for _ in range(count):
        pixels = np.zeros((720, 1280, 3))
        for scale, weight in ((160, 0.5), (40, 0.25), (10, 0.14), (3, 0.08), (1, 0.03)):
            noise = random.integers(0, 256, (720 // scale + 1, 1280 // scale + 1, 3), np.uint8)
            pixels += weight * np.asarray(Image.fromarray(noise).resize((1280, 720)))
        file = io.BytesIO()
        Image.fromarray(pixels.astype(np.uint8)).save(file, "JPEG", quality=85)
        files.append(file.getvalue())
    return files


def pillow_loop(files: list[bytes], resample: str, draft: bool = False) -> np.ndarray:
    arrays = []
    for file in files:
        image = Image.open(io.BytesIO(file))
        if draft:
            image.draft("RGB", (224, 224))
        resized = image.convert("RGB").resize((224, 224), Image.Resampling[resample.upper()])
        arrays.append(np.asarray(resized).transpose(2, 0, 1))
    return np.stack(arrays)


def jpegs(files: list[bytes], resample: str) -> Iterator[Figure]:
    decoder = tb.decode.image((224, 224), resample=resample)

    def ours() -> np.ndarray:
        return np.stack([each.value for each in decoder(files)])

    assert np.abs(ours().astype(int) - pillow_loop(files, resample)).mean() < 2
    found = rates(
        {
            "ours": ours,
            "plain": lambda: pillow_loop(files, resample),
            "tuned": lambda: pillow_loop(files, resample, draft=True),
        },
        seconds=0.3,
    )
    work = f"decode 16 JPEGs, {resample}, against"
    yield ratio(f"{work} a plain Pillow loop", found["ours"], found["plain"], 5)
    yield ratio(f"{work} Pillow in draft mode", found["ours"], found["tuned"])


def run() -> Iterator[Figure]:
    files = photos(16)
    for resample in ("bilinear", "bicubic"):  # the library's default, and Pillow's
        yield from jpegs(files, resample)

    raw = np.random.default_rng(0).bytes(4 << 20)
    read = tb.decode.base64()
    for form, text, target in (
        ("", base64.b64encode(raw), 10),
        (" in lines", base64.encodebytes(raw), None),
    ):
        assert read([text]) == [raw]
        found = rates(
            {"ours": lambda t=text: read([t]), "peer": lambda t=text: base64.b64decode(t)}
        )
        work = f"decode 4 MiB of base64{form}, against the standard library"
        yield ratio(work, found["ours"], found["peer"], target)
