"""whisper-tiny on real speech, against its own `generate()`."""

import copy
import io
import json

import numpy as np
import pytest
import soundfile
import transformers
from generators import text_of
from harness import ROOT, model_files, write_model

from tritonbatch.testing import LocalModel

NAME, RATE = "openai/whisper-tiny", 16000
SPEECH = soundfile.read(ROOT / "tests" / "data" / "speech.flac", dtype="float32")[0]
SOURCE = f"""
import transformers, tritonbatch as tb

class TritonPythonModel(tb.Generator):
    def load(self):
        self.net = transformers.WhisperForConditionalGeneration.from_pretrained("{NAME}")
        self.tokenizer = transformers.WhisperProcessor.from_pretrained("{NAME}")
"""


def as_file(sound):
    file = io.BytesIO()
    soundfile.write(file, sound, RATE, "FLOAT", format="WAV")
    return file.getvalue()


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    inputs = "audio BYTES [1]; sampling_parameters BYTES [1]"
    config = model_files(inputs, "text_output BYTES [1]", "", arrays="torch")[0]
    with LocalModel(write_model(tmp_path_factory.mktemp("whisper") / "m", config, SOURCE)) as model:
        yield transformers.WhisperForConditionalGeneration.from_pretrained(NAME), model


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("stated", "sent"),
    [
        ({}, {}),
        ({"forced_decoder_ids": [[1, 50265], [2, 50359], [3, 50363]]}, {}),
        ({"return_timestamps": True}, {}),
        ({"language": "french", "task": "translate"}, {}),
        ({}, {"language": "German"}),
        ({}, {"num_beams": 3, "language": "en"}),
    ],
    ids=str,
)
def test_the_prompt_is_that_of_generate(whisper, monkeypatch, stated, sent):
    net, model = whisper
    # One loaded model serves every case, so its config is changed in place.
    for owner, name in ((net, "generation_config"), (model.model._jobs, "config")):
        monkeypatch.setattr(owner, name, copy.copy(getattr(owner, name)))
        vars(getattr(owner, name)).update(stated)
    processor = model.model.tokenizer
    features = processor(SPEECH, sampling_rate=RATE, return_tensors="pt").input_features
    tokens = net.generate(features, max_new_tokens=40, **sent)[0]
    request = {
        "audio": as_file(SPEECH),
        "sampling_parameters": json.dumps(sent | {"max_tokens": 40}),
    }
    assert text_of(model.infer(request)) == processor.decode(tokens, skip_special_tokens=True) != ""


@pytest.fixture(scope="module")
def transcribe():
    with LocalModel(ROOT / "model_repository" / "transcribe") as model:
        yield lambda sound: model.infer({"audio": as_file(sound)})["text"].item().decode()


def test_noise_gives_no_loop(transcribe):
    random, time = np.random.default_rng(0), np.arange(6 * RATE) / RATE
    white = random.normal(size=len(time))
    for noise in (white / 10, np.cumsum(white) / 500, white * np.sin(9 * time) ** 8 / 3):
        words = transcribe(noise.astype(np.float32)).split()
        assert len(words) <= 2 * len(set(words))


@pytest.mark.parametrize("gain", [1e-2, 1e-3])
def test_quiet_speech_is_not_taken_for_silence(transcribe, gain):
    assert "good morning" in transcribe(SPEECH * gain).lower()
