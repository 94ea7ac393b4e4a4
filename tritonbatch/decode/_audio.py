"""Recordings to mono samples at one rate, by FFmpeg, on a pool of threads."""

import contextlib
import io
import itertools
import math
import wave
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._errors import ConfigError, RequestError
from .._spec.declarations import Decoded
from ._base import ParallelDecoder, require
from ._text import base64_reader

# Other containers, such as playlists, may name files and URLs, which FFmpeg would then open.
_CONTAINERS = "wav,w64,flac,mp3,ogg,matroska,mov,aac"
_EXPECTED = "a WAV, FLAC, MP3, Ogg, WebM, M4A or AAC file"
_JOINABLE = ("mp3", "aac")  # Where such files were joined there is a tag, which players skip.
_RESYNCHRONISED = ("ogg", "matroska")  # After damage, FFmpeg goes on at the next page or cluster.
_GAP_SECONDS, _FRAMING_BYTES = 0.1, 300  # An Ogg page's header has up to 282 bytes.
# These state their own end, where FFmpeg stops. A further file would have the same bytes here.
_SIGNATURES = {"wav": slice(8, 16), "mov": slice(4, 12)}
_RATES = range(1000, 768_001)  # Resampling from any other would take unbounded time or memory.
_BLOCK_SAMPLES = 1 << 15
# FFmpeg takes longer to convert these than to decode them. Each has its type and its full scale.
_PLAIN_SAMPLES = {"s16": (np.int16, 1 << 15), "s32": (np.int32, 1 << 31), "flt": (np.float32, 1)}
_UNMEASURED_SAMPLES = 1 << 24  # Decoding this many takes a moment. More are counted first.


class _Audio(ParallelDecoder):
    _dims = (-1,)
    _dtype = np.float32

    def __init__(self, rate: int, max_seconds: float, max_bytes: int) -> None:
        super().__init__(self._read, max_bytes, self._example)
        self._rate = rate
        self._max_seconds = max_seconds
        self._av = require("av", "av")
        self._soxr = require("soxr", "soxr")
        self._from_base64 = base64_reader()
        self._options = {
            "format_whitelist": _CONTAINERS,
            "protocol_whitelist": "none",
            # Opening a file would otherwise decode its pictures, and seconds of its sound.
            "codec_whitelist": "none",
            "probesize": "4096",  # It also limits the length of a tag between AAC packets.
            "max_probe_packets": "0",
            "max_size": "16384",  # The bytes in a packet of a WAV file. The first is searched.
        }

    def _example(self, words: str) -> bytes:
        file, count = io.BytesIO(), self._rate // 4 + 40 * len(words)
        noise = np.random.default_rng(len(words)).integers(-3000, 3000, count, np.int16)
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, self._rate, count, "NONE", ""))
            sound.writeframes(noise.tobytes())
        return file.getvalue()

    def _decoded_bytes(self, item: bytes) -> int:
        with contextlib.suppress(RequestError), self._opened(self._raw(item)) as file:
            stated = file.duration / self._av.time_base if file.duration else math.inf
            return 4 * int(self._rate * min(max(stated, 0), self._max_seconds))
        return 0  # Decoding will refuse it, and say why.

    def _raw(self, item: bytes) -> bytes:
        with contextlib.suppress(RequestError):
            if item[:64].isascii() and b"\0" not in item[:64]:
                return self._from_base64(item)
        return item

    @contextlib.contextmanager
    def _opened(self, item: bytes) -> Iterator[Any]:
        try:
            file = self._av.open(
                io.BytesIO(item), "r", container_options=self._options, metadata_errors="ignore"
            )
        except (self._av.FFmpegError, OSError, ValueError):
            found = f"{len(item)} bytes that start with {item[:12]!r}"
            raise RequestError(f"got {found}, expected {_EXPECTED}, raw or in base64") from None
        with file:
            if not (file.streams.audio and file.streams.audio[0].codec_context):
                raise RequestError(
                    f"got a file with no sound in a known codec, expected {_EXPECTED}"
                )
            try:
                yield file
            except (self._av.FFmpegError, OSError):
                raise _damaged(file) from None

    def _read(self, item: bytes) -> Decoded:
        sound, item = bytearray(), self._raw(item)
        note: dict[str, int] = {}
        with self._opened(item) as file:
            # Files that were joined may differ in their rate or their channels.
            for form, frames in itertools.groupby(self._frames(file, item), _form):
                rate, channels, sample_format, _ = form
                note = note or {"rate": rate, "channels": channels}
                for block in self._resampled(self._mixed(frames, channels, sample_format), rate):
                    sound += block.data
            codec = file.streams.audio[0].codec_context
            note = note or {"rate": codec.sample_rate, "channels": codec.channels}
        samples = np.frombuffer(sound, np.float32)
        if not np.isfinite(samples).all():
            raise RequestError("got samples that are infinite or not numbers, expected finite ones")
        return Decoded(samples, note)

    def _frames(self, file: Any, item: bytes) -> Iterator[Any]:
        """No header is believed. An invalid packet may only be a seam, or a file's cut-off end."""
        stream, is_joinable = file.streams.audio[0], file.format.name in _JOINABLE
        stream.codec_context.thread_count = 1
        if is_flac := file.format.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        seconds, samples, invalid, next_sample = 0.0, 0, None, math.inf
        for packet in self._packets(file, item):
            if invalid and packet.size and not is_joinable:
                raise invalid
            try:
                frames = packet.decode()
            except self._av.InvalidDataError as error:
                frames, invalid = [], error
            for frame in frames:
                if is_flac and frame.pts is not None:  # FFmpeg passes over a damaged frame.
                    if frame.pts > next_sample:
                        raise _damaged(file)
                    next_sample = frame.pts + frame.samples
                if (rate := frame.sample_rate) not in _RATES:
                    raise RequestError(f"got {rate} Hz, expected {_RATES[0]} to {_RATES[-1]}")
                seconds += frame.samples / rate
                before, samples = samples, samples + frame.samples
                if seconds > self._max_seconds + 1e-6 or before < _UNMEASURED_SAMPLES <= samples:
                    self._check_duration(item, seconds)
                yield frame
        if invalid and not samples:
            raise invalid

    def _packets(self, file: Any, item: bytes) -> Iterator[Any]:
        """Those of the sound. It raises where FFmpeg would pass over some without a word."""
        stream, kind = file.streams.audio[0], file.format.name.partition(",")[0]
        end, next_time, has_gap, has_skipped = 0, math.inf, False, False
        longest_gap = int(_GAP_SECONDS / stream.time_base)
        for packet in file.demux():
            if packet.size:
                start = max(packet.pos or 0, end)  # The packets of an Ogg page share a position.
                has_skipped |= bool(end) and start - end > _FRAMING_BYTES
                end = start + packet.size
            if packet.stream_index != stream.index:
                continue
            if kind in _RESYNCHRONISED and packet.pts is not None:
                has_gap |= packet.pts - next_time > longest_gap
                next_time = packet.pts + (packet.duration or 0)
            yield packet
        # A gap in time alone is a recorder's pause, and bytes alone are an index or a tag.
        if has_gap and has_skipped:
            raise _damaged(file)
        if kind in _SIGNATURES and item.find(item[_SIGNATURES[kind]], max(end, 16)) >= 0:
            raise RequestError("got several files joined end to end, expected one file")

    def _check_duration(self, item: bytes, decoded_seconds: float) -> None:
        """Adds up the packets' durations, which is far quicker than decoding them."""
        with self._opened(item) as file:
            stream = file.streams.audio[0]
            seconds = sum(packet.duration or 0 for packet in file.demux(stream)) * stream.time_base
        # Packets also hold the encoder's lead-in, which is not part of the sound.
        if seconds > self._max_seconds + 1 or decoded_seconds > self._max_seconds + 1e-6:
            found = f"{round(max(float(seconds), decoded_seconds), 3)} seconds of sound"
            raise RequestError(f"got {found}, expected at most {self._max_seconds:g}")

    def _mixed(self, frames: Iterator[Any], channels: int, sample_format: str) -> Iterator[Any]:
        """Mixes block by block, so only the result is ever whole in memory."""
        if sample_format not in _PLAIN_SAMPLES:
            to_floats = self._av.AudioResampler("flt", frame_size=_BLOCK_SAMPLES // channels)
            converted = map(to_floats.resample, itertools.chain(frames, [None]))
            frames, sample_format = itertools.chain.from_iterable(converted), "flt"
        dtype, full_scale = _PLAIN_SAMPLES[sample_format]
        shares = np.full(channels, 1 / channels / full_scale, np.float32)
        for frame in frames:
            stored = np.frombuffer(frame.planes[0], dtype, frame.samples * channels)
            values = stored.astype(np.float32, copy=False)
            yield values * shares[0] if channels == 1 else values.reshape(-1, channels) @ shares

    def _resampled(self, blocks: Iterator[Any], rate: int) -> Iterator[Any]:
        if rate == self._rate:
            yield from blocks
        else:
            stream = self._soxr.ResampleStream(rate, self._rate, 1)
            yield from map(stream.resample_chunk, blocks)
            yield stream.resample_chunk(np.zeros(0, np.float32), last=True)


def _damaged(file: Any) -> RequestError:
    found = f"a damaged {file.format.name.upper()} file, or joined ones that differ in form"
    return RequestError(f"got {found}, expected a whole one")


def _form(frame: Any) -> tuple[int, int, str, str]:
    return frame.sample_rate, frame.layout.nb_channels, frame.format.name, frame.layout.name


def audio(
    rate: int = 16000, *, max_seconds: float = 3600, max_bytes: int = 256 << 20
) -> ParallelDecoder:
    """A WAV, FLAC, MP3, Ogg, WebM, M4A or AAC file, raw or in base64, as float32 mono samples.

    Channels are averaged. The row's context gets the file's own `{"rate", "channels"}` under the
    input's name.

    Args:
        rate: Samples per second, to which every file is resampled.
        max_seconds: A longer recording is refused, whatever its header says.
        max_bytes: A longer file is refused.
    """
    if type(rate) is not int or rate not in _RATES:
        raise ConfigError(f"rate is {rate!r}, expected a whole number of Hz, such as 16000")
    if type(max_seconds) not in (int, float) or not 0 < max_seconds < math.inf:
        raise ConfigError(f"max_seconds is {max_seconds!r}, expected a number above 0")
    return _Audio(rate, max_seconds, max_bytes)
