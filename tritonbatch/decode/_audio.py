"""Recordings to mono samples at one rate, by FFmpeg, on a pool of threads."""

import contextlib
import io
import itertools
import math
import wave
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from .._errors import ConfigError, RequestError
from .._spec.declarations import Decoded
from ._base import ParallelDecoder, require
from ._downmix import Downmix, Samples
from ._recording import BLOCK_SAMPLES, RATES, Recording
from ._text import file_reader


class _Audio(ParallelDecoder):
    _dims = (-1,)
    _dtype = np.float32

    def __init__(self, rate: int, max_seconds: float, max_bytes: int) -> None:
        super().__init__(self._read, max_bytes, self._example)
        self._rate = rate
        self._max_seconds = max_seconds
        require("av", "av")
        self._soxr = require("soxr", "soxr")
        self._file = file_reader()

    def _example(self, words: str) -> bytes:
        file, count = io.BytesIO(), self._rate // 4 + 40 * len(words)
        noise = np.random.default_rng(len(words)).integers(-3000, 3000, count, np.int16)
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, self._rate, count, "NONE", ""))
            sound.writeframes(noise.tobytes())
        return file.getvalue()

    def _decoded_bytes(self, item: bytes) -> int:
        data = self._file(item if len(item) <= self._max_bytes else b"")
        with contextlib.suppress(RequestError), Recording(data, self._max_seconds) as recording:
            return 4 * int(self._rate * min(recording.stated_seconds, self._max_seconds))
        return 0  # Decoding will refuse it, and say why.

    def _read(self, item: bytes) -> Decoded:
        data, downmix = self._file(item), Downmix()
        with np.errstate(all="ignore"):  # Samples that are not finite get their error below.
            decoded = self._mono(data, downmix.average)
            if correction := downmix.correction():
                del decoded  # Only one result is ever whole in memory.
                decoded = self._mono(data, correction)
        if not np.isfinite(decoded.value).all():
            raise RequestError("got samples that are infinite or not numbers, expected finite ones")
        return decoded

    def _mono(self, data: bytes, mix: Callable[[Samples], Samples]) -> Decoded:
        sound = bytearray()
        note: dict[str, int] = {}
        with Recording(data, self._max_seconds) as recording:
            # Files that were joined may differ in their rate or their channels.
            parts = itertools.groupby(recording.pieces(), lambda each: (each[0], each[1].shape[1]))
            for (rate, channels), pieces in parts:
                note = note or {"rate": rate, "channels": channels}
                blocks = _blocks(piece for _, piece in pieces)
                for block in self._resampled(map(mix, blocks), rate):
                    sound += block.data
            codec = recording.codec
            note = note or {"rate": codec.sample_rate, "channels": codec.channels}
        return Decoded(np.frombuffer(sound, np.float32), note)

    def _resampled(self, blocks: Iterator[Samples], rate: int) -> Iterator[Samples]:
        if rate == self._rate:
            yield from blocks
        else:
            stream = self._soxr.ResampleStream(rate, self._rate, 1)
            yield from map(stream.resample_chunk, blocks)
            yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _blocks(pieces: Iterable[Samples]) -> Iterator[Samples]:
    """Joins short pieces, since a block must be long enough to show its channels' polarity."""
    held, count = [], 0
    for piece in pieces:
        held.append(piece)
        if (count := count + len(piece)) >= BLOCK_SAMPLES:
            yield np.concatenate(held)
            held, count = [], 0
    if count:
        yield np.concatenate(held)


def audio(
    rate: int = 16000, *, max_seconds: float = 3600, max_bytes: int = 256 << 20
) -> ParallelDecoder:
    """A file that FFmpeg reads, raw or in base64, as float32 mono samples of its default track.

    Channels are averaged, after an inverted one is turned over. A bad packet becomes silence. The
    row's context gets the file's own `{"rate", "channels"}` under the input's name.

    Args:
        rate: Samples per second, to which every file is resampled.
        max_seconds: A longer recording is refused, whatever its header says.
        max_bytes: A longer file is refused.
    """
    if type(rate) is not int or rate not in RATES:
        raise ConfigError(f"rate is {rate!r}, expected a whole number of Hz, such as 16000")
    if type(max_seconds) not in (int, float) or not 0 < max_seconds < math.inf:
        raise ConfigError(f"max_seconds is {max_seconds!r}, expected a number above 0")
    return _Audio(rate, max_seconds, max_bytes)
