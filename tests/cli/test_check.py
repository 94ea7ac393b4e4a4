import codecs
import functools
import json
import re
import shutil
import signal
import subprocess
import sys

import harness
import pytest
import tritonclient.grpc as grpc
from harness import calls_in, until, write_model

from tritonbatch._cli.tools import environment
from tritonbatch._cli.tools.server import Server
from tritonbatch._spec.config import ModelConfig
from tritonbatch.testing import LocalModel, assert_batched_equals_alone
from tritonbatch.testing._samples import read_samples

# These models run in this process, where torch costs nothing more.
model_files = functools.partial(harness.model_files, arrays="torch")

CONFIG = """# input "x", in a comment
backend: "python"
max_batch_size: 8
input { name: "x" data_type: TYPE_INT64 dims: [-1] allow_ragged_batch: true }
output { name: "y" data_type: TYPE_FP32 dims: [1] }
dynamic_batching { }
instance_group { kind: KIND_CPU }
"""
NO_OP = "class TritonPythonModel:\n    def execute(self, requests): pass\n"
BLOCK = "dynamic_batching { }"

# What is replaced, by what; then the line, part of the fix, and whether Triton refuses to load it.
MISTAKES = [
    (BLOCK, "dynamic_batching { 2,4,8 }", 6, "preferred_batch_size: [2, 4, 8]", True),
    ("max_batch_size", "max_batchsize", 3, "Write: max_batch_size", True),
    ("max_batch_size: 8", "max_batch_size = 8", 3, "key: value", True),
    ("TYPE_INT64", "TYPE_BYTES", 4, "TYPE_STRING", True),
    ("dims: [1]", "shape: [1]", 5, "Write: dims:", True),
    ('"python"', '"Python"', 2, 'backend: "python"', True),
    ("TYPE_INT64", "INT64", 4, "TYPE_INT64", True),
    ("dims: [1]", "dims: []", 5, "dims: [1]", True),
    ("dims: [1]", "dims: [4] reshape { shape: [3] }", 5, "reshape", True),
    ("dims: [1]", "dims: [2, -1] reshape { shape: [-1, 2] }", 5, "reshape", True),
    ("dims: [1]", "dims: [6] reshape { shape: [-2, -3] }", 5, "reshape", True),
    ('"python"', "\u201cpython\u201d", 2, "typographic", True),
    ("# input", "// input", 1, "hash", True),
    ("# input", 'name: "other" # input', 1, "of the folder", True),
    (BLOCK, f"{BLOCK} priority_levels: 2", 6, "Move it into dynamic_batching", True),
    (BLOCK, "dynamic_batching { priority_levels: 2 }", 6, "default_priority_level: 2", True),
    (BLOCK, "dynamic_batching { preferred_batch_size: [9] }", 6, "1 to 8", True),
    (
        BLOCK,
        "dynamic_batching { priority_levels: 2 default_priority_level: 1 preserve_ordering: true }",
        6,
        "preserve_ordering",
        True,
    ),
    (BLOCK, f"{BLOCK} version_policy {{ specific {{ versions: [3] }} }}", 6, "no version 3", True),
    (BLOCK, f"{BLOCK} version_policy {{ latest {{ }} }}", 6, "num_versions: 1", True),
    ("KIND_CPU", "KIND_CPU gpus: [0]", 7, "Remove: gpus", True),
    ("dims: [1]", 'dims: [1] label_filename: "labels.txt"', 5, "no labels.txt", True),
    (BLOCK, "dynamic_batching { default_priority_level: 2 }", 6, "priority_levels: 2", False),
    (" allow_ragged_batch: true", "", 4, "allow_ragged_batch: true", False),
    (BLOCK, "", 3, BLOCK, False),
    (
        BLOCK,
        f'{BLOCK} parameters {{ key: "max_row" value {{ string_value: "4" }} }}',
        6,
        "max_rows",
        False,
    ),
    (
        BLOCK,
        "dynamic_batching { priority_levels: 2 default_priority_level: 2 }",
        6,
        "plugin",
        False,
    ),
]


def triton_loads(triton, name, config):
    directory = write_model(triton.server.repository / name, "", NO_OP)
    (directory / "config.pbtxt").write_bytes(config)
    try:
        triton.control.load_model(name)
    except grpc.InferenceServerException:
        return directory, False
    triton.control.unload_model(name)
    return directory, True


@pytest.mark.parametrize("number", range(len(MISTAKES)))
def test_a_mistake_gets_its_line_and_fix_and_the_server_s_verdict(command, triton, number):
    old, new, line, fix, refused = MISTAKES[number]
    directory, loads = triton_loads(triton, f"mistake{number}", CONFIG.replace(old, new).encode())
    status, text = command("check", directory, "--config-only")
    assert text.startswith(
        f"{'error' if refused else 'warning'}: {directory}/config.pbtxt:{line}: "
    )
    assert fix in text.splitlines()[0]
    assert (status, loads) == (int(refused), not refused)


SAVED = {
    "crlf": CONFIG.replace("\n", "\r\n").encode(),
    "cp1252": f"# café\n{CONFIG}".encode("cp1252"),
    "bom": codecs.BOM_UTF8 + CONFIG.encode(),
    "utf16": CONFIG.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_config_from_windows_is_read_and_judged_as_triton_judges_it(command, triton, form):
    directory, loads = triton_loads(triton, f"saved_{form}", SAVED[form])
    status, text = command("check", directory, "--config-only")
    assert (status == 0, "Triton refuses" not in text) == (loads, loads)
    assert f"errors: {int(not loads)}, warnings: 0" in text


def test_an_ensemble_step_that_loses_priority(command, tmp_path):
    command("new", "models/e", "--template", "ensemble")
    step = tmp_path / "models/e_score/config.pbtxt"
    step.write_text(step.read_text().replace("priority_levels: 3 default_priority_level: 2", ""))
    text = command("check", "models/e", "--config-only")[1]
    assert "config.pbtxt:17: step 'e_score' loses priority" in text


@pytest.mark.parametrize(
    ("declared", "value", "cause"),
    [
        ("pad=1", "x.sum(1)", "wrong pad value. With pad=0"),
        ("mask='m'", "x[:, -1]", 'wrong side. With side="left"'),
        ("mask='m'", "x.mean(1)", "ignored mask"),
        ("", "x.mean(1)", "no mask"),
        ("mask='m'", "embed().mean(1)", "ignored mask"),
        ("pad=-1, mask='m'", "embed()[:, 0]", "With pad=0"),
        ("pad=-1", "embed().mean(1)", "fails on padded rows"),
        ("side='left', mask='m'", "x[:, -1] + x.shape[1]", "position_ids"),
        ("", "[x.sum(1).item()]", "expects a single row"),
        ("", "x[:, 0] - x[:, 0].mean()", "rows affect each other"),
        ("mask='m'", "(x * batch['m']).sum(1) / batch['m'].sum(1)", None),
    ],
)
def test_a_wrong_answer_is_caught_and_its_cause_named(command, tmp_path, declared, value, cause):
    body = f"""
    inputs = {{"x": tb.Input({declared})}}
    def predict(self, batch):
        x = batch["x"].float()
        embed = lambda: torch.embedding(torch.arange(2000.0)[:, None], batch["x"])[..., 0]
        return {{"y": {value}}}
    """
    write_model(tmp_path / "m", *model_files("x INT64 [-1]", "y FP32 [1]", body))
    status, text = command("check", "m")
    assert status == int(cause is not None)
    assert (cause or "answers in a batch equal answers alone") in text
    assert "shared memory" in text


def test_the_user_s_own_faults_are_shown_with_their_place(command, tmp_path):
    write_model(tmp_path / "a", CONFIG, "\nimport no_such_module")
    assert "model.py:2: ModuleNotFoundError" in command("check", "a")[1]
    body = "def predict(self, batch): raise KeyError('mine')"
    write_model(tmp_path / "b", *model_files("x INT64 [-1]", "y FP32 [1]", body))
    status, text = command("check", "b")
    assert (status, "fails even alone" in text, "KeyError: 'mine'" in text) == (1, True, True)
    assert re.search(r"b/1/model.py:\d+: sample", text)
    assert "Name one of its models: a, b" in command("check", ".")[1]
    (tmp_path / "a/1/model.py").write_text("class Mine: pass")
    assert "class TritonPythonModel(tb.Model)" in command("check", "a")[1]
    (tmp_path / "a/1/model.py").rename(tmp_path / "a/model.py")
    assert "there is no model.py" in command("check", "a", "--config-only")[1]
    assert command("check", "absent")[0] == 1


def test_samples_of_one_s_own_and_a_model_without_tritonbatch(tmp_path, command):
    body = """
    def execute(self, requests):
        import triton_python_backend_utils as pb
        rows = [pb.get_input_tensor_by_name(request, "x").as_numpy() for request in requests]
        longest = max(row.shape[1] for row in rows)
        means = [np.float32([[row.sum() / longest]]) for row in rows]
        return [pb.InferenceResponse([pb.Tensor("y", mean)]) for mean in means]
    """
    directory = write_model(
        tmp_path / "m", *model_files("x INT64 [-1]", "y FP32 [1]", body, base="")
    )
    with LocalModel(directory) as model:
        assert_batched_equals_alone(model, [{"x": [1, 2]}, {"x": [3, 4]}])
        with pytest.raises(AssertionError, match=r"sample 1: output 'y' differs by up to 1\.5"):
            assert_batched_equals_alone(model, [{"x": [1, 2]}, {"x": [3]}])
    (tmp_path / "s.jsonl").write_text('{"x": [1, 2]}\n{"x": [3, 4]}\n')
    assert "on 2 samples" in command("check", "m", "--samples", "s.jsonl")[1]
    (tmp_path / "s.jsonl").write_text('{"x": [1, 2]}\n\n{"x": [3.5]}\n')
    assert "s.jsonl:3: input 'x' holds float" in command("check", "m", "--samples", "s.jsonl")[1]


def config_of(data_type, dims):
    tensor = {"name": "x", "data_type": data_type, "dims": dims}
    return ModelConfig.read({"max_batch_size": 8, "input": [tensor]})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        '{"x": [1, 2]}\r\n\r\n{"x": [3]}',
        json.dumps([{"x": [1, 2]}, {"x": [[3]]}], indent=2),
        "[1, 2]\n[3]\n",
        json.dumps({"data": [{"x": {"content": c, "shape": [len(c)]}} for c in ([1, 2], [3])]}),
    ],
)
def test_every_form_of_a_samples_file(tmp_path, text, encoding):
    (tmp_path / "s.json").write_bytes(text.encode(encoding))
    samples = read_samples(tmp_path / "s.json", config_of("TYPE_INT32", [-1]))
    assert [sample["x"].tolist() for sample in samples] == [[[1, 2]], [[3]]]


def test_samples_from_lines_and_from_files(tmp_path):
    (tmp_path / "a.txt").write_bytes("café\r\n\r\nb\r\n".encode("cp1252"))
    (tmp_path / ".DS_Store").touch()
    config = config_of("TYPE_STRING", [1])
    assert [each["x"].item() for each in read_samples(tmp_path / "a.txt", config)] == [
        "café".encode(),
        b"b",
    ]
    assert [each["x"].item() for each in read_samples(tmp_path, config)] == [
        b"caf\xe9\r\n\r\nb\r\n"
    ]


def test_an_unsound_environment_is_reported(monkeypatch):
    monkeypatch.setattr("numpy.__version__", "2.1.0")
    numpy, _, memory = environment.report(config_of("TYPE_STRING", [2**40]), 1)
    assert (numpy[0], "numpy<2" in numpy[1]) == ("error", True)
    assert (memory[0], "--shm-size" in memory[1]) == ("warning", True)


def test_a_check_cannot_pass_because_nothing_shared_a_call(command, tmp_path):
    predict = "def predict(self, batch): return {'y': batch['x'].%s}"
    budget = "options = tb.Options(max_elements=100)\n"
    write_model(
        tmp_path / "a", *model_files("x FP32 [-1]", "y FP32 [1]", budget + predict % "mean(1)")
    )
    assert "no mask" in command("check", "a", "--lengths", "uniform:60,90")[1]
    assert "padding is untested" in command("check", "a", "--lengths", "70")[1]
    rigid = "x FP32 [-1] allow_ragged_batch: false"
    write_model(tmp_path / "b", *model_files(rigid, "y FP32 [1]", predict % "cumsum(0).sum(1)"))
    assert "rows affect each other" in command("check", "b")[1]


def check(command, tmp_path, inputs, outputs, body, *flags, **more):
    shutil.rmtree(tmp_path / "m", ignore_errors=True)
    write_model(tmp_path / "m", *model_files(inputs, outputs, body, **more))
    return command("check", "m", *flags)


@pytest.mark.parametrize(
    ("second", "status"),
    [("-1e9", 1), ("-1e4 + mean", 1), ("-torch.inf", 1), ("20", 1), ("1e3", 0)],
)
def test_a_masked_logit_excuses_no_error_in_the_others(command, tmp_path, second, status):
    body = f"""
    def predict(self, batch):
        mean = batch["x"].mean(1)
        return {{"y": torch.stack([1 + mean / 10, 0 * mean + {second}], 1)}}
    """
    assert check(command, tmp_path, "x FP32 [-1]", "y FP32 [2]", body)[0] == status


@pytest.mark.parametrize(
    ("output", "expression", "status", "words"),
    [
        ("FP32", "x[:, 0] + torch.rand(1)", 0, "warning: output 'y' varies by itself"),
        ("FP32", "x[:, 0].bfloat16().float() * (1 + 2**-8 * (len(x) > 1))", 0, "warnings: 0"),
        ("BYTES", "[''] * len(x)", 0, "warning: every sample gets the same answer"),
        ("BOOL", "x.mean(1) > 5", 1, "happen to get their answers, but the scores of"),
    ],
)
def test_it_judges_answers_as_the_server_does(command, tmp_path, output, expression, status, words):
    body = f"def predict(self, batch):\n    x = batch['x']\n    return {{'y': {expression}}}"
    write_model(
        tmp_path / "m", *model_files("x FP32 [-1]", f"y {output} [1]", body, arrays="torch")
    )
    found, text = command("check", "m")
    assert (found, words in text) == (status, True), text


def test_floats_in_json_text_get_the_tolerance(command, tmp_path):
    body = "def predict(self, b): return {'y': [json.dumps({'k': %s})] * len(b['x'])}"
    for value, flags, status in (
        ("[1, 0.5 + 1e-7 * len(b['x'])]", [], 0),
        ("[1, 0.5 + 1e-3 * len(b['x'])]", [], 1),
        ("[1, 0.5 + 1e-3 * len(b['x'])]", ["--tolerance=0.1"], 0),
        ("[10**7 + len(b['x']), 0.5]", [], 1),
    ):
        found, text = check(command, tmp_path, "x FP32 [1]", "y BYTES [1]", body % value, *flags)
        assert (found, '{"k": [1' in text) == (status, bool(status)), text
    assert command("check", "m", "--tolerance=-1")[0] == 2


def test_samples_that_get_no_answer_do_not_count_as_passed(command, tmp_path):
    body = """
    inputs = {"x": tb.Input(bounds=(0, 9))}
    def predict(self, batch):
        assert batch["x"].shape[1] < 4
        return {"y": batch["x"].sum(1), "z": batch["x"].sum(1) * torch.nan}
    """
    (tmp_path / "s.json").write_text("[[1], [1, 2], [77]]")
    status, text = check(
        command, tmp_path, "x INT64 [-1]", "y FP32 [1]; z FP32 [1]", body, "--samples=s.json"
    )
    assert (status, "on 2 samples" in text, "warning: sample 2 is refused" in text) == (0, 1, 1)
    assert "warning: output 'z' has no finite value" in text
    (tmp_path / "s.json").write_text("[[1], [1, 2], [1, 2, 3, 4]]")
    status, text = command("check", "m", "--samples=s.json")
    assert (status, "sample 2 fails even alone" in text) == (1, True)
    assert command("check", "m", "--lengths=uniform:1,3")[0] == 0  # within the bounds


def test_generated_input_covers_optional_inputs_and_unequal_axes(command, tmp_path):
    body = """
    inputs = {"x": tb.Input(mask="m"), "w": tb.Input(default=0)}
    def predict(self, batch): return {"y": batch["x"].sum(1) + batch["w"].mean(1)}
    """
    status, text = check(
        command, tmp_path, "x FP32 [-1]; w FP32 [-1] optional: true", "y FP32 [1]", body
    )
    assert (status, "with the optional inputs" in text, "input 'w'" in text) == (1, True, True)
    body = """
    inputs = {"a": tb.Input(mask="m")}
    def predict(self, batch):
        width = min(batch["a"].shape[1], batch["b"].shape[1])
        return {"y": (batch["b"][:, :width].exp() * batch["m"][:, :width]).sum(1)}
    """
    status, text = check(command, tmp_path, "a FP32 [-1]; b FP32 [-1]", "y FP32 [1]", body)
    assert (status, "warning: with inputs of different lengths" in text) == (0, True), text
    named = body.replace('"b"', '"a_mask"')  # which a client always sends as long as the input
    text = check(command, tmp_path, "a FP32 [-1]; a_mask FP32 [-1]", "y FP32 [1]", named)[1]
    assert "errors: 0, warnings: 0" in text
    body = """
    inputs = {"x": tb.Input(lengths="n")}
    def predict(self, batch):
        return {"y": [x[:h, :h].exp().sum() for x, (h, w) in zip(batch["x"], batch["n"])]}
    """
    status, text = check(command, tmp_path, "x FP32 [-1, -1]", "y FP32 [1]", body)
    assert (status, "another size on each variable axis" in text) == (1, True), text


def test_a_correct_model_is_not_blamed_for_generated_input(command, tmp_path):
    body = """
    def execute(self, requests):
        import triton_python_backend_utils as pb
        sums = [np.multiply(*(t.as_numpy() for t in r.inputs())).sum(1)[None] for r in requests]
        return [pb.InferenceResponse([pb.Tensor("y", each)]) for each in sums]
    """
    text = check(command, tmp_path, "a FP32 [-1]; b FP32 [-1]", "y FP32 [1]", body, base="")[1]
    assert "errors: 0, warnings: 0" in text
    body = """
    inputs = {"mode": tb.Input(default="sum")}
    def check(self, request):
        if request["x"].shape[1] > 24 or request["mode"].item() != b"sum":
            raise tb.RequestError("no")
    def predict(self, batch): return {"y": batch["x"].sum(1)}
    """
    tensors = ("x FP32 [-1]; mode BYTES [1] optional: true", "y FP32 [1]")
    text = check(command, tmp_path, *tensors, body)[1]
    assert ("errors: 0, warnings: 1" in text, "sample 3 is refused" in text) == (True, True)


def test_an_error_on_short_input_is_not_hidden_by_one_on_long_input(command, tmp_path):
    body = "def predict(self, b): raise KeyError('long' if b['x'].shape[1] > 99 else 'typo')"
    text = check(command, tmp_path, "x FP32 [-1]", "y FP32 [1]", body)[1]
    assert re.search(r"KeyError: 'typo'\s+With much longer input.*KeyError: 'long'", text), text


def test_rows_that_a_hook_makes_are_checked_too(command, tmp_path):
    body = """
    def preprocess(self, rows): return {"ids": [list(text) for text in rows["x"]]}
    def predict(self, batch): return {"y": batch["ids"].float().mean(1)}
    """
    status, text = check(command, tmp_path, "x BYTES [1]", "y FP32 [1]", body)
    assert (status, "no mask" in text, "allow_ragged_batch" in text) == (1, True, False)
    (tmp_path / "s.txt").write_text("ab\ncd")
    assert "padding is untested" in command("check", "m", "--samples=s.txt")[1]


def test_the_versions_that_triton_would_serve_are_checked(command, tmp_path):
    body = "def predict(self, batch): return {'y': batch['x'].%s(1)}"
    config, wrong = model_files("x FP32 [-1]", "y FP32 [1]", body % "mean")
    folder = write_model(tmp_path / "m", config, wrong)
    (folder / "2").mkdir()
    (folder / "2" / "model.py").write_text(wrong.replace(".mean(", ".sum("))
    for policy, versions in (("", "2"), ("specific { versions: 1 }", "1"), ("all { }", "12")):
        (folder / "config.pbtxt").write_text(config + (policy and f"version_policy {{ {policy} }}"))
        status, text = command("check", "m")
        assert (status, re.findall(r"version (.) loads", text)) == ("1" in versions, [*versions])
    (folder / "2" / "model.py").write_text("raise SystemExit(0)")
    assert "2/model.py:1: SystemExit" in command("check", "m")[1]


@pytest.mark.parametrize(
    ("declared", "value", "status"),
    [
        ("", "x.mean(1)", 1),
        ("mask='m'", "x.reshape(-1, 64).mean(1)", 1),
        ("mask='m'", "(x * batch['m']).reshape(-1, 64).sum(1)", 0),
        ("", "x.sum(1)", 0),
    ],
)
def test_padding_to_an_allowed_length_is_checked_too(command, tmp_path, declared, value, status):
    body = f"""
    inputs, options = {{"x": tb.Input({declared})}}, tb.Options(allowed_lengths=[64])
    def predict(self, batch):
        x = batch["x"]
        return {{"y": {value}}}
    """
    found, text = check(command, tmp_path, "x FP32 [-1]", "y FP32 [1]", body)
    assert (found, "allowed_lengths" in text, "warnings: 0" in text) == (status, status, True), text


def test_input_grows_only_so_far_and_the_first_error_comes_at_once(command, tmp_path):
    body = "def predict(self, b):\n  note(b)\n  return {'y': b['x'].unfold(1, %d, 1)[:, 0, 0]}"
    status, text = check(command, tmp_path, "x FP32 [-1]", "y FP32 [1]", body % 10**6)
    assert (status, text.index("note: sample 0 fails") < text.index("error: ")) == (1, True)
    assert [call["x"][1] for call in calls_in(tmp_path / "m")][6:] == [40, 320, 2560]
    assert check(command, tmp_path, "x FP32 [-1]", "y FP32 [1]", body % 400)[0] == 0


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_even_inside_predict(tmp_path, ending):
    body = "def predict(self, batch): note(batch), time.sleep(20)"
    folder = write_model(tmp_path / "m", *model_files("x FP32 [-1]", "y FP32 [1]", body))
    command = [sys.executable, "-m", "tritonbatch", "check", folder]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        until(lambda: calls_in(folder), 60)
        process.send_signal(ending)
    assert (process.returncode, calls_in(folder)) == (130 if ending == signal.SIGINT else -15, [])


def test_a_response_cache_that_would_mix_up_answers_is_an_error(command, tmp_path):
    command("new", "models/e", "--template", "ensemble")
    with (tmp_path / "models/e_score/config.pbtxt").open("a") as file:
        file.write('parameters { key: "group_by" value { string_value: "scale" } }')
    for model in ("e", "e_score"):
        assert command("check", f"models/{model}")[0] == 0
        with (tmp_path / f"models/{model}/config.pbtxt").open("a") as file:
            file.write("response_cache { enable: true }")
        status, text = command("check", f"models/{model}")
        assert (status, "Remove from the config: response_cache" in text) == (1, True), text


def test_each_local_model_sees_the_modules_beside_it_and_leaves_none_behind(tmp_path):
    body = """
    import utils as early
    def predict(self, batch):
        import utils
        assert utils is self.early
        return {"y": batch["x"] * utils.FACTOR}
    """
    for factor in (2, 3):
        folder = write_model(tmp_path / str(factor), *model_files("x INT8 [1]", "y INT8 [1]", body))
        (folder / "1" / "utils.py").write_text(f"FACTOR = {factor}")
    path = list(sys.path)
    with LocalModel(tmp_path / "2") as two, LocalModel(tmp_path / "3") as three:
        assert [each.infer({"x": 1})["y"].item() for each in (two, three, two)] == [2, 3, 2]
    assert (sys.path, "utils" in sys.modules) == (path, False)


HUGGING_FACE = """
inputs = {"x": tb.Input(mask="m", bounds=(0, 99))}
def load(self):
    from transformers import BertConfig, BertModel
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 100}
    self.net = %s(BertModel(BertConfig(num_hidden_layers=2, **sizes)).eval())
def predict(self, batch):
    %s = batch["m"]
    hidden = self.net(batch["x"], batch["m"]).last_hidden_state
    return {"y": hidden[:, 0] * %s.sum(1, keepdim=True)}
"""


@pytest.mark.parametrize(
    ("wrapper", "place", "status", "words"),
    [
        ("", "mask", 0, "55% of the work of BertModel is padding"),
        ("(lambda net: tb.interruptible(tb.unpadded(net)))", "mask", 0, "paused for another"),
        (
            "(lambda net: tb.unpadded(tb.interruptible(net)))",
            "self.mask",
            1,
            "value of the call on self",
        ),
    ],
)
def test_it_offers_unpadded_and_pauses_on_purpose(command, tmp_path, wrapper, place, status, words):
    body = HUGGING_FACE % (wrapper, place, place)
    found, text = check(command, tmp_path, "x INT64 [-1]", "y FP32 [8]", body)
    assert (found, words in text, "is padding" in text) == (status, True, not wrapper), text


def test_a_network_that_cannot_be_padded_is_offered_ragged_false(command, tmp_path):
    body = """
    inputs = {"x": tb.Input(mask="m", ragged=%s)}
    def predict(self, batch):
        blurred = torch.nn.functional.avg_pool2d(batch["x"][:, None] ** 2 + 1, 3, 1, 1)[:, 0]
        return {"y": (blurred * batch["m"]).sum((1, 2))}
    """
    status, text = check(command, tmp_path, "x FP32 [-1, -1]", "y FP32 [1]", body % None)
    assert (status, '"x": tb.Input(ragged=False)' in text, "Convolutions" in text) == (1, 1, 1)
    assert check(command, tmp_path, "x FP32 [-1, -1]", "y FP32 [1]", body % False)[0] == 0


@pytest.mark.parametrize(("value", "status"), [("x.sum(1)", 0), ("x.mean(1)", 1)])
@pytest.mark.parametrize("kind", ["join", "trim"])
def test_joined_and_trimmed_models_are_checked_too(command, tmp_path, kind, value, status):
    declared, inputs, rows = {
        "join": (
            "tb.Input()}, tb.Options(join='stack')",
            "x FP32 [-1] allow_ragged_batch: false",
            0,
        ),
        "trim": ("tb.Input(trim='m')}, tb.Options()", "x FP32 [16]; m INT64 [16]", 8),
    }[kind]
    body = f"inputs, options = {{'x': {declared}\n"
    body += f"def predict(s, b): x = b['x']; return {{'y': {value}}}"
    found, text = check(command, tmp_path, inputs, "y FP32 [1]", body, max_batch_size=rows)
    assert (found, "warnings: 0" in text) == (status, True), text


def test_a_model_with_no_config_file_is_told_what_only_a_file_can_say(tmp_path):
    body = """
    options = tb.Options(arrays="numpy")
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(4)
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [-1]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [1]})
        return config
    def predict(self, batch): pass
    """
    folder = write_model(tmp_path / "models" / "m", *model_files("x FP32 [1]", "", body))
    (folder / "config.pbtxt").unlink()
    with Server(tmp_path / "models") as server:
        until(lambda: "so write a config.pbtxt" in server.log)


STEPPING = """
options = tb.Options(arrays="numpy", until="done")
state = {
    "t": tb.State(dims=(1,), dtype="INT64", initial=0),
    "past": tb.State(dims=(-1,), dtype="INT64", lengths="n"),
}
def predict(self, batch):
    t, past = batch["t"], np.pad(batch["past"], ((0, 0), (0, 1)))
    state = {"t": t + 1, "past": past, "n": batch["n"] + 1}
    return {"y": batch["x"] + %s, "done": t[:, 0] > 3, **state}
"""


@pytest.mark.parametrize(
    ("step", "status"), [("t", 0), ("t[0, 0]", 1), ("batch['past'].shape[1]", 1)]
)
def test_streams_start_at_different_times(command, tmp_path, step, status):
    write_model(tmp_path / "m", *model_files("x INT64 [1]", "y INT64 [-1]", STEPPING % step))
    found, text = command("check", "m")
    assert (found, "takes all rows to be at one step" in text) == (status, bool(status)), text


def test_streams_are_staggered_even_where_the_scheduler_would_start_them_together(tmp_path):
    body = (
        STEPPING.replace('until="done"', 'until="done", time_slice_ms=1e6')
        % "0 * note(batch, t=t.tolist()).__bool__()"
    )
    write_model(tmp_path / "m", *model_files("x INT64 [1]", "y INT64 [-1]", body))
    assert_batched_equals_alone(tmp_path / "m")
    assert max(len({t for (t,) in call["t"]}) for call in calls_in(tmp_path / "m")) >= 3


def test_a_helper_with_a_hook_s_name_is_pointed_out(command, tmp_path):
    body = """
    options = tb.Options(arrays="numpy")
    def preprocess(self, values): return values / 2
    def predict(self, batch): return {"y": self.preprocess(batch["x"])}
    """
    write_model(tmp_path / "m", *model_files("x FP32 [1]", "y FP32 [1]", body))
    status, text = command("check", "m")
    assert (status, "the model calls self.preprocess, but tb.Model" in text) == (1, True), text


def test_settings_of_one_value_need_samples_and_little_memory(command, tmp_path):
    body = """
    options = tb.Options(arrays="numpy")
    def predict(self, batch):
        return {"y": (batch["x"] * batch["scale"].reshape(len(batch["x"]), 1))[..., None, None]}
    """
    inputs = "x FP32 [-1] allow_ragged_batch: false; scale FP32 [-1] allow_ragged_batch: false"
    write_model(tmp_path / "m", *model_files(inputs, "y FP32 [-1, -1, -1]", body))
    status, text = command("check", "m")
    assert (status, "needs a samples file" in text, "at least 2 MiB" in text) == (0, True, True), (
        text
    )


def test_joined_rows_that_are_mixed_are_not_said_to_vary_by_themselves(command, tmp_path):
    body = """
    options = tb.Options(arrays="numpy", join="rows", time_slice_ms=1)
    def predict(self, batch):
        time.sleep(0.002)
        return {"y": batch["x"] - batch["x"].mean(0)}
    """
    write_model(
        tmp_path / "m", *model_files("x FP32 [-1, 2]", "y FP32 [-1, 2]", body, max_batch_size=0)
    )
    status, text = command("check", "m")
    assert (status, "rows affect each other" in text) == (1, True), text


@pytest.mark.parametrize("lookup", ["self.table(ids)", "self.table.weight[ids]"])
def test_ids_without_bounds_are_pointed_out_and_the_advice_cures_it(command, tmp_path, lookup):
    body = f"""
    inputs = {{"ids": tb.Input(DECLARED)}}
    def load(self): self.table = torch.nn.Embedding(700, 1)
    def predict(self, batch):
        ids = batch["ids"]
        return {{"y": {lookup}[:, 0] * batch["scale"]}}
    """
    for name, declared in (("bare", ""), ("bounded", "bounds=(0, 699)")):
        tensors = ("ids INT64 [2]; scale INT64 [1]", "y FP32 [1]")
        write_model(tmp_path / name, *model_files(*tensors, body.replace("DECLARED", declared)))
    text = command("check", "bare")[1]
    assert re.search(r"input 'ids' holds an id above 699.*bounds=\(0, 699\)", text), text
    assert "warnings: 1" in text
    assert "errors: 0, warnings: 0" in command("check", "bounded")[1]


def test_the_loss_of_a_lower_precision_is_reported(command, tmp_path):
    body = """
def load(self):
    torch.manual_seed(0)
    self.net = tb.optimized(torch.nn.Sequential(torch.nn.Linear(64, 32)), dtype="int8")
def predict(self, batch):
    scores = self.net(batch["x"])
    return {"y": scores, "label": scores.argmax(1)}
"""
    write_model(tmp_path / "m", *model_files("x FP32 [64]", "y FP32 [32]; label INT64 [1]", body))
    status, text = command("check", tmp_path / "m")
    found = re.search(
        r"in int8, .*'y' differs by up to (.*), and has a least cosine of 0.9999", text
    )
    assert (status, 1e-4 < float(found[1]) < 0.1, "'label' is the same in" in text) == (
        0,
        True,
        True,
    )
