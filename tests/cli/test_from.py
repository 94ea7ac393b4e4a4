"""`tritonbatch new --from`: each kind of model against the library that it comes from."""

import base64
import importlib.util
import io
import json
import re
import shutil

import numpy as np
import peft
import pytest
import torch
import transformers
from generators import ask, text_of
from harness import ROOT, Served, failed
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from small_networks import build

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
    "distilbert/distilbert-base-cased-distilled-squad": "model_repository/answer",
}
CROSSING = {"vocab_size": 30522, "is_decoder": True, "add_cross_attention": True}
TEXTS = ["Ada Lovelace lived in São Paulo and Zurich.", "Hi", "The ship left Lisbon late. " * 3]


@pytest.fixture
def new(command, tmp_path):
    def new(name, folder="m", *flags):
        status, text = command("new", f"models/{folder}", "--from", name, *flags)
        assert (status, "is served for the task" in text) == (0, True), text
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
        unpinned = re.sub(r"REVISION = .*", 'REVISION = "main"', (folder / file).read_text())
        assert unpinned == (ROOT / EXAMPLES[name] / file).read_text()
    code = (folder / "1/model.py").read_text()
    assert re.search(r'(?m)^REVISION = "[0-9a-f]{40}"$', code)
    assert code.count("NAME,") == code.count("revision=REVISION")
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


@pytest.fixture
def refusal(command, tmp_path):
    def refusal(name, *flags):
        status, text = command("new", "models/refused", "--from", name, *flags)
        assert (status, (tmp_path / "models/refused").exists()) == (1, False), text
        return text

    return refusal


def change(path, **settings):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | settings))


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_remote_code_is_refused_even_if_transformers_has_its_class(refusal, tmp_path, file):
    name = saved(build("bert", "ForSequenceClassification"), tmp_path / "net")
    change(tmp_path / "net" / file, auto_map={"AutoModel": "own.BertForSequenceClassification"})
    assert "remote code" in refusal(name)


@pytest.mark.parametrize(
    "head", ["ForSequenceClassification", "ForTokenClassification", "ForCausalLM"]
)
def test_weights_that_would_be_random_are_refused(refusal, tmp_path, head):
    name = saved(build("bert", head), tmp_path / "net")
    change(tmp_path / "net/config.json", num_hidden_layers=3)
    assert re.search(r"lacks 16 of the weights .* bert\.encoder\.layer\.2\.", refusal(name))


@pytest.mark.parametrize(
    ("folder", "card", "labels", "meant"),
    [
        ("Qwen3-Reranker-0.6B", None, None, "text-ranking"),
        ("net", "text-ranking", None, "text-ranking"),
        ("net", None, ["contradiction", "neutral", "ENTAILMENT"], "zero-shot-classification"),
    ],
)
def test_a_doubtful_kind_asks_for_the_task(new, refusal, tmp_path, folder, card, labels, meant):
    net, task = build("llama", "ForCausalLM"), "text-generation"
    if labels:
        net = build("bert", "ForSequenceClassification", id2label=dict(enumerate(labels)))
        task = "text-classification"
    name = saved(net, tmp_path / folder)
    if card:
        (tmp_path / folder / "README.md").write_text(f"---\npipeline_tag: {card}\n---\n")
    assert re.search(f"meant for {meant}.* --task {task}", refusal(name))
    if not labels:
        assert re.search(f"served for {task}.*, not for {meant}", refusal(name, "--task", meant))
    assert new(name, "m", "--task", task).is_dir()


def test_the_task_chooses_between_ranking_and_scoring_one_text(new, refusal, tmp_path):
    settings = {"vocab_size": 30522, "num_labels": 1, "problem_type": "regression"}
    name = saved(build("bert", "ForSequenceClassification", **settings), tmp_path / "net")
    assert "add --task text-ranking or --task text-classification or" in refusal(name)
    assert "passages" in (new(name, "a", "--task=text-ranking") / "config.pbtxt").read_text()
    with LocalModel(new(name, "b", "--task=text-classification")) as model:
        found = model.execute([{"text": each} for each in TEXTS])
    assert_labels(found, transformers.pipeline("text-classification", name)(TEXTS))


def embedder(tmp_path, net, **settings):
    """A folder as early releases of sentence-transformers saved it."""
    first = modules.Transformer(saved(net, tmp_path / "network"))
    SentenceTransformer(modules=[first, modules.Pooling(32)]).save(str(folder := tmp_path / "net"))
    (folder / "sentence_bert_config.json").unlink()
    change(folder / "sentence_roberta_config.json", **settings)
    return str(folder)


def test_settings_in_a_file_named_after_another_family_are_followed(new, tmp_path):
    name = embedder(tmp_path, build("bert", vocab_size=30522), max_seq_length=6)
    with LocalModel(new(name)) as model:
        found = model.infer({"text": TEXTS})["embedding"]
    np.testing.assert_allclose(found, SentenceTransformer(name).encode(TEXTS), atol=1e-5)


@pytest.mark.parametrize(("kind", "most"), [("roberta", 18), ("bert", 20)])
def test_an_embedder_s_length_is_cut_to_its_positions(new, tmp_path, kind, most):
    net = build(kind, vocab_size=30522, max_position_embeddings=20)
    peer = SentenceTransformer(name := embedder(tmp_path, net, max_seq_length=30))
    peer.max_seq_length = most
    with LocalModel(new(name)) as model:
        found = model.infer({"text": "long " * 40})["embedding"]
    np.testing.assert_allclose(found, peer.encode(["long " * 40]), atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tokenizer_args": {"do_lower_case": False}}, "has tokenizer_args"),
        ({"config_args": {"num_hidden_layers": 1}}, "has config_args"),
        ({"modality_config": {"text": {}, "message": {}}}, "chat template"),
    ],
)
def test_an_embedder_s_other_settings_are_refused(refusal, tmp_path, settings, words):
    assert words in refusal(embedder(tmp_path, build("bert"), **settings))


def test_a_reranker_with_a_chat_template_is_refused(refusal, tmp_path):
    name = saved(build("bert", "ForSequenceClassification", num_labels=1), tmp_path / "net")
    (tmp_path / "net/chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "chat template" in refusal(name)


@pytest.mark.parametrize("prefixes", ["BIES", "BILU"])
def test_other_schemes_of_labels_give_pipeline_s_entities(new, tmp_path, prefixes):
    labels = ["O", *(f"{prefix}-{tag}" for prefix in prefixes for tag in ("PER", "WORK-OF-ART"))]
    settings = {"vocab_size": 30522, "id2label": dict(enumerate(labels))}
    name = saved(build("bert", "ForTokenClassification", **settings), tmp_path / "net")
    peer = transformers.pipeline("token-classification", name, aggregation_strategy="simple")
    texts = [*TEXTS, "A \N{SNOWMAN WITHOUT SNOW} in Zurich"]
    with LocalModel(new(name)) as model:
        found = [json.loads(each) for each in model.infer({"text": texts})["entities"].ravel()]
    assert found == [
        [each | {"score": pytest.approx(each["score"], abs=1e-4)} for each in peer(text)]
        for text in texts
    ]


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
    clear = portrait.copy()
    clear.putalpha(30)
    images = [portrait, clear, portrait.crop((0, 0, 90, 60)), portrait.crop((0, 0, 500, 2))]
    files = [io.BytesIO() for _ in images]
    for image, file in zip(images, files, strict=True):
        image.save(file, "PNG")
    *found, thin = answers("microsoft/resnet-50", [{"image": [each.getvalue()]} for each in files])
    peer = transformers.pipeline("image-classification", "microsoft/resnet-50")
    assert_labels(found, [peer(each)[0] for each in images[:3]])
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
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_embd": "wide"},
            "cannot be read",
        ),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "has no weights"),
        ({"model_type": "gpt2", "architectures": ["GPT2ForSequenceClassification"]}, "pad_token"),
        ({"model_type": "xlnet", "architectures": ["XLNetForTokenClassification"]}, "no greatest"),
        ({"model_type": "wav2vec2", "architectures": ["Wav2Vec2ForXVector"]}, "--template ragged"),
        ({"model_type": "bert", "architectures": ["BertForMultipleChoice"]}, "--task feature-"),
        ({"model_type": "llava", "architectures": ["LlavaForConditionalGeneration"]}, "is a Llava"),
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


def test_an_onnx_export_and_another_kind_of_adapter_are_named_as_such(refusal, tmp_path):
    name = saved(build("bert", "ForSequenceClassification"), folder := tmp_path / "net")
    (folder / "model.safetensors").rename(folder / "model_quantized.onnx")
    assert "is an ONNX export" in refusal(name)
    (folder / "config.json").unlink()
    change(folder / "adapter_config.json", peft_type="P_TUNING", base_model_name_or_path="base")
    assert "is a P_TUNING adapter for 'base'" in refusal(name)


@pytest.mark.skipif(bool(importlib.util.find_spec("timm")), reason="timm is installed")
def test_a_timm_model_names_the_package_that_it_needs(refusal, tmp_path):
    name = saved(build("bert"), tmp_path / "net")
    config = {"architecture": "resnet18", "num_classes": 9, "pretrained_cfg": {}}
    (tmp_path / "net/config.json").write_text(json.dumps(config))
    assert re.search("needs a package that is missing: .*timm", refusal(name))


def adapted(tmp_path, base, kind, auto_class, layers=None, **options):
    """Saves an adapter that changes the answers. Gives its folder and the network with it."""
    net = auto_class.from_pretrained(saved(base, tmp_path / "base"), **options)
    config = peft.LoraConfig(task_type=kind, init_lora_weights=False, target_modules=layers)
    (net := peft.get_peft_model(net, config).eval()).save_pretrained(tmp_path / "adapter")
    return str(tmp_path / "adapter"), net


@pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns of the tied layer.
@pytest.mark.parametrize("layers", [["q_proj"], ["q_proj", "lm_head"]], ids=["plain", "tied"])
def test_an_adapter_for_a_generator_is_copied_in_with_its_base(new, refusal, tmp_path, layers):
    base = build("llama", "ForCausalLM", vocab_size=30522, tie_word_embeddings=True)
    name, net = adapted(tmp_path, base, "CAUSAL_LM", transformers.AutoModelForCausalLM, layers)
    folder = new(name, "m", "--copy-weights").rename(tmp_path / "moved")
    saved(build("llama", "ForCausalLM", num_hidden_layers=1, vocab_size=30522), tmp_path / "base")
    assert "does not fit the LlamaForCausalLM of its base" in refusal(name)
    shutil.rmtree(name)
    with LocalModel(folder) as model:
        found = text_of(model.infer(ask("Hi")))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    ids = tokenizer("Hi", return_tensors="pt").input_ids
    texts = [tokenizer.decode(n.generate(ids, max_new_tokens=12)[0], True) for n in (net, base)]
    assert "hi" + found == texts[0] != texts[1]


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_brings_its_own_head(new, tmp_path, has_config):
    base = build("bert", "ForSequenceClassification" * has_config, vocab_size=30522)
    head = transformers.AutoModelForSequenceClassification
    name, net = adapted(tmp_path, base, "SEQ_CLS", head, num_labels=3, ignore_mismatched_sizes=True)
    if has_config:
        net.config.id2label = dict(enumerate(["bad", "fair", "good"]))
        net.config.save_pretrained(name)
    with LocalModel(new(name)) as model:
        found = model.execute([{"text": each} for each in TEXTS])
    peer = transformers.pipeline("text-classification", net.merge_and_unload(), tokenizer=MINILM)
    assert_labels(found, peer(TEXTS))


def test_the_task_may_name_another_head_whose_weights_are_there(new, refusal, tmp_path):
    name = saved(build("bert", "ForPreTraining"), tmp_path / "net")
    assert "no template for that class" in refusal(name)
    assert "tb.Pipeline" in (new(name, "m", "--task=fill-mask") / "1/model.py").read_text()
    assert "such as classifier.bias" in refusal(name, "--task=token-classification")


def test_a_revision_is_pinned_and_copied_weights_need_no_hub(new, refusal, monkeypatch, tmp_path):
    commit = re.search('REVISION = "(.*)"', (new(MINILM, "a") / "1/model.py").read_text())[1]
    folder = new(MINILM, "b", "--revision", commit, "--copy-weights", "--dtype", "int8")
    assert "--revision" in refusal(folder / "1/weights", "--revision", "main")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    with LocalModel(folder) as model:
        found = model.infer({"text": TEXTS})["embedding"]
    expected = SentenceTransformer(str(folder / "1/weights")).encode(TEXTS)
    assert 0.997 < (found * expected).sum(1).min() < 1 - 1e-6


def test_a_reader_of_images(new, tmp_path):
    towers = build("vit", image_size=32, patch_size=8), build("bert", "ForCausalLM", **CROSSING)
    net = transformers.VisionEncoderDecoderModel(encoder=towers[0], decoder=towers[1]).eval()
    net.generation_config.update(decoder_start_token_id=101, max_new_tokens=6)
    pixels = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    words = transformers.AutoTokenizer.from_pretrained(MINILM)
    for each in (net, processor := transformers.TrOCRProcessor(pixels, words)):
        each.save_pretrained(tmp_path / "net")
    folder = new("net")
    requests = list(map(json.loads, (folder / "samples.jsonl").read_text().splitlines()))
    with LocalModel(folder) as model:
        found = [each["text"].item().decode() for each in model.execute(requests)]
    images = [Image.open(io.BytesIO(base64.b64decode(each["image"]))) for each in requests]
    tokens = net.generate(processor(images, return_tensors="pt").pixel_values)
    assert found == words.batch_decode(tokens, skip_special_tokens=True)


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
    net = build("bert", "ForSequenceClassification", num_labels=1)
    saved(net, tmp_path / "net") if settings else net.save_pretrained(tmp_path / "net")
    (tmp_path / "net" / f"{file}.json").write_text(json.dumps(settings))
    status, text = command("new", "models/m", "--from", "./net")
    assert (status, words in text) == (1, True), text
