"""Recordings as encoders, pipes and `cat` leave them, against the sound that went in."""

import functools
import io
import re
import socket
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
import soundfile

import tritonbatch as tb

RATE = 16000
FORMATS = {
    "wav": ("wav", "pcm_s16le"),
    "flac": ("flac", "flac"),
    "mp3": ("mp3", "libmp3lame"),
    "opus": ("ogg", "libopus"),
    "ogg-flac": ("ogg", "flac"),
    "webm": ("webm", "libopus"),
    "m4a": ("ipod", "aac"),
    "aac": ("adts", "aac"),
    "aiff": ("aiff", "pcm_s16be"),
    "caf": ("caf", "alac"),
    "wma": ("asf", "wmav2"),
    "au": ("au", "pcm_s16be"),
    "ac3": ("ac3", "ac3"),
    "wavpack": ("wv", "wavpack"),
    "ts": ("mpegts", "aac"),
    "mpeg": ("mpeg", "mp2"),
    "flv": ("flv", "aac"),
    "avi": ("avi", "libmp3lame"),
}


class Pipe:
    """An encoder cannot go back here to write the length into the header."""

    def __init__(self, file):
        self.write = file.write


def sweep(rate, seconds):
    """Its pitch rises all along, so a sample in the wrong place shows."""
    times = np.arange(round(rate * seconds)) / rate
    return (0.4 * np.sin(2 * np.pi * (200 + 5 * times) * times)).astype(np.float32)


@functools.cache
def recording(kind, rate=48000, layout="mono", seconds=3, piped=False):
    file, (container, codec) = io.BytesIO(), FORMATS[kind]
    with av.open(Pipe(file) if piped else file, "w", container) as output:
        options = {"flags": "+qscale", "global_quality": "472"} if kind == "mp3" else {}
        options |= {"aac_coder": "fast", "aac_pns": "0", "aac_tns": "0"} if codec == "aac" else {}
        stream = output.add_stream(codec, rate, options | {"compression_level": "5"}, layout=layout)
        if codec == "wmav2":
            stream.bit_rate = 128_000
        planes = np.tile(sweep(rate, seconds), (stream.layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(planes, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def decoded(file, **limits):
    (found,) = tb.decode.audio(RATE, **limits)([file])
    return found if isinstance(found, Exception) else found.value


def assert_holds_sweep(samples, start, seconds, error=0.06):
    """An encoder's lead-in, where the file does not declare it, may delay the sound a little."""
    expected = sweep(RATE, seconds)[1000:-1000]
    near = samples[start + 100 : start + 32000]
    delay = np.correlate(near, expected[:28000]).argmax()
    found = samples[start + 100 + delay :][: len(expected)]
    np.testing.assert_allclose(found, expected, atol=error)


@pytest.mark.parametrize(
    ("kind", "rate", "layout", "seconds", "piped"),
    [
        ("wav", 44100, "stereo", 61, True),
        ("wav", 8000, "5.1", 3, False),
        ("flac", 22050, "stereo", 61, True),
        ("mp3", 16000, "mono", 61, False),
        ("mp3", 44100, "stereo", 20, True),
        ("opus", 48000, "stereo", 3, True),
        ("ogg-flac", 32000, "mono", 3, False),
        ("webm", 16000, "mono", 61, True),
        ("m4a", 44100, "stereo", 3, False),
        ("aac", 48000, "mono", 3, True),
        *((kind, 44100, "stereo", 3, False) for kind in list(FORMATS)[8:]),
    ],
)
def test_a_recording_gives_all_of_its_samples(kind, rate, layout, seconds, piped):
    samples = decoded(recording(kind, rate, layout, seconds, piped))
    assert -800 * (kind == "wma") <= len(samples) - seconds * RATE < 1500
    assert_holds_sweep(samples, 0, seconds, 1e-3 if kind[-3:] in ("wav", "lac") else 0.1)


@pytest.mark.parametrize(
    ("kind", "second"),
    [
        ("mp3", (48000, "mono")),
        ("mp3", (22050, "stereo")),
        ("opus", (48000, "mono")),
        ("flac", (48000, "mono")),
    ],
)
def test_joined_files_give_both_recordings(kind, second):
    samples = decoded(recording(kind) + recording(kind, *second, 2))
    assert abs(len(samples) - 5 * RATE) < 3000
    assert_holds_sweep(samples, 0, 3)
    assert_holds_sweep(samples, 3 * RATE, 2, 0.2)  # The decoder needs a moment after a seam.


def test_wav_and_flac_give_the_samples_that_libsndfile_reads():
    noise = np.random.default_rng(0).uniform(-1, 1, (70_000, 12))
    kinds = [("WAV", each, 12) for each in ("PCM_U8", "PCM_24", "PCM_32", "DOUBLE", "ALAW")]
    kinds += [("FLAC", "PCM_24", 8), ("RF64", "PCM_16", 2), ("W64", "PCM_16", 1)]
    for kind, subtype, channels in kinds:
        file = io.BytesIO()
        soundfile.write(file, noise[:, :channels], RATE, subtype, format=kind)
        expected = soundfile.read(io.BytesIO(file.getvalue()), always_2d=True)[0].mean(1)
        np.testing.assert_allclose(decoded(file.getvalue()), expected, atol=1e-6)


def test_a_file_that_is_unsized_or_cut_off_gives_what_it_holds():
    wave, flac = recording("wav", RATE), recording("flac", RATE)
    at = wave.index(b"data") + 4
    assert np.array_equal(decoded(wave[:at] + struct.pack("<I", 0) + wave[at + 4 :]), decoded(wave))
    for whole in (wave, flac):
        samples = decoded(whole[: len(whole) * 3 // 4 + 1])
        assert RATE < len(samples) < 2.5 * RATE
        assert np.array_equal(samples, decoded(whole)[: len(samples)])


def assert_rest_is_in_place(damaged, whole, most_lost_seconds):
    found, expected = decoded(damaged), decoded(whole)
    assert not isinstance(found, Exception), found
    assert abs(len(found) - len(expected)) <= 16  # Matroska's times are whole milliseconds.
    wrong = np.abs(found[: len(expected)] - expected[: len(found)]) > 0.05
    assert 0 < wrong.sum() < most_lost_seconds * RATE


@pytest.mark.parametrize("kind", ["m4a", "flac", "webm", "caf"])
@pytest.mark.parametrize("number", [2, 9])
def test_a_bad_packet_leaves_the_rest_in_its_place(kind, number):
    whole = recording(kind)
    with av.open(io.BytesIO(whole)) as source:
        packet = [bytes(each) for each in source.demux()][number]
    header = packet[: 8 * (kind == "flac")]  # Only that tells FFmpeg where a FLAC's frame starts.
    bad = header.ljust(len(packet), b"\xff")
    assert_rest_is_in_place(whole.replace(packet, bad, 1), whole, 0.3)


@pytest.mark.parametrize("kind", ["flac", "m4a", "webm"])
def test_damage_across_packets_leaves_the_rest_in_its_place(kind):
    whole = recording(kind, seconds=12)
    middle = len(whole) // 2
    assert_rest_is_in_place(whole[:middle] + b"\x55" * 900 + whole[middle + 900 :], whole, 5)


def test_a_file_with_many_bad_packets_is_refused():
    file = recording("m4a")
    start, length = len(file) // 3, len(file) // 4
    assert "damaged" in str(decoded(file[:start] + b"\x55" * length + file[start + length :]))


@pytest.mark.parametrize("kind", ["opus", "ogg-flac"])
def test_an_ogg_that_lost_a_page_is_refused(kind):
    file = recording(kind, seconds=12)
    middle = len(file) // 2
    assert "damaged" in str(decoded(file[:middle] + b"\x55" * 900 + file[middle + 900 :]))


def test_amr():
    """FFmpeg has no encoder for it. Each frame is 20 ms at 12.2 kbit/s."""
    random = np.random.default_rng(0)
    file = b"#!AMR\n" + b"".join(b"\x3c" + random.bytes(31) for _ in range(50))
    with av.open(io.BytesIO(file)) as source:
        expected = np.concatenate([each.to_ndarray()[0] for each in source.decode()])
    (found,) = tb.decode.audio(8000)([file])
    assert len(expected) == 8000
    np.testing.assert_array_equal(found.value, expected)


def test_a_flac_that_starts_at_a_frame_or_after_a_tag():
    whole = recording("flac", RATE)
    with av.open(io.BytesIO(whole)) as source:
        frames = whole[next(source.demux()).pos :]
    tag = b"ID3\4\0\0\0\1\0\0" + bytes(1 << 14)
    for file in (frames, tag + whole):
        np.testing.assert_array_equal(decoded(file), decoded(whole))


def checksum(data, bits, polynomial):
    value = 0
    for byte in data:
        value ^= byte << bits - 8
        for _ in range(8):
            value = (value << 1 ^ polynomial * (value >> bits - 1)) % 2**bits
    return data + value.to_bytes(bits // 8, "big")


def flac(blocks, is_marked):
    """Blocks of varying size and rate, which FFmpeg cannot write. Each has its rate and samples.

    Early encoders numbered such blocks by their first sample, but did not mark them as varying.
    """
    form = RATE << 44 | 15 << 36 | sum(len(samples) for _, samples in blocks)
    file, start = b"fLaC\x80\0\0\x22" + struct.pack(">HH6xQ16x", 16, 4096, form), 0
    for rate, samples in blocks:
        header = bytes([0xFF, 0xF8 + is_marked, 0x7D, 0x08])
        header += chr(start).encode(errors="surrogatepass") + struct.pack(
            ">HH", len(samples) - 1, rate
        )
        body = checksum(header, 8, 0x07) + b"\2" + samples.astype(">i2").tobytes()
        file, start = file + checksum(body, 16, 0x8005), start + len(samples)
    return file


@pytest.mark.parametrize("is_marked", [True, False])
def test_a_flac_whose_blocks_vary_in_size(is_marked):
    samples = np.round(sweep(RATE, 3) * 2**15)
    blocks = np.split(samples, np.cumsum([512, 1024, 256, 2048] * 12))
    found = decoded(flac([(RATE, each) for each in blocks], is_marked))
    np.testing.assert_array_equal(found, samples / 2**15)


def test_a_flac_whose_rate_changes():
    rates = [rate for rate in (RATE, 32000, 8000) for _ in range(25)]
    found = decoded(flac([(rate, np.full(rate // 25, 2**13)) for rate in rates], True))
    assert (len(found), np.median(found).round(3)) == (3 * RATE, 0.25)


def test_joined_flacs_of_which_ffmpeg_repeats_a_part_are_refused():
    assert "joined" in str(decoded(recording("flac") + recording("flac", 22050, "stereo", 2)))


def with_tracks(container, codec, default, chapters=()):
    """A silent track, and then the sweep."""
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        output.set_chapters(list(chapters))
        streams = [output.add_stream(codec, RATE, layout="mono") for _ in range(2)]
        streams[default].disposition = av.stream.Disposition.default
        for gain, stream in enumerate(streams):
            frame = av.AudioFrame.from_ndarray(gain * sweep(RATE, 3)[None], "fltp", "mono")
            frame.sample_rate, frame.pts = RATE, 0
            output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


@pytest.mark.parametrize(("container", "codec"), [("mp4", "alac"), ("matroska", "flac")])
def test_the_default_track_is_read(container, codec):
    assert not decoded(with_tracks(container, codec, default=0)).any()
    assert_holds_sweep(decoded(with_tracks(container, codec, default=1)), 0, 3)


@pytest.mark.parametrize("container", ["ipod", "mov", "matroska"])
def test_chapters_change_nothing(container):
    chapters = [
        {"id": n, "start": n, "end": n + 1, "time_base": Fraction(1), "metadata": {"title": "Part"}}
        for n in range(3)
    ]
    assert_holds_sweep(decoded(with_tracks(container, "alac", 1, chapters)), 0, 3)


@pytest.mark.parametrize(
    ("container", "codecs"),
    [
        ("mp4", ("mpeg4", "aac")),
        ("matroska", ("mpeg4", "flac")),
        ("mpegts", ("mpeg2video", "ac3")),
        ("mpeg", ("mpeg2video", "mp2")),
        ("flv", ("flv", "aac")),
    ],
)
def test_a_video_gives_its_sound(container, codecs):
    file = io.BytesIO()
    with av.open(file, "w", container) as output:
        video = output.add_stream(codecs[0], 25, width=64, height=64)
        faithful = {"aac_coder": "fast", "aac_pns": "0", "aac_tns": "0"}
        sound = output.add_stream(codecs[1], 48000, faithful, layout="mono")
        for pixels in np.random.default_rng(0).integers(0, 256, (75, 64, 64, 3), np.uint8):
            output.mux(video.encode(av.VideoFrame.from_ndarray(pixels)))
        frame = av.AudioFrame.from_ndarray(sweep(48000, 3)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = 48000, 48000
        output.mux([*sound.encode(frame), *sound.encode(None), *video.encode(None)])
    assert_holds_sweep(decoded(file.getvalue()), 0, 3, 0.1)


def test_a_movie_that_refers_to_another_file_opens_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.mov").write_bytes(file := with_tracks("mov", "alac", 1))
    # This alias record gives the path of the file that holds the sound.
    record = bytes(130) + struct.pack(">HH16xHH8sHH", 1, 1, 2, 8, b":own.mov", 0xFFFF, 0)
    alias = struct.pack(">I4s4x", 12 + len(record), b"alis") + record
    start = file.rindex(b"dref") + 12
    changed = bytearray(file[:start] + alias + file[start + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        at = file.rindex(box, 0, start) - 4
        struct.pack_into(">I", changed, at, struct.unpack_from(">I", file, at)[0] + len(record))
    assert "only refers to its sound" in str(decoded(bytes(changed)))


def mixed(*channels):
    file = io.BytesIO()
    soundfile.write(file, np.stack(channels, 1), RATE, "FLOAT", format="WAV")
    return decoded(file.getvalue())


def test_an_inverted_channel_does_not_cancel_another():
    sound = sweep(RATE, 9)
    noise = np.random.default_rng(0).normal(0, 0.1, len(sound)).astype(np.float32)
    for channels, expected in (
        ((sound, -sound), sound),
        ((sound[:99], -sound[:99]), sound[:99]),
        ((sound, -0.6 * sound), 0.8 * sound),
        ((sound + noise, noise - sound), sound),
        ((0 * sound, sound, noise, -sound, -noise), 0.4 * (sound + noise)),
    ):
        np.testing.assert_allclose(mixed(*channels), expected, atol=1e-6)
    spliced = mixed(sound, np.where(np.arange(len(sound)) < 5 * RATE, sound, -sound))
    assert (np.abs(spliced - sound) > 1e-6).sum() < 1.2 * RATE


def test_ordinary_stereo_is_the_average():
    sound = sweep(RATE, 3)
    noise = np.random.default_rng(0).normal(0, 0.3, len(sound)).astype(np.float32)
    for left, right in (
        (sound, noise),
        (sound, 0 * sound),
        (sound, -0.1 * sound),
        (sound, noise - 0.3 * sound),
        (0.01 * sound + 0.2, 0.01 * sound - 0.2),
    ):
        np.testing.assert_allclose(mixed(left, right), (left + right) / 2, atol=1e-6)


@pytest.mark.parametrize("kind", ["wav", "m4a", "aiff", "caf", "wma"])
def test_joined_files_of_which_ffmpeg_reads_only_the_first_are_refused(kind):
    assert "joined end to end" in str(decoded(recording(kind) + recording(kind, seconds=2)))


@pytest.mark.parametrize("container", ["ogg", "webm"])
def test_a_recorder_s_pause_is_no_damage(container):
    file = io.BytesIO()
    with av.open(io.BytesIO(recording("opus"))) as source, av.open(file, "w", container) as output:
        stream = output.add_stream_from_template(source.streams.audio[0])
        for number, packet in enumerate(each for each in source.demux() if each.size):
            packet.pts = packet.dts = packet.pts + 96000 * (number > 70)
            packet.stream = stream
            output.mux(packet)
    assert abs(len(decoded(file.getvalue())) - 3 * RATE) < 1500


def test_tags_between_and_after_packets_are_skipped():
    file = recording("aac")
    assert np.array_equal(decoded(2 * (file + b"TAG" + bytes(125))), decoded(2 * file))


@pytest.mark.parametrize("kind", ["wav", "flac", "mp3", "webm"])
def test_the_limit_on_duration_needs_no_header(kind):
    file = recording(kind, piped=True)
    refusal = str(decoded(file, max_seconds=2))
    assert re.search(r"got 3\.0\d* seconds of sound, expected at most 2", refusal)
    assert len(decoded(file, max_seconds=3.1)) >= 3 * RATE


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile own.wav\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nown.wav\n#EXT-X-ENDLIST\n",
    ],
)
def test_a_playlist_opens_no_file(playlist, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.wav").write_bytes(recording("wav"))
    assert "expected a recording" in str(decoded(playlist.encode()))


@pytest.mark.parametrize(
    "text",
    [
        "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\nhttp://127.0.0.1:{}/a.mp3\n#EXT-X-ENDLIST\n",
        "ffconcat version 1.0\nfile http://127.0.0.1:{}/a.mp3\n",
        "v=0\nc=IN IP4 127.0.0.1\nm=audio {} RTP/AVP 0\n",
    ],
)
def test_a_playlist_opens_no_connection(text):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        refusal = decoded(text.format(listener.getsockname()[1]).encode())
        assert "expected a recording" in str(refusal)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("kind", FORMATS)
def test_mutated_files_give_samples_or_a_request_error(kind):
    random, whole = np.random.default_rng(0), recording(kind, 44100 + 3900, "stereo", 0.3)
    for _ in range(40):
        file = np.frombuffer(whole, np.uint8).copy()
        file[random.integers(0, min(random.choice([200, 10**6]), len(file)), 4)] = random.bytes(1)[
            0
        ]
        found = decoded(file.tobytes(), max_seconds=5)
        assert isinstance(found, tb.RequestError) or len(found) <= 5 * RATE
