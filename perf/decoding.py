"""The decoders, with no server."""

import base64
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

import tritonbatch as tb
from tritonbatch.decode._base import usable_cores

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


def pillow(file: bytes, resample: str, draft: bool) -> np.ndarray:
    image = Image.open(io.BytesIO(file))
    if draft:
        image.draft("RGB", (224, 224))
    resized = image.convert("RGB").resize((224, 224), Image.Resampling[resample.upper()])
    return np.asarray(resized).transpose(2, 0, 1)


def jpegs(files: list[bytes], resample: str) -> Iterator[Figure]:
    decoder = tb.decode.image((224, 224), resample=resample)
    threads = usable_cores()  # The decoder's own pool has this many.

    def ours() -> np.ndarray:
        return np.stack([each.value for each in decoder(files)])

    def peer(draft: bool) -> np.ndarray:
        return np.stack(list(pool.map(lambda file: pillow(file, resample, draft), files)))

    with ThreadPoolExecutor(threads) as pool:
        assert np.abs(ours().astype(int) - peer(draft=False)).mean() < 2
        found = rates(
            {
                "ours": ours,
                "plain": lambda: peer(draft=False),
                "tuned": lambda: peer(draft=True),
                # Given one file, the decoder works in the caller's thread.
                "ours alone": lambda: np.stack([decoder([file])[0].value for file in files]),
                "tuned alone": lambda: np.stack([pillow(file, resample, True) for file in files]),
            },
            rounds=12,
        )
    work = f"decode 16 JPEGs, {resample}, {threads} threads each, against"
    yield ratio(f"{work} plain Pillow", found["ours"], found["plain"])
    yield ratio(f"{work} Pillow in draft mode", found["ours"], found["tuned"], 1.3)
    work = f"decode 16 JPEGs, {resample}, one thread each, against Pillow in draft mode"
    yield ratio(work, found["ours alone"], found["tuned alone"], 1.3)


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
