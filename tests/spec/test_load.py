"""What is refused or warned of when a model loads."""

import pytest
import torch
from harness import model_files, same, write_model

import tritonbatch as tb
from tritonbatch._spec.options import with_parameters
from tritonbatch.testing import LocalModel, Request, _backend

PREDICT = "\ndef predict(self, batch): return {'y': batch['x']}"
FIXED = ("x FP32 [2]", "y FP32 [2]")
WARM_UP = """model_warmup { name: "w" batch_size: 1
  inputs { key: "x" value { data_type: TYPE_FP32 dims: [2] random_data: true } } }"""


def parameter(key, value):
    return f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'


@pytest.mark.parametrize(
    ("inputs", "outputs", "declared", "words"),
    [
        ("x UINT8 [-1]", "y FP32 [1]", "inputs = {'x': tb.Input(pad=300)}", "UINT8.*pad=300"),
        ("x INT32 [-1]", "y FP32 [1]", "inputs = {'x': tb.Input(pad=0.5)}", "INT32.*pad=0.5"),
        ("x FP16 [-1]", "y FP32 [1]", "inputs = {'x': tb.Input(pad=-1e9)}", "FP16.*pad="),
        ("x BYTES [-1]", "y FP32 [1]", "inputs = {'x': tb.Input(pad=3)}", "BYTES.*pad=3"),
        ("x FP32 [-1]", "y FP32 [-1]", "", r'"y": tb.Output\(like="x"\)'),
        (*FIXED, "inputs = {'z': tb.Input()}", r"'z' is declared.*\['x'\]"),
        (*FIXED, "outputs = {'z': tb.Output()}", r"'z' is declared.*\['y'\]"),
        (*FIXED, "inputs = {'x': tb.Input(mask='m')}", "needs a variable axis"),
        (*FIXED, "inputs = {'x': tb.Input(default=1)}", "optional: true"),
        (*FIXED, "inputs = {'x': tb.Input(dims=(3,))}", r"config says \[2\]"),
        (*FIXED, "inputs = {'x': tb.Input(dtype='int8')}", "config says FP32"),
        (*FIXED, "inputs = {'x': tb.Input(decode=list)}", "TYPE_STRING"),
        (*FIXED, "inputs = {'x': tb.Input}", "expected a dict such as"),
        (*FIXED, "options = {'plan': 'single'}", "expected tb.Options"),
        (*FIXED, "outputs = {'y': tb.Output(like='x')}", "no variable axis"),
        ("x FP32 [2] optional: true", "y FP32 [2]", "", r"tb.Input\(default="),
        (
            "x INT8 [2] optional: true",
            "y FP32 [2]",
            "inputs = {'x': tb.Input(default=999)}",
            "cannot hold",
        ),
        (
            "x INT8 [2] optional: true",
            "y FP32 [2]",
            "inputs = {'x': tb.Input(default=[1])}",
            "shape",
        ),
        (
            "x INT8 [-1] optional: true",
            "y FP32 [2]",
            "inputs = {'x': tb.Input(default=1)}",
            "whole row",
        ),
        ("x FP32 [-1]", "y FP32 [-1]", "outputs = {'y': tb.Output(like='z')}", "like='z'"),
        ("x FP32 [-1, -1]", "y FP32 [-1]", "outputs = {'y': tb.Output(like='x')}", "lengths="),
        ("x FP32 [-1]", "y FP32 [1]", "inputs = {'x': tb.Input(mask='x')}", "another name"),
        ("x FP32 [2, -1]", "y FP32 [1]", "inputs = {'x': tb.Input(packed='o')}", "first axis"),
    ],
)
def test_declarations_that_disagree_with_the_config_are_refused(
    local, inputs, outputs, declared, words
):
    with pytest.raises(ValueError, match=words):
        local(inputs, outputs, declared + PREDICT)


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (parameter("max_rows", "many"), "max_rows is 'many', expected a whole number"),
        (parameter("plan", "fast"), "plan is 'fast', expected 'auto' or 'single'"),
        ("sequence_batching { }", "dynamic_batching"),
        (WARM_UP, "zero_data: true"),
    ],
)
def test_configs_that_cannot_work_are_refused(local, extra, words):
    with pytest.raises(ValueError, match=words):
        local(
            *FIXED, "inputs = {'x': tb.Input(bounds=(0, 1))}" + PREDICT, extra=extra, batching=None
        )


@pytest.mark.parametrize(
    "make",
    [
        lambda: tb.Input(side="middle"),
        lambda: tb.Input(mask=True),
        lambda: tb.Input(bounds=(3, 1)),
        lambda: tb.Input(packed="o", mask="m"),
        lambda: tb.Input(dtype="complex64"),
        lambda: tb.Output(like="x", lengths="n"),
        lambda: tb.Options(max_rows=0),
        lambda: tb.Options(allowed_rows=[4, -1]),
        lambda: tb.Options(scheduler="fair"),
    ],
)
def test_senseless_declarations_are_refused_where_they_are_written(make):
    with pytest.raises(ValueError, match=r"expected|remove"):
        make()


def test_a_model_without_predict_is_refused(local):
    with pytest.raises(ValueError, match="def predict"):
        local(*FIXED, "pass")


def test_configs_that_defeat_batching_are_warned_of(deploy):
    model = deploy("x FP32 [-1] allow_ragged_batch: false", "y FP32 [-1]", PREDICT, batching=None)
    assert "Add the line: dynamic_batching { }" in model.log()
    assert "allow_ragged_batch: true" in model.log()
    same(model.infer({"x": [[1, 2]]})["y"], [[1, 2]])


def test_the_config_wins_over_options(local):
    body = "options = tb.Options(max_rows=1)\ndef predict(self, b): return note(b) or {'y': b['x']}"
    model = local(*FIXED, body, extra=parameter("max_rows", " 3 ") + parameter("mine", "?"))
    model.execute([{"x": [[1, 2]]}] * 6)
    assert model.calls() == [{"x": [3, 2]}] * 2


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_kind_gpu_without_cuda_is_a_clear_error(tmp_path):
    write_model(tmp_path / "m", *model_files(*FIXED, PREDICT, arrays="torch"))
    with pytest.raises(ValueError, match=r"placed on cuda:1, but torch .*KIND_CPU"):
        LocalModel(tmp_path / "m", device="cuda:1")


@pytest.fixture
def triton_23_10(monkeypatch):
    """The stand-in, less what that release lacks."""

    def refuse(*_):
        raise _backend.TritonModelException("not in this release")

    from_dlpack = _backend.Tensor.from_dlpack
    monkeypatch.setattr(_backend.InferenceRequest, "get_response_sender", refuse)
    monkeypatch.setattr(
        _backend.Tensor, "from_dlpack", lambda n, s: from_dlpack(n, s) if n == "copy" else refuse()
    )


def test_an_old_server_answers_all_levels_at_the_end(local, triton_23_10):
    model = local(*FIXED, PREDICT, batching="priority_levels: 2 default_priority_level: 2")
    results = model.execute([Request({"x": [[level, 0]]}, priority=level) for level in (1, 2)])
    assert [result["y"][0, 0] for result in results] == [1, 2]


def test_an_old_server_refuses_what_it_cannot_do(local, triton_23_10):
    with pytest.raises(ValueError, match=r"24\.06.*decoupled: true"):
        local(*FIXED, "options = tb.Options(scheduler='preemptive')" + PREDICT)
    with pytest.raises(ValueError, match=r"BF16.*24\.08"):
        local("x BF16 [2]", "y FP32 [2]", PREDICT)


@pytest.mark.parametrize(
    ("key", "value"),
    [("max_steps", "1e4"), ("prefix_cache", "never"), ("join", ", "), ("arrays", "3")],
)
def test_a_parameter_with_an_option_s_name_is_read_or_refused(key, value):
    with pytest.raises(ValueError, match=f"option {key} is '{value}'.*give it another key"):
        with_parameters(tb.Options(), {key: value})
    assert with_parameters(tb.Options(), {"prefix_cache": "Off"}).prefix_cache is False
