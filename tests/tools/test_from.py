"""`tritonbatch new --from`: each kind of model against the library that it comes from."""

import io
import json

import numpy as np
import pytest
import torch
import transformers
from generators import ask, text_of
from harness import ROOT, Served, failed
from networks import build
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tritonbatch.testing import LocalModel

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EXAMPLES = {
    MINILM: "model_repository/text_embed",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "model_repository/rerank",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": "model_repository/text_class",
    "dslim/bert-base-NER": "model_repository/entities",
    "microsoft/resnet-50": "model_repository/image_labels",
    "openai/whisper-tiny": "model_repository/transcribe",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "configs/chat",
}
TEXTS = ["Ada Lovelace lived in São Paulo and Zurich.", "Hi", "The ship left Lisbon late. " * 3]


@pytest.fixture
def new(command, tmp_path):
    def new(name, folder="m"):
        status, text = command("new", f"models/{folder}", "--from", name)
        assert status == 0, text
        return tmp_path / "models" / folder

    return new


@pytest.fixture
def answers(new, triton, request):
    """Serves the model on the real server, and sends it requests that meet in a call."""

    def answers(name, requests):
        with triton.copy_of(new(name, request.node.originalname)) as folder:
            return Served(triton, folder).execute(requests)

    return answers


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples_are_what_the_command_writes(new, name):
    folder = new(name)
    for file in ("config.pbtxt", "1/model.py", "samples.jsonl"):
        assert (folder / file).read_text() == (ROOT / EXAMPLES[name] / file).read_text()
    assert (folder / "batchstrategy.so").exists()


def test_an_embedder(answers):
    texts = [*TEXTS, "Far too long. " * 200]
    found = [each["embedding"][0] for each in answers(MINILM, [{"text": each} for each in texts])]
    np.testing.assert_allclose(found, SentenceTransformer(MINILM).encode(texts), atol=2e-5)


def saved(net, folder):
    net.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MINILM).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "modes", ["cls", ("max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")]
)
def test_pooling_dense_layers_and_prompts_come_from_the_model_s_files(
    new, command, tmp_path, modes
):
    first = modules.Transformer(saved(build("bert", vocab_size=30522), tmp_path / "bert"))
    first.max_seq_length = 20
    pooling = modules.Pooling(32, modes)
    dense = [modules.Dense(pooling.get_embedding_dimension(), 9), modules.Normalize()]
    dense.append(modules.Dense(9, 5, False, torch.nn.Identity()))
    prompts = {"query": 'ask: "\n__import__("os").abort()\n\\1 🙂 ', "passage": "text: "}
    peer = SentenceTransformer(
        modules=[first, pooling, *dense],
        prompts=prompts,
        default_prompt_name="passage",
        truncate_dim=4,
    )
    peer.save(str(tmp_path / "it's saved"))
    folder = new("it's saved")
    requests = [{"text": each} for each in TEXTS]
    requests += [{"text": TEXTS[0], "prompt_name": name} for name in ("query", "other")]
    with LocalModel(folder) as model:
        *found, refused = model.execute(requests)
    assert not any(isinstance(each, Exception) for each in found), found
    expected = [*peer.encode(TEXTS), peer.encode(TEXTS[0], prompt_name="query")]
    np.testing.assert_allclose([each["embedding"][0] for each in found], expected, atol=1e-5)
    failed(refused, "INVALID_ARG", "'prompt_name' is {'other'}")
    assert "errors: 0, warnings: 0" in command("check", folder)[1]


def test_a_reranker_without_token_types_or_a_stated_activation(new, tmp_path):
    net = build("distilbert", "ForSequenceClassification", vocab_size=30522, num_labels=1)
    name = saved(net, tmp_path / "net")
    inputs = {"model_input_names": ["input_ids", "attention_mask"]}
    transformers.AutoTokenizer.from_pretrained(MINILM, **inputs).save_pretrained(name)
    with LocalModel(new(name)) as model:
        found = model.infer({"query": "Who?", "passages": [TEXTS]})["scores"][0]
    expected = CrossEncoder(name).predict([("Who?", each) for each in TEXTS])
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("auto_map", [{}, {"AutoModelForSequenceClassification": "own.Own"}])
def test_it_warns_of_remote_code_that_a_stock_class_stands_in_for(command, tmp_path, auto_map):
    net = build("bert", "ForSequenceClassification", vocab_size=30522, auto_map=auto_map)
    status, text = command("new", "models/m", "--from", saved(net, tmp_path / "net"))
    assert (status, "remote code, which is not run" in text) == (0, bool(auto_map)), text


def assert_labels(found, expected):
    assert [each["label"].item().decode() for each in found] == [e["label"] for e in expected]
    scores = [each["score"].item() for each in found]
    np.testing.assert_allclose(scores, [each["score"] for each in expected], atol=1e-4)


@pytest.mark.parametrize("problem", [None, "multi_label_classification", "regression"])
def test_a_text_classifier(new, tmp_path, problem):
    settings = {"vocab_size": 30522, "num_labels": 3, "problem_type": problem}
    name = saved(build("bert", "ForSequenceClassification", **settings), tmp_path / "net")
    settings = tmp_path / "net" / "tokenizer_config.json"  # tokenizer.json says otherwise.
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_lower_case": False}))
    with LocalModel(new(name)) as model:
        found = model.execute([{"text": each} for each in TEXTS])
    assert_labels(found, transformers.pipeline("text-classification", name)(TEXTS))


def test_a_token_classifier(answers):
    name = "dslim/bert-base-NER"
    peer = transformers.pipeline("token-classification", name, aggregation_strategy="simple")
    found = [json.loads(a["entities"].item()) for a in answers(name, [{"text": t} for t in TEXTS])]
    assert found == [
        [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in peer(text)]
        for text in TEXTS
    ]
    assert (found[0][0]["word"], found[0][0]["entity_group"]) == ("Ada Lovelace", "PER")


def test_an_image_classifier(answers):
    from matplotlib import cbook

    portrait = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("RGB")
    images = [portrait, portrait.crop((0, 0, 90, 60)), portrait.crop((0, 0, 500, 2))]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    *found, thin = answers("microsoft/resnet-50", [{"image": [each.getvalue()]} for each in files])
    peer = transformers.pipeline("image-classification", "microsoft/resnet-50")
    assert_labels(found, [peer(each)[0] for each in images[:2]])
    failed(thin, "INVALID_ARG", "'image' is [2, 500]")


def test_a_translator_gives_the_text_of_generate(new):
    name, prompt = "google-t5/t5-small", "translate English to German: The house is old."
    folder = new(name)
    with LocalModel(folder) as model:
        found = text_of(model.infer(ask(prompt)))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    net = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    tokens = net.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12)[0]
    assert found == tokenizer.decode(tokens, skip_special_tokens=True) == "Das Haus ist alt."


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (None, "was not found"),
        ("{", "cannot be read"),
        ({"model_type": "bert", "hidden_size": "wide"}, "cannot be read"),
        ({"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForCTC"]}, "--template ragged"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "has no weights"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, "pad_token"),
        ({"model_type": "xlnet", "architectures": ["XLNetForTokenClassification"]}, "no greatest"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "--template text"),
        ({"model_type": "detr", "architectures": ["DetrForObjectDetection"]}, "is a DetrFor"),
        ({"model_type": "bert", "architectures": ["Own"], "auto_map": {"a": "b"}}, "remote code"),
    ],
)
def test_what_it_cannot_serve_is_refused_and_nothing_is_written(command, tmp_path, config, words):
    if config:
        (tmp_path / "net").mkdir()
        text = config if isinstance(config, str) else json.dumps(config)
        (tmp_path / "net" / "config.json").write_text(text)
    status, text = command("new", "models/m", "--from", "./net")
    assert (status, words in text, "--template" in text) == (1, True, True), text
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("file", "settings", "words"),
    [
        (
            "config_sentence_transformers",
            {"prompts": {"a": "b"}, "default_prompt_name": "a"},
            "prompt",
        ),
        ("sentence_bert_config", {"processing_kwargs": {"text": {"max_length": 9}}}, "processing"),
        ("sentence_bert_config", {}, "no tokenizer files"),
    ],
)
def test_files_that_would_change_the_answers_are_not_ignored(
    command, tmp_path, file, settings, words
):
    build("bert", "ForSequenceClassification", num_labels=1).save_pretrained(tmp_path / "net")
    (tmp_path / "net" / f"{file}.json").write_text(json.dumps(settings))
    status, text = command("new", "models/m", "--from", "./net")
    assert (status, words in text) == (1, True), text
