"""WAV, FLAC, MP3 and Ogg to mono samples at one rate, on a pool of threads."""

import contextlib
import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._errors import ConfigError, RequestError
from .._spec.declarations import Decoded
from ._base import ParallelDecoder, require
from ._text import base64_reader

_FORMATS = ("WAV", "WAVEX", "RF64", "W64", "FLAC", "MP3", "OGG")
_RATES = range(1000, 768_001)  # Resampling from any other would take unbounded time or memory.
_BLOCK_SAMPLES = 1 << 18
_UNKNOWN_FRAMES = 1 << 62  # libsndfile reports at least this for a stream of unknown length.


class _Audio(ParallelDecoder):
    _dims = (-1,)
    _dtype = np.float32

    def __init__(self, rate: int, max_seconds: float, max_bytes: int) -> None:
        super().__init__(self._read, max_bytes, self._example)
        self._rate = rate
        self._max_seconds = max_seconds
        self._soundfile = require("soundfile", "soundfile")
        self._soxr = require("soxr", "soxr")
        self._from_base64 = base64_reader()

    def _example(self, words: str) -> bytes:
        file, count = io.BytesIO(), self._rate // 4 + 40 * len(words)
        noise = np.random.default_rng(len(words)).uniform(-0.1, 0.1, count)
        self._soundfile.write(file, noise, self._rate, format="WAV")
        return file.getvalue()

    def _decoded_bytes(self, item: bytes) -> int:
        with contextlib.suppress(RequestError), self._opened(item) as sound:
            return 4 * int(self._rate * min(sound.frames / sound.samplerate, self._max_seconds))
        return 0  # Decoding will refuse it, and say why.

    @contextlib.contextmanager
    def _opened(self, item: bytes) -> Iterator[Any]:
        data = item
        with contextlib.suppress(RequestError):
            if item[:64].isascii() and not item.startswith((b"RIFF", b"fLaC", b"ID3", b"OggS")):
                data = self._from_base64(item)
        try:
            sound = self._soundfile.SoundFile(io.BytesIO(data))
        except self._soundfile.SoundFileError:
            raise RequestError(
                f"got {len(item)} bytes that start with {item[:12]!r}, expected a WAV, FLAC, MP3 "
                "or Ogg file, as raw bytes or base64"
            ) from None
        with sound:
            if sound.format not in _FORMATS:
                raise RequestError(
                    f"got a file of type {sound.format}, expected WAV, FLAC, MP3 or Ogg"
                )
            if sound.samplerate not in _RATES:
                raise RequestError(
                    f"got {sound.samplerate} Hz, expected {_RATES[0]} to {_RATES[-1]}"
                )
            yield sound

    def _read(self, item: bytes) -> Decoded:
        with self._opened(item) as sound:
            if sound.frames < _UNKNOWN_FRAMES:
                self._check_duration(sound.frames, sound.samplerate)
            try:
                samples = np.concatenate(list(self._blocks(sound)))
            except self._soundfile.SoundFileError:
                raise RequestError(
                    f"got a damaged {sound.format} file, expected a whole one"
                ) from None
            note = {"rate": sound.samplerate, "channels": sound.channels}
        if not np.isfinite(samples).all():
            raise RequestError("got samples that are infinite or not numbers, expected finite ones")
        return Decoded(samples, note)

    def _check_duration(self, frames: int, rate: int) -> None:
        if frames > self._max_seconds * rate:
            raise RequestError(
                f"got {frames / rate:.1f} seconds of sound, expected at most {self._max_seconds:g}"
            )

    def _blocks(self, sound: Any) -> Iterator[Any]:
        """Mixes and resamples block by block, so only the result is ever whole in memory."""
        resampler = None
        if sound.samplerate != self._rate:
            resampler = self._soxr.ResampleStream(sound.samplerate, self._rate, 1)
        frames, size = 0, max(_BLOCK_SAMPLES // sound.channels, 1)
        while True:
            block = sound.read(size, "float32", always_2d=True).mean(axis=1)
            frames += len(block)
            self._check_duration(frames, sound.samplerate)  # A header may understate it.
            yield resampler.resample_chunk(block, last=not len(block)) if resampler else block
            if not len(block):
                return


def audio(
    rate: int = 16000, *, max_seconds: float = 3600, max_bytes: int = 256 << 20
) -> ParallelDecoder:
    """A WAV, FLAC, MP3 or Ogg file, raw or in base64, as float32 mono samples from -1 to 1.

    Channels are averaged. The row's context gets the file's own `{"rate", "channels"}` under the
    input's name.

    Args:
        rate: Samples per second, to which every file is resampled.
        max_seconds: A longer recording is refused on its header alone.
        max_bytes: A longer file is refused.
    """
    if type(rate) is not int or rate not in _RATES:
        raise ConfigError(f"rate is {rate!r}, expected a whole number of Hz, such as 16000")
    if type(max_seconds) not in (int, float) or not 0 < max_seconds < math.inf:
        raise ConfigError(f"max_seconds is {max_seconds!r}, expected a number above 0")
    return _Audio(rate, max_seconds, max_bytes)
