"""`check` against the real server, on ensembles and on configs that a model completes."""

import pytest
import tritonclient.grpc as grpc
from harness import Triton, write_model

from tritonbatch._cli.tools.server import Server
from tritonbatch.testing import LocalModel


@pytest.fixture(scope="module")
def completing(tmp_path_factory, release):
    """Unlike the other tests' server, it has auto-complete on, as is Triton's default."""
    flags = ["--model-control-mode=explicit", "--exit-timeout-secs=2"]
    with Server(tmp_path_factory.mktemp("repository"), flags=flags) as server:
        yield Triton(server)


def loads(triton, name):
    try:
        triton.control.load_model(name)
    except grpc.InferenceServerException:
        return False
    return True


COMPLETING = """
import tritonbatch as tb

X, Y = ({"name": name, "data_type": "TYPE_FP32", "dims": [4]} for name in "xy")

class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy")

    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(8)
        config.set_dynamic_batching()
        config.add_input(X)
        config.add_output(Y)
        return config

    def predict(self, batch):
        return {"y": 2 * batch["x"]}
"""
# The config or None, a change to the code, and what `check` says if Triton refuses the model.
COMPLETIONS = [
    (None, ("", ""), None),
    ("", ("", ""), None),
    ('backend: "python" instance_group { kind: KIND_CPU }', ("", ""), None),
    ("max_batch_size: 4", ("", ""), None),
    ('max_batch_size: 8 input { name: "x" data_type: TYPE_FP32 dims: [4] }', ("", ""), None),
    ('input { name: "x" }', ("", ""), None),
    ('output { name: "y" dims: [4] }', ("", ""), None),
    ("dynamic_batching { preferred_batch_size: [8] }", ("", ""), "Add: max_batch_size: 8"),
    ("max_batch_size: 16", ("", ""), "sets max_batch_size to 8"),
    ("sequence_batching { }", ("", ""), "sets the scheduler"),
    ('input { name: "x" data_type: TYPE_INT8 dims: [4] }', ("", ""), "data_type of input 'x'"),
    ('output { name: "y" data_type: TYPE_FP32 dims: [5] }', ("", ""), "dims of output 'y'"),
    (None, ("(X)", '(X | {"allow_ragged_batch": True})'), "got the keys"),
    (None, ("TYPE_FP32", "FP32"), "FP32"),
    (None, ("[4]", "[0]"), "expected sizes from 1 up"),
    (None, ("return config", "pass"), "returned None"),
]


@pytest.mark.parametrize("number", range(len(COMPLETIONS)))
def test_a_completed_config_gets_the_server_s_verdict(command, completing, number):
    config, change, words = COMPLETIONS[number]
    folder = completing.server.repository / f"completed{number}"
    write_model(folder, config or "", COMPLETING.replace(*change))
    if config is None:
        (folder / "config.pbtxt").unlink()
    status, text = command("check", folder)
    assert (loads(completing, folder.name), status) == (not words, bool(words)), text
    assert (words or "answers in a batch equal answers alone") in text
    if not words:
        completing.control.unload_model(folder.name)
        with LocalModel(folder) as model:
            assert model.infer({"x": [[1, 2, 3, 4]]})["y"].tolist() == [[2, 4, 6, 8]]
        assert "errors: 0, warnings: 1" in command("check", folder, "--config-only")[1]


ENSEMBLE = """platform: "ensemble"
max_batch_size: 8
input { name: "a" data_type: TYPE_FP32 dims: [4] }
output { name: "c" data_type: TYPE_FP32 dims: [4] }
ensemble_scheduling {
  step { model_name: "double" model_version: -1
    input_map { key: "x" value: "a" } output_map { key: "y" value: "b" } }
  step { model_name: "double" model_version: -1
    input_map { key: "x" value: "b" } output_map { key: "y" value: "c" } }
}
"""
RESHAPING = """backend: "python" max_batch_size: 8 dynamic_batching { }
input { name: "x" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] } }
output { name: "y" data_type: TYPE_FP32 dims: [2, 2] reshape { shape: [4] } }
"""
# What is replaced, by what, and what `check` says if Triton refuses the ensemble.
JOINS = [
    ({}, None),
    ({"dims: [4]": "dims: [-1]"}, None),
    ({"dims: [4]": "dims: [2, 2] reshape { shape: [4] }"}, None),
    ({"dims: [4]": "dims: [4] reshape { shape: [2, 2] }"}, "after its reshape"),
    ({"dims: [4]": "dims: [4] reshape { shape: [2, 2] }", "double": "reshaping"}, None),
    ({"double": "reshaping"}, "[-1, 2, 2] as input 'x' of 'reshaping'"),
    ({"dims: [4]": "dims: [1] reshape { shape: [] }", "size: 8": "size: 0"}, "empty reshape"),
    ({"dims: [4]": "dims: [-1, 4]", "size: 8": "size: 0"}, None),
    ({"dims: [4]": "dims: [5]"}, "tensor 'a' is TYPE_FP32 [-1, 5]"),
    ({"FP32": "FP16"}, "tensor 'a' is TYPE_FP16"),
    ({"size: 8": "size: 9"}, "takes only 8 rows"),
    ({'key: "x"': 'key: "z"'}, "has no input 'z'"),
    ({'key: "y"': 'key: "z"'}, "has no output 'z'"),
    ({'"x" value: "b"': '"x" value: "a"'}, "tensor 'b' is never used"),
    ({'"x" value: "b"': '"x" value: "d"'}, "tensor 'c' cannot be made"),
    ({'"y" value: "b"': '"y" value: "c"'}, "several output_maps"),
    ({"size: 8": "size: 8 instance_group { kind: KIND_CPU }"}, "has no instance_group"),
    ({'platform: "ensemble"': 'backend: "python"'}, 'platform: "ensemble"'),
    ({'platform: "ensemble"': ""}, 'platform: "ensemble"'),
    ({"double": "absent"}, "step 'absent' cannot be read"),
    ({"model_version: -1": "model_version: 2"}, "serves no version 2"),
    ({"model_version: -1": ""}, "serves no version 0"),
]


@pytest.fixture(scope="module")
def steps(completing):
    repository = completing.server.repository
    write_model(repository / "double", "", COMPLETING)
    write_model(repository / "reshaping", RESHAPING, COMPLETING.replace("auto_complete", "unused"))
    return repository


@pytest.mark.parametrize("number", range(len(JOINS)))
def test_an_ensemble_gets_the_server_s_verdict(command, completing, steps, number):
    (changes, words), config = JOINS[number], ENSEMBLE
    for old, new in changes.items():
        config = config.replace(old, new)
    folder = steps / f"ensemble{number}"
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    status, text = command("check", folder)
    assert (loads(completing, folder.name), status) == (not words, bool(words)), text
    assert (words or "errors: 0") in text
