import codecs
import json
import re

import pytest
import tritonclient.grpc as grpc
from harness import model_files, write_model

from tritonbatch._spec.config import ModelConfig
from tritonbatch._tools import environment
from tritonbatch._tools.samples import read_samples
from tritonbatch.testing import LocalModel, assert_batched_equals_alone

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
        ("", "x[:, 0] + torch.rand(1)", "vary by themselves"),
        ("", "x[:, 0] - x[:, 0].mean()", "rows affect each other"),
        ("mask='m'", "(x * batch['m']).sum(1) / batch['m'].sum(1)", None),
    ],
)
def test_a_wrong_answer_is_caught_and_its_cause_named(command, tmp_path, declared, value, cause):
    body = f"""
    inputs = {{"x": tb.Input({declared})}}
    def predict(self, batch):
        x = batch["x"].float()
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
