import base64
import io
import struct

import numpy as np
import pytest
import soundfile
from harness import failed, same
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tritonbatch as tb


def tone(rate, seconds=1.0):
    return 0.5 * np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate)


def saved(samples, rate, kind="WAV", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels", "error"),
    [
        ("WAV", "PCM_16", 16000, 1, 1e-4),
        ("WAV", "PCM_U8", 8000, 1, 2e-2),
        ("WAV", "PCM_24", 44100, 2, 1e-3),
        ("WAV", "FLOAT", 96000, 6, 1e-3),
        ("WAV", "ULAW", 8000, 1, 3e-2),
        ("FLAC", "PCM_16", 22050, 2, 1e-3),
        ("MP3", None, 44100, 2, 5e-2),
        ("OGG", "VORBIS", 48000, 2, 5e-2),
        ("OGG", "OPUS", 48000, 1, 5e-2),
    ],
)
def test_every_form_of_a_tone_gives_that_tone(kind, subtype, rate, channels, error):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    file = saved(tone(rate)[:, None] * gains, rate, kind, subtype)
    for decoded in tb.decode.audio()([file, base64.encodebytes(file)]):
        assert (decoded.value.dtype, decoded.note) == (
            np.float32,
            {"rate": rate, "channels": channels},
        )
        # FFmpeg leaves out the last 3 ms of this Vorbis file.
        assert abs(len(decoded.value) - 16000) <= (48 if subtype == "VORBIS" else 1)
        np.testing.assert_allclose(decoded.value[1000:15000], tone(16000)[1000:15000], atol=error)


def test_bad_audio_is_refused_and_long_audio_before_it_is_decoded(monkeypatch):
    wave = saved(tone(16000), 16000)
    cases = {
        b"junk": "expected a WAV, FLAC, MP3, Ogg, WebM",
        b"": "got 0 bytes",
        saved(tone(16000), 16000, "AIFF"): "start with b'FORM",
        wave[:24] + struct.pack("<I", 1) + wave[28:]: "got 1 Hz",
        saved([0, np.nan], 16000, subtype="FLOAT"): "not numbers",
        saved(tone(16000), 16000, "FLAC")[:2000]: "damaged FLAC",
    }
    for found, words in zip(tb.decode.audio()(list(cases)), cases.values(), strict=True):
        assert isinstance(found, tb.RequestError), words
        assert words in str(found)
    assert tb.decode.audio()([saved([], 8000)])[0].value.shape == (0,)
    monkeypatch.setattr("tritonbatch.decode._audio._UNMEASURED_SAMPLES", 1)
    monkeypatch.setattr(
        "tritonbatch.decode._audio._Audio._mixed", lambda _, frames, n: [next(frames)]
    )
    long = saved(tone(16000, 9), 16000, "FLAC")
    assert "got 9.0 seconds of sound, expected at most 5" in str(
        tb.decode.audio(max_seconds=5)([long])[0]
    )
    assert "got 1.0 seconds of sound, expected at most 0.5" in str(
        tb.decode.audio(max_seconds=0.5)([wave])[0]
    )


@pytest.mark.parametrize("tensor", ["x BYTES [1]", "x UINT8 [-1]"])
def test_files_as_bytes_or_as_uint8_share_a_call(local, command, tensor):
    body = """
    inputs = {"x": tb.Input(decode=tb.decode.audio(8000), lengths="n")}
    def predict(self, batch): return note(batch) or {"y": batch["n"]}
    """
    model = local(tensor, "y INT64 [1]", body)
    files = [saved(tone(16000, 0.5), 16000), b"junk", saved(tone(8000), 8000, "FLAC")]
    half, junk, whole = model.execute([{"x": file} for file in files])
    assert (half["y"].item(), whole["y"].item()) == (4000, 8000)
    failed(junk, "INVALID_ARG", "'x', row 0")
    assert model.calls() == [{"x": [2, 8000], "n": [2]}]
    assert "errors: 0, warnings: 0" in command("check", model.directory)[1]


@pytest.fixture
def tokenizer(tmp_path):
    vocabulary = {word: number for number, word in enumerate(["?", "<", ">", *"abcdefgé"])}
    made = Tokenizer(models.WordLevel(vocabulary, "?"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    made.post_processor = processors.TemplateProcessing(
        single="< $A >", pair="< $A > $B:1 >:1", special_tokens=[("<", 1), (">", 2)]
    )
    made.save(str(tmp_path / "tokenizer.json"))
    return tmp_path / "tokenizer.json"


def test_pairs_get_their_types_padded_on_the_same_side(local, tokenizer):
    body = f"""
    pairs = tb.decode.tokens("{tokenizer}", after="q", types="t", max_length=8)
    inputs = {{"d": tb.Input(decode=pairs, side="left")}}
    outputs = {{"y": tb.Output(like="d")}}
    def predict(self, batch): return note(batch) or {{"y": batch["d"] + 100 * batch["t"]}}
    """
    model = local("q BYTES [1]; d BYTES [1]", "y INT64 [-1]", body)
    texts = [("a", "b c d"), ("a b", ""), (b"\xff", "a"), ("a b c", "a b c")]
    long, short, bad, over = model.execute([{"q": q, "d": d} for q, d in texts])
    same(long["y"], [[1, 3, 2, 104, 105, 106, 102]])
    same(short["y"], [[1, 3, 4, 2, 102]])
    failed(bad, "INVALID_ARG", "in 'q', got byte 0xFF")
    failed(over, "INVALID_ARG", "got 9 tokens")
    assert model.calls() == [{"d": [2, 7], "t": [2, 7]}]


def test_windows_overlap_and_their_offsets_reach_the_output_hook(local, tokenizer):
    body = f"""
    windows = tb.decode.tokens("{tokenizer}", after="q", max_length=7, stride=1, offsets=True)
    inputs = {{"d": tb.Input(decode=windows)}}
    def predict(self, batch): return {{"first": batch["d"][:, 1]}}
    def fan_in(self, results):
        assert (results["first"] == 3).all()
        notes = [each["d"] for each in results.context]
        texts = ["".join(n["text"][a:b] for a, b in n["offsets"] if a >= 0) for n in notes]
        return {{"y": ["|".join(texts[part]) for part in results.rows]}}
    """
    model = local("q BYTES [1]; d BYTES [1]", "y BYTES [1]", body)
    good, crowded = model.execute(
        [{"q": ["a", "a"], "d": ["é  b c d e f", "g"]}, {"q": "a b c", "d": "a b c"}]
    )
    assert [each.decode() for each in good["y"].ravel()] == ["ébc|cde|ef", "g"]
    failed(crowded, "INVALID_ARG", "got 6 tokens beside this text, in 'q'", "expected at most 5")


def test_a_long_question_leaves_the_windows_few_and_the_text_whole(tokenizer):
    decode = tb.decode.tokens(tokenizer, after="q", max_length=384, stride=128, offsets=True)
    for words in (1, 190, 252):
        (windows,) = decode([(b"a " * words, b"b " * 2000)])
        starts = np.concatenate([each.note["offsets"][:, 0] for each in windows])
        assert set(starts) == {-1, *range(0, 4000, 2)}
        assert len(windows) <= 32


def test_a_text_is_cut_at_the_side_that_is_asked_for_or_the_tokenizer_s(tokenizer):
    from transformers import PreTrainedTokenizerFast

    def kept(given, truncate):
        return tb.decode.tokens(given, max_length=3, truncate=truncate)([b"a b c"])[0][1]

    left = PreTrainedTokenizerFast(tokenizer_file=str(tokenizer), truncation_side="left")
    left.save_pretrained(folder := tokenizer.parent / "left")
    assert [kept(tokenizer, True), kept(left, "right")] == [3, 3]
    assert [kept(tokenizer, "left"), kept(left, True), kept(folder, True)] == [5, 5, 5]
    with pytest.raises(ValueError, match="truncate is 'start'"):
        kept(tokenizer, "start")
