"""Reads the sound of one file with FFmpeg, from its bytes alone."""

import io
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .._errors import RequestError
from ._downmix import Samples

RATES = range(1000, 1 << 20)  # Resampling from any other would take unbounded time or memory.
BLOCK_SAMPLES = 1 << 14
_EXPECTED = "a recording that FFmpeg reads, such as WAV, FLAC, MP3, Ogg or M4A"
_OPTIONS = {
    # Playlists and the like name files and URLs. FFmpeg opens each by a protocol, so none is left.
    "protocol_whitelist": "none",
    # Opening a file would otherwise decode its pictures, and seconds of its sound.
    "codec_whitelist": "none",
    "max_probe_packets": "0",
    "max_size": "16384",  # The bytes in a packet of a WAV file. The first is searched.
}
# After damage in these formats, FFmpeg goes on at the next page, cluster or frame without a word.
# Each has the most bytes that lie between two packets of a sound file.
_FRAMING_BYTES = {"ogg": 300, "matroska": 100, "flac": 0}
_JITTER_SECONDS = 0.005  # Times are off by this much where no sound is missing.
_MOST_BAD_SHARE = 0.1  # With more bad packets, the rest would mislead a model.
_OGG_PAGE_SECONDS = 0.1  # A lost page takes at least this much.
# FFmpeg stops where these formats state their end. A further file has the same bytes at this place.
_REPEATED_BYTES = {
    "wav": slice(8, 16),
    "mov": slice(4, 12),
    "aiff": slice(8, 16),
    "caf": slice(0, 12),
    "asf": slice(0, 16),
}
# FFmpeg takes longer to convert these than to decode them. Each has its type and its full scale.
_PLAIN_SAMPLES = {"s16": (np.int16, 1 << 15), "s32": (np.int32, 1 << 31), "flt": (np.float32, 1)}
_UNMEASURED_SAMPLES = 1 << 24  # Decoding this many takes a moment. More are counted first.


class Recording:
    """A file's default sound track, which can be read once."""

    def __init__(self, data: bytes, max_seconds: float) -> None:
        import av

        self._av, self._data, self._max_seconds = av, data, max_seconds
        try:
            self._file: Any = av.open(
                io.BytesIO(data), "r", container_options=_OPTIONS, metadata_errors="ignore"
            )
        except (av.FFmpegError, OSError, ValueError):
            found = f"{len(data)} bytes that start with {data[:12]!r}"
            raise RequestError(f"got {found}, expected {_EXPECTED}, raw or in base64") from None
        self._format = self._file.format.name.partition(",")[0]
        tracks = [each for each in self._file.streams.audio if each.codec_context]
        if not tracks:
            self._file.close()
            raise RequestError(f"got a file with no sound in a known codec, expected {_EXPECTED}")
        default = av.stream.Disposition.default
        self._track: Any = max(tracks, key=lambda each: default in each.disposition)
        self.codec = self._track.codec_context
        self.codec.thread_count = 1
        if self.codec.name == "flac":
            self.codec.options = {"err_detect": "crccheck+explode"}
        self._converter: tuple[Any, Any] = (None, None)

    def __enter__(self) -> "Recording":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        self._file.close()
        if isinstance(error, self._av.FFmpegError | OSError):
            raise self._damaged() from None

    @property
    def stated_seconds(self) -> float:
        duration = self._file.duration
        return float(max(duration, 0) / self._av.time_base) if duration else math.inf

    def pieces(self) -> Iterator[tuple[int, Samples]]:
        """The sound in order, each piece with its rate. No header is believed."""
        seconds, samples = 0.0, 0
        for lost_seconds, frame in self._frames():
            if (rate := frame.sample_rate) not in RATES:
                raise RequestError(f"got {rate} Hz, expected {RATES[0]} to {RATES[-1]}")
            lost = round(lost_seconds * rate)
            seconds += (lost + frame.samples) / rate
            before, samples = samples, samples + lost + frame.samples
            if seconds > self._max_seconds + 1e-6 or before < _UNMEASURED_SAMPLES <= samples:
                self._check_duration(seconds)
            for start in range(0, lost, BLOCK_SAMPLES):
                shape = (min(lost - start, BLOCK_SAMPLES), frame.layout.nb_channels)
                yield rate, np.zeros(shape, np.float32)
            for piece in self._floats(frame):
                yield rate, piece

    def _frames(self) -> Iterator[tuple[float, Any]]:
        """Each frame, with the seconds that damage has taken just before it.

        A gap in time counts only after a bad packet or skipped bytes. Otherwise it is a pause of
        the recorder, which players close up.
        """
        tick, next_time = float(self._track.time_base), None
        good_packets = bad_packets = 0
        has_skipped = may_have_lost = False
        for packet, follows_skip in self._packets():
            has_skipped |= follows_skip
            may_have_lost |= follows_skip
            if self._format == "flac" and follows_skip and good_packets == 1 and next_time:
                # FFmpeg lumps the frames before early damage together, and dates them too late.
                next_time -= (self._track.start_time or 0) * tick
            try:
                frames = packet.decode()
            except self._av.FFmpegError:
                frames, bad_packets = [], bad_packets + 1
                if next_time is None and packet.pts is not None:
                    next_time = max(packet.pts * tick, 0)
            if self._format == "flac" and packet.pts is None and len(set(map(_form, frames))) > 1:
                raise self._damaged()  # At such a seam, FFmpeg gives some frames twice.
            for frame in frames:
                time = next_time if frame.pts is None else frame.pts * tick
                gap = 0 if time is None or next_time is None else time - next_time
                if self._format == "ogg" and has_skipped and gap > _OGG_PAGE_SECONDS:
                    raise self._damaged()  # The gap shows only after the next page, too late.
                yield gap if may_have_lost and gap > _JITTER_SECONDS else 0, frame
                next_time = (time or 0) + frame.samples / frame.sample_rate
                may_have_lost = False
            may_have_lost |= not frames
            good_packets += bool(frames)
        if self._format == "mov" and self._track.frames and not (good_packets or bad_packets):
            raise RequestError("got a file that only refers to its sound, expected a whole one")
        if bad_packets > (2 + good_packets * _MOST_BAD_SHARE if good_packets else 0):
            raise self._damaged()

    def _packets(self) -> Iterator[tuple[Any, bool]]:
        """The track's packets, each with whether FFmpeg passed over bytes before it."""
        framing = _FRAMING_BYTES.get(self._format, math.inf)
        # The packets of other streams tell which bytes were not passed over.
        streams = self._file.streams if self._format in _FRAMING_BYTES else [self._track]
        position, end, has_skipped = None, 0, False
        for packet in self._file.demux(*streams):
            # The packets of an Ogg page share a position.
            start = end if packet.pos in (None, position) else packet.pos
            has_skipped |= bool(end) and start - end > framing
            position, end = packet.pos or position, start + packet.size
            if packet.stream.index == self._track.index:
                yield packet, has_skipped
                has_skipped = False
        place = _REPEATED_BYTES.get(self._format)
        if place and self._data.find(self._data[place], max(end, 16)) >= 0:
            raise RequestError("got several files joined end to end, expected one file")

    def _floats(self, frame: Any) -> Iterator[Samples]:
        frames, channels = [frame], frame.layout.nb_channels
        if frame.format.name not in _PLAIN_SAMPLES:
            if (form := _form(frame)) != self._converter[0]:
                self._converter = (form, self._av.AudioResampler("flt"))
            frames = self._converter[1].resample(frame)
        for each in frames:
            dtype, full_scale = _PLAIN_SAMPLES[each.format.name]
            stored = np.frombuffer(each.planes[0], dtype, each.samples * channels)
            yield np.multiply(stored, 1 / full_scale, dtype=np.float32).reshape(-1, channels)

    def _check_duration(self, decoded_seconds: float) -> None:
        """Adds up the packets' durations, which is far quicker than decoding them."""
        with Recording(self._data, self._max_seconds) as again:
            ticks = sum(packet.duration or 0 for packet in again._file.demux(again._track))
            seconds = float(ticks * again._track.time_base)
        # Packets also hold the encoder's lead-in, which is not part of the sound.
        if seconds > self._max_seconds + 1 or decoded_seconds > self._max_seconds + 1e-6:
            found = f"{round(max(seconds, decoded_seconds), 3)} seconds of sound"
            raise RequestError(f"got {found}, expected at most {self._max_seconds:g}")

    def _damaged(self) -> RequestError:
        found = f"a damaged {self._format.upper()} file, or joined ones that differ in form"
        return RequestError(f"got {found}, expected a whole one")


def _form(frame: Any) -> tuple[int, str, str]:
    return frame.sample_rate, frame.format.name, frame.layout.name
