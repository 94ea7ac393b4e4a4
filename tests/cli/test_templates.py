"""`tritonbatch new`, and every template and example on the real server."""

import io
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from harness import GATHER, ROOT, Served, failed
from PIL import Image

from tritonbatch.client import InferenceError
from tritonbatch.testing._samples import generate

TEMPLATES = sorted(each.parent.name for each in ROOT.glob("configs/*/config.pbtxt"))


def load(triton, folder):
    """Copies a model to the server, on the CPU and with a delay that makes requests meet."""
    directory = shutil.copytree(folder, triton.server.repository / folder.name)
    config = directory / "config.pbtxt"
    text = config.read_text().replace("kind: KIND_GPU", "kind: KIND_CPU")
    config.write_text(text.replace("dynamic_batching {", f"dynamic_batching {{ {GATHER}"))
    triton.control.load_model(folder.name)
    return Served(triton, directory)


def equal_alone(model, requests):
    together = model.execute(requests)
    for request, answer in zip(requests, together, strict=True):
        for name, alone in model.infer(request).items():
            if alone.dtype == object:
                assert answer[name].tolist() == alone.tolist()
            else:
                np.testing.assert_allclose(answer[name], alone, atol=2e-5)
    statistics = model.triton.control.get_inference_statistics(model.name).model_stats[0]
    assert statistics.execution_count < 2 * len(requests) or model.client._config.ensemble
    return together


@pytest.mark.parametrize("template", TEMPLATES)
def test_every_template_passes_check_and_serves_as_it_is(command, triton, tmp_path, template):
    name = f"my-{template}"
    assert command("new", f"models/{name}", "--template", template)[0] == 0
    status, text = command("check", f"models/{name}")
    warnings = int(template == "gpu")  # that it was checked on the CPU
    assert (status, f"\nerrors: 0, warnings: {warnings}\n" in text) == (0, True), text
    with_levels = {"priority": [name], "chat": [name]}
    with_levels["ensemble"] = [f"{name}_encode", f"{name}_score"]
    placed = sorted(each.parent.name for each in tmp_path.rglob("batchstrategy.so"))
    assert placed == with_levels.get(template, [])
    models = [load(triton, each) for each in sorted((tmp_path / "models").iterdir(), reverse=True)]
    assert models[-1].name == name
    client = models[-1].client
    if template == "stream":
        assert [each["value"].item() for each in client.stream({"start": 3})] == [3, 2, 1]
    elif template == "chat":
        chat = [{"role": "user", "content": "What is the capital of France?"}]
        (answer,) = client.stream({"messages": [json.dumps(chat)]})
        assert answer["text_output"].item().startswith(b"The capital of France is Paris.")
    elif template == "sequence":
        with client.sequence() as sequence:
            assert [sequence.infer({"chunk": [1, 2]})["total"].item() for _ in "ab"] == [3, 6]
    else:
        equal_alone(models[-1], generate(client._config, [3, 9, 5]))
    for model in reversed(models):
        triton.control.unload_model(model.name)


def test_new_overwrites_nothing(command, tmp_path):
    mine = tmp_path / "m" / "1" / "model.py"
    mine.parent.mkdir(parents=True)
    mine.write_text("mine")
    status, text = command("new", "m")
    assert (status, "exists already" in text) == (1, True)
    assert [each.read_text() for each in tmp_path.rglob("*.*")] == ["mine"]
    assert command("new", "n", "--template", "absent")[0] == 2
    assert command("new", 'a"b')[0] == 1


@pytest.fixture
def example(triton):
    names = []
    yield lambda name: names.append(name) or load(triton, ROOT / "model_repository" / name)
    for name in names:
        triton.control.unload_model(name)


TEXTS = ["Ada Lovelace lived in London.", "Hi", "The ship left Lisbon at dawn, " * 6, "So long"]


def test_the_embed_example_gives_the_embeddings_of_sentence_transformers(example):
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    ids = [{"input_ids": [peer.tokenizer.encode(text)]} for text in TEXTS]
    found = np.concatenate([each["embedding"] for each in equal_alone(example("embed"), ids)])
    np.testing.assert_allclose(found, peer.encode(TEXTS), atol=2e-5)
    assert found[1] @ found[3] > found[1] @ found[2]


def test_jpeg_to_class(example):
    from matplotlib import cbook

    files = [io.BytesIO(), io.BytesIO()]
    portrait = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False))
    portrait.save(files[0], "JPEG")
    portrait.crop((0, 0, 90, 60)).save(files[1], "PNG")
    first, _ = equal_alone(example("image_class"), [{"image": [f.getvalue()]} for f in files])
    assert first["label"].item() in (b"military uniform", b"bow tie, bow-tie, bowtie")


@pytest.mark.parametrize("hub", [True, False])
def test_the_demo(hub, tmp_path, monkeypatch):
    if not hub:
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    make = ["make", "--assume-old=install", "demo", f"VENV={sys.prefix}"]
    ran = subprocess.run(make, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    assert ("uses the small model" in ran.stdout) != hub
    assert ran.stdout.count("  equal") == 8
    assert ran.stdout.split("ran as:")[1].partition("\n")[0].count("[") < 8
    assert "as urgent" in ran.stdout


def test_rerank_gives_the_scores_of_each_pair_alone(example):
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    net = AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = AutoTokenizer.from_pretrained(name)
    lists = [TEXTS * 10, TEXTS[1:2], []]
    query = "Where did Ada live?"
    answers = equal_alone(
        example("rerank"), [{"query": query, "passages": [each]} for each in lists]
    )
    alone = [net(**tokenizer(query, text, return_tensors="pt")).logits.item() for text in TEXTS]
    for answer, expected in zip(answers, (alone * 10, alone[1:2], []), strict=True):
        np.testing.assert_allclose(answer["scores"], [expected], atol=1e-4)


def test_the_answer_is_found_in_a_late_window_of_a_long_document(example):
    from transformers import AutoModelForQuestionAnswering, AutoTokenizer

    name = "distilbert/distilbert-base-cased-distilled-squad"
    question, fact = "Where did Ada Lovelace live?", "Ada Lovelace lived in São Paulo."
    documents = [f"{'The ship left at dawn. ' * 70}{fact}", fact]
    answers = equal_alone(
        example("answer"), [{"question": question, "document": d} for d in documents]
    )
    encoded = AutoTokenizer.from_pretrained(name)(question, fact, return_tensors="pt")
    found = AutoModelForQuestionAnswering.from_pretrained(name)(encoded["input_ids"])
    first, last = (encoded.token_to_chars(int(each.argmax())) for each in found.to_tuple())
    assert [each["answer"].item().decode() for each in answers] == [
        fact[first.start : last.end]
    ] * 2


def test_transcribe_gives_the_text_of_each_window_alone(example):
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    def request(sound, language="en"):
        file = io.BytesIO()
        soundfile.write(file, sound, rate, format="WAV" if sound.ndim > 1 else "FLAC")
        return {"audio": file.getvalue(), "language": language}

    def alone(sound, language="en"):
        features = processor(sound, sampling_rate=rate, return_tensors="pt").input_features
        tokens = net.generate(features, language=language, task="transcribe")[0]
        return processor.decode(tokens, True)

    net = WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    processor = WhisperProcessor.from_pretrained("openai/whisper-tiny")
    speech, rate = soundfile.read(ROOT / "tests" / "data" / "speech.flac", dtype="float32")
    # The speech comes a second time across the 30th second, where a fixed window would end.
    long = np.concatenate([speech, np.zeros(29 * rate - len(speech), np.float32), speech])
    hiss, cut = np.random.default_rng(0).normal(0, 0.002, 30 * rate), int(28.9 * rate)
    *answers, refused = example("transcribe").execute(
        [
            request(long),
            request(np.stack([speech] * 2, 1)),
            {"audio": request(speech)["audio"]},
            request(speech, "de"),
            request(np.zeros(rate)),
            request(hiss),
            request(speech, "xx"),
        ]
    )
    whole = alone(speech).strip()
    expected = [alone(long[:cut]) + alone(long[cut:]), whole, whole, alone(speech, "de"), "", ""]
    assert [each["text"].item().decode() for each in answers] == list(map(str.strip, expected))
    assert expected[0].lower().count("morning") == 2
    failed(refused, "INVALID_ARG", "'language' is 'xx'")


def test_generate_streams_the_greedy_tokens_of_each_prompt_alone(example):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def streamed(prompt, count):
        return list(model.client.stream({"prompt": prompt, "max_tokens": count}))

    model, counts = example("generate"), (9, 3, 6, 12)
    with ThreadPoolExecutor(4) as pool:
        first = pool.map(streamed, TEXTS[:3], counts)
        found = [*first, streamed(TEXTS[3], counts[3])]
    net = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    for steps, text, count in zip(found, TEXTS, counts, strict=True):
        prompt = tokenizer(text, return_tensors="pt")
        alone = net.generate(**prompt, max_new_tokens=count, do_sample=False)[
            0, prompt["input_ids"].shape[1] :
        ]
        assert [step["token"].item() for step in steps] == alone.tolist()
        assert b"".join(step["text"].item() for step in steps).decode() == tokenizer.decode(alone)
    with pytest.raises(InferenceError, match="is empty, expected 1 to 1023 tokens"):
        streamed("", 1)


def test_features_of_chunks_equal_those_of_the_whole_recording(example):
    def features(seed):
        cuts = np.sort(np.random.default_rng(seed).integers(0, 3000, 3 * seed))
        with model.client.sequence() as sequence:
            chunks = (sequence.infer({"samples": chunk}) for chunk in np.split(sound, cuts))
            return np.concatenate([each["features"][0] for each in chunks])

    model, sound = example("stream_features"), np.random.default_rng(0).normal(size=4000)
    with ThreadPoolExecutor(6) as pool:
        whole, *chunked = pool.map(features, range(6))
    frames = np.lib.stride_tricks.sliding_window_view(sound, 400)[::160] * np.hanning(401)[:400]
    bands = np.maximum(1 - np.abs(np.arange(201)[:, None] * 0.4 - np.arange(80)), 0)
    for found in (whole, *chunked):
        np.testing.assert_allclose(
            found, np.log(np.abs(np.fft.rfft(frames)) ** 2 @ bands), atol=1e-2
        )
