import base64
import io
import itertools
import json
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
        b"junk": "expected a recording that FFmpeg reads",
        b"": "got 0 bytes",
        wave[:24] + struct.pack("<I", 1) + wave[28:]: "got 1 Hz",
        saved([0, np.nan], 16000, subtype="FLOAT"): "not numbers",
        saved(tone(16000), 16000, "FLAC")[:2000]: "damaged FLAC",
    }
    for found, words in zip(tb.decode.audio()(list(cases)), cases.values(), strict=True):
        assert isinstance(found, tb.RequestError), words
        assert words in str(found)
    assert tb.decode.audio()([saved([], 8000)])[0].value.shape == (0,)
    monkeypatch.setattr("tritonbatch.decode._recording._UNMEASURED_SAMPLES", 1)
    monkeypatch.setattr("tritonbatch.decode._audio._blocks", lambda pieces: [next(pieces)])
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


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    "processor",
    [
        None,
        processors.BertProcessing((">", 2), ("<", 1)),
        processors.RobertaProcessing((">", 2), ("<", 1)),
        processors.TemplateProcessing(
            single="$A > <:2", pair="$B:1 > $A > <:2", special_tokens=[("<", 1), (">", 2)]
        ),
    ],
)
def test_cut_texts_and_pairs_are_the_tokenizer_s_own(tokenizer, processor, special, side):
    peer = Tokenizer.from_file(str(tokenizer))
    peer.post_processor = processor
    texts = [" ".join(("abcdefgé" * 2)[:length]) for length in range(14)]
    for most, after in itertools.product((9, 10), (None, "q")):
        peer.enable_truncation(most, direction=side)
        settings = {"add_special_tokens": special, "after": after, "types": "t", "offsets": True}
        decode = tb.decode.tokens(peer, max_length=most, truncate=True, **settings)
        for parts in itertools.product(texts, repeat=2 if after else 1):
            expected = peer.encode(*parts, add_special_tokens=special)
            ((found,),) = decode([tuple(map(str.encode, parts)) if after else parts[0].encode()])
            assert found.value.tolist() == expected.ids
            assert found.aligned["t"].tolist() == expected.type_ids
            places = zip(expected.offsets, expected.sequence_ids, strict=True)
            offsets = [[*each] if text == len(parts) - 1 else [-1, -1] for each, text in places]
            assert found.note["offsets"].tolist() == offsets


@pytest.mark.parametrize("query", ["row['q']", "row['q'].decode()"])
def test_a_long_query_is_tokenized_once_for_all_its_passages(local, tokenizer, query):
    body = f"""
    pairs = tb.decode.tokens("{tokenizer}", after="q", max_length=7, truncate=True)
    inputs = {{"p": tb.Input(decode=pairs)}}
    def fan_out(self, row): return {{"q": [{query}] * len(row["ps"]), "p": row["ps"]}}
    def predict(self, batch): return {{"y": batch["p"].sum(1)}}
    def fan_in(self, results): return {{"y": [results["y"][part] for part in results.rows]}}
    """
    model = local("q BYTES [1]; ps BYTES [-1]", "y INT64 [-1]", body)
    encode, sizes = model.model.pairs._encode, []

    def counting(texts, **options):
        sizes.extend(map(len, texts))
        return encode(texts, **options)

    model.model.pairs._encode = counting
    passages = ["b " * 50_000, *["b b"] * 199]
    same(model.infer({"q": "a " * 500_000, "ps": [passages]})["y"], [[1 + 6 + 2 + 8 + 2] * 200])
    assert sum(sizes) == 1_000_000 + sum(map(len, passages))


def test_a_name_gives_the_ids_and_the_pad_id_of_auto_tokenizer(local, tmp_path):
    from transformers import AutoTokenizer, BertTokenizer

    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "A"]
    BertTokenizer({word: n for n, word in enumerate(words)}).save_pretrained(tmp_path / "t")
    settings = tmp_path / "t" / "tokenizer_config.json"  # tokenizer.json still says lower case.
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": False}))
    assert AutoTokenizer.from_pretrained(tmp_path / "t")("A a").input_ids == [1, 6, 5, 2]
    for declared, pad in (("", 3), ("pad=0", 0)):
        body = f"""
        inputs = {{"x": tb.Input(decode=tb.decode.tokens("{tmp_path / "t"}"), {declared})}}
        def predict(self, batch):
            self.seen.append(batch["x"].tolist())
            return {{"y": batch["x"][:, 0]}}
        def load(self): self.seen = []
        """
        model = local("x BYTES [1]", "y INT64 [1]", body)
        model.infer({"x": ["A a", "A"]})
        assert [[1, 6, 2, pad], [1, 6, 5, 2]] in map(sorted, model.model.seen)
