"""Recordings as encoders, pipes and `cat` leave them, against the sound that went in."""

import functools
import io
import re
import struct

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
    near = samples[start + 500 : start + 32000]
    delay = np.correlate(near, expected[:28000]).argmax()
    found = samples[start + 500 + delay :][: len(expected)]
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
    ],
)
def test_a_recording_gives_all_of_its_samples(kind, rate, layout, seconds, piped):
    samples = decoded(recording(kind, rate, layout, seconds, piped))
    assert 0 <= len(samples) - seconds * RATE < 1500
    assert_holds_sweep(samples, 0, seconds, 1e-3 if kind[-3:] in ("wav", "lac") else 0.1)


@pytest.mark.parametrize(
    ("kind", "second"),
    [("mp3", (48000, "mono")), ("mp3", (22050, "stereo")), ("opus", (48000, "mono"))],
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


@pytest.mark.parametrize("kind", ["flac", "m4a", "opus", "ogg-flac", "webm"])
def test_damage_within_a_file_is_refused(kind):
    file = recording(kind, seconds=12)
    middle = len(file) // 2
    assert "damaged" in str(decoded(file[:middle] + b"\x55" * 900 + file[middle + 900 :]))


@pytest.mark.parametrize("kind", ["wav", "m4a"])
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
    assert "expected a WAV" in str(decoded(playlist.encode()))
