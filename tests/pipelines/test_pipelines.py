"""`new --from` for each pipeline task, on mixed inputs, against the pipeline by itself."""

import base64
import io
import json

import numpy as np
import pytest
import soundfile
import torch
import transformers
from harness import Served, failed
from PIL import Image
from small_networks import build

from tritonbatch._pipelines.tasks import TASKS
from tritonbatch.testing import LocalModel

pytestmark = pytest.mark.filterwarnings("ignore")

RANDOM = np.random.default_rng(0)
TEXTS = ["Ada lived in [MASK].", "[MASK]", "The [MASK] left Lisbon late, and [MASK] was cold. " * 2]
IMAGES = [
    Image.fromarray(RANDOM.integers(0, 256, (h, w, 3), np.uint8))
    for h, w in [(40, 40), (30, 50), (40, 40)]
]
SOUNDS = [RANDOM.uniform(-0.5, 0.5, count).astype("f") for count in (8000, 40000, 8000)]
INPUTS = {"text": TEXTS, "image": IMAGES, "audio": SOUNDS}
LABELS = [{"candidate_labels": ["a ship", "tea"]}, {"candidate_labels": ["cold"]}]
LABELS.append(LABELS[0] | {"hypothesis_template": "It is {}."})
WORDS = {"vocab_size": 30522}
LAYERS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LAYERS |= {"intermediate_size": 48}
PATCHES = {"image_size": 32, "patch_size": 8}
WAVES = {"conv_dim": (16,) * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 2}
BACKBONE = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
DETECTOR = {"backbone_config": BACKBONE, "decoder_layers": 1, "decoder_attention_heads": 4}
DETECTOR |= {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "num_queries": 5, "init_std": 0.3}


def words():
    return [transformers.AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")]


def pixels(kind="ViT", **size):
    return [
        getattr(transformers, f"{kind}ImageProcessorPil")(size=size or {"height": 32, "width": 32})
    ]


def samples():
    return [transformers.Wav2Vec2FeatureExtractor()]


def letters(folder):
    vocabulary = ["<s>", "<pad>", "</s>", "<unk>", "|", *"abcdefg"]
    (path := folder / "letters.json").write_text(
        json.dumps({v: n for n, v in enumerate(vocabulary)})
    )
    return [transformers.Wav2Vec2CTCTokenizer(path)]


def two_towers(kind):
    torch.manual_seed(0)
    towers = {
        "text_config": LAYERS | WORDS | {"eos_token_id": 102},
        "vision_config": LAYERS | PATCHES,
    }
    return transformers.AutoConfig.for_model(kind, **towers, projection_dim=32)


NLI = {"id2label": dict(enumerate(["contradiction", "neutral", "entailment"]))}
NLI["label2id"] = {name: number for number, name in NLI["id2label"].items()}
# For each task: its network, what prepares its inputs, and the arguments of three requests.
CASES = {
    "fill-mask": (
        lambda: build("bert", "ForMaskedLM", **WORDS),
        lambda _: words(),
        [{}, {"top_k": 2}, {"targets": ["ship", "tea"]}],
    ),
    "feature-extraction": (lambda: build("bert", **WORDS), lambda _: words(), [{}] * 3),
    "zero-shot-classification": (
        lambda: build("bert", "ForSequenceClassification", **WORDS, **NLI),
        lambda _: words(),
        [LABELS[0] | {"multi_label": True}, {"candidate_labels": "a, b, c"}, LABELS[2]],
    ),
    "image-feature-extraction": (
        lambda: build("dinov2", **PATCHES),
        lambda _: pixels(),
        [{}, {"pool": True}, {}],
    ),
    "object-detection": (
        lambda: build("detr", "ForObjectDetection", **DETECTOR),
        lambda _: pixels("Detr", shortest_edge=32, longest_edge=64),
        [{"threshold": 0}, {"threshold": 0.1}, {}],
    ),
    "image-segmentation": (
        lambda: transformers.SegformerForSemanticSegmentation(
            transformers.SegformerConfig(hidden_sizes=[8, 8, 10, 8], depths=[1] * 4)
        ),
        lambda _: pixels("Segformer"),
        [{}] * 3,
    ),
    "depth-estimation": (
        lambda: transformers.GLPNForDepthEstimation(
            transformers.GLPNConfig(hidden_sizes=[8, 8, 10, 8], depths=[1] * 4)
        ),
        lambda _: pixels("DPT", height=32, width=32),
        [{}] * 3,
    ),
    "zero-shot-image-classification": (
        lambda: transformers.CLIPModel(two_towers("clip")),
        lambda _: words() + pixels(),
        [LABELS[0], LABELS[1], LABELS[0]],
    ),
    "zero-shot-object-detection": (
        lambda: transformers.OwlViTForObjectDetection(two_towers("owlvit")),
        lambda _: words() + pixels("OwlViT"),
        [each | {"threshold": 0, "top_k": 3} for each in (LABELS[0], LABELS[1], LABELS[0])],
    ),
    "audio-classification": (
        lambda: build("wav2vec2", "ForAudioClassification", **WAVES),
        lambda _: samples(),
        [{}, {"top_k": 1}, {"function_to_apply": "none"}],
    ),
    "automatic-speech-recognition": (
        lambda: build("wav2vec2", "ForCTC", vocab_size=12, **WAVES),
        lambda folder: samples() + letters(folder),
        [{}, {"chunk_length_s": 1, "return_timestamps": "word"}, {"return_timestamps": "char"}],
    ),
}


def as_file(value):
    file = io.BytesIO()
    if isinstance(value, Image.Image):
        value.save(file, "PNG")
    elif isinstance(value, np.ndarray):
        soundfile.write(file, value, 16000, "FLOAT", format="WAV")
    return file.getvalue() or value


def request(value, arguments=None):
    return {"input": [as_file(value)]} | ({"arguments": json.dumps(arguments)} if arguments else {})


def assert_same(found, expected):
    if isinstance(expected, Image.Image):
        file = io.BytesIO(base64.b64decode(found.removeprefix("data:image/png;base64,")))
        np.testing.assert_allclose(np.array(Image.open(file)), np.array(expected), atol=1)
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for name, each in expected.items():
            assert_same(found[name], each)
    elif isinstance(expected, list | tuple):
        for one, other in zip(found, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, str | None):
        assert found == expected
    else:
        np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-3)


@pytest.fixture
def written(command, tmp_path):
    """Gives the model's folder, and the pipeline that it is to equal."""

    def write(task):
        make, preparers, _ = CASES[task]
        torch.manual_seed(0)
        for each in (make(), *preparers(tmp_path)):
            each.save_pretrained(tmp_path / "net")
        flags = ["--task", task] * (task == "zero-shot-classification")
        status, text = command("new", f"models/{task}", "--from", "net", *flags)
        assert (status, f"served for the task {task}\n" in text) == (0, True), text
        return tmp_path / "models" / task, transformers.pipeline(task, str(tmp_path / "net"))

    return write


def assert_answers_of(pipeline, model):
    pairs = list(zip(INPUTS[TASKS[pipeline.task].takes], CASES[pipeline.task][2], strict=True)) * 2
    answers = model.execute([request(*each) for each in pairs])
    for answer, (value, arguments) in zip(answers, pairs, strict=True):
        assert not isinstance(answer, Exception), answer
        assert_same(json.loads(answer["result"].item()), pipeline(value, **arguments))


@pytest.mark.parametrize("task", CASES)
def test_the_answers_are_the_pipeline_s(written, caplog, task):
    folder, pipeline = written(task)
    with LocalModel(folder) as model:
        assert_answers_of(pipeline, model)
        stats = model.model._tritonbatch.engine.stats
        assert (stats.calls < stats.rows) == TASKS[task].is_batched
        for line in (folder / "samples.jsonl").read_text().splitlines():
            assert json.loads(model.infer(json.loads(line))["result"].item()) is not None
    assert "differ from those alone" not in caplog.text
    # The pipeline hands on what it does not know, so each argument must come back sorted.
    for name in TASKS[task].arguments.keys() - {"candidate_labels", "targets", "return_timestamps"}:
        value = "sigmoid" if name == "function_to_apply" else 1
        assert any(name in each for each in pipeline._sanitize_parameters(**{name: value})), name


def test_on_the_real_server_bad_input_is_named_and_fails_alone(written, triton, command):
    folder, pipeline = written("zero-shot-classification")
    cases = [
        (request("Hi"), "has no 'candidate_labels'"),
        (request("Hi", LABELS[0] | {"batch_size": 2}), "'arguments' has 'batch_size', expected"),
        (request("Hi", LABELS[0] | {"multi_label": 1}), "'multi_label' is 1"),
        (request("Hi", LABELS[0] | {"hypothesis_template": "{0.__class__}"}), "no other braces"),
        (request("Hi", [1]), "expected an object"),
        (request("", LABELS[0]), "the pipeline refused"),
        (request("a" * 2000, {"candidate_labels": ["a"] * 1000}), "at most 1048"),
        ({"input": "Hi", "arguments": "{"}, "expected JSON"),
    ]
    with triton.copy_of(folder) as copy:
        model = Served(triton, copy)
        assert_answers_of(pipeline, model)
        *errors, good = model.execute([*(each for each, _ in cases), request("Hi", LABELS[0])])
    for error, (_, words) in zip(errors, cases, strict=True):
        failed(error, "INVALID_ARG", words)
    assert_same(json.loads(good["result"].item()), pipeline("Hi", **LABELS[0]))
    assert "errors: 0, warnings: 0" in command("check", folder)[1]


@pytest.mark.parametrize("task", ["image-feature-extraction", "audio-classification"])
def test_an_input_is_never_taken_for_a_path(written, tmp_path, task):
    (path := tmp_path / "file").write_bytes(as_file(INPUTS[TASKS[task].takes][0]))
    odd = Image.new("RGB", (500, 2)) if "image" in task else np.zeros(10, "f")
    with LocalModel(written(task)[0]) as model:
        for error in model.execute([request(each) for each in (str(path), path.as_uri(), odd)]):
            failed(error, "INVALID_ARG", "input 'input'")


def test_a_text_with_no_mask_or_with_too_many_tokens(written):
    with LocalModel(written("fill-mask")[0]) as model:
        requests = [request("Hi"), request("[MASK] " * 600), request("[MASK]", {"top_k": 99999})]
        plain, long, greedy = model.execute(requests)
    failed(greedy, "INVALID_ARG", "refused 'arguments'")
    failed(plain, "INVALID_ARG", "No mask_token")
    failed(long, "INVALID_ARG", "makes 602 tokens, expected 1 to 512")
