"""Nothing that a neighbour sends, and no cache, changes a request's answer or its cost."""

import io
import json
import textwrap

import numpy as np
import pytest
from harness import failed, model_files, ramp, same, write_model
from PIL import Image

import tritonbatch as tb
from tritonbatch.testing import LocalModel, Request

CACHE = "response_cache { enable: true }"


def script(tmp_path, functions, **more):
    config, source = model_files("x BYTES [1]", "y BYTES [1]", "pass", **more)
    source += f"def model_fn(model_dir): pass\n{textwrap.dedent(functions)}"
    return write_model(
        tmp_path / "m", config, f"{source}\nTritonPythonModel = tb.script(globals())"
    )


@pytest.mark.parametrize(
    ("result", "declared", "outputs"),
    [
        ("{'y': x[:, :512]}", "{'y': tb.Output(like='x')}", "y FP32 [-1]"),
        ("{'y': x[:, :1]} if x.shape[1] < 512 else {'y': x}", "{}", "y FP32 [1]"),
        ("{'y': x[:, :1]} if x.shape[1] < 512 else None", "{}", "y FP32 [1]"),
    ],
)
def test_a_wrong_output_that_one_request_causes_fails_that_one(local, result, declared, outputs):
    body = f"outputs = {declared}\ndef predict(self, batch):\n  x = batch['x']\n  return {result}"
    *short, long = local("x FP32 [-1]", outputs, body).execute(
        [{"x": ramp(1, length)} for length in (*range(1, 8), 600)]
    )
    assert [result["y"][0, 0] for result in short] == [1] * 7
    failed(long, "INTERNAL")


def test_the_values_or_the_wishes_of_one_request_cost_no_other_its_answer(local):
    body = "def predict(self, b): return {'y': b['x'].repeat(1, 1 + int((b['x'] == 13).any()))}"
    model = local("x FP32 [1]", "y FP32 [1]; absent FP32 [1]", body)
    good, odd, asking = model.execute(
        [Request({"x": [1]}, outputs=["y"]), Request({"x": [13]}, outputs=["y"]), {"x": [1]}]
    )
    same(good["y"], [[1]])
    failed(odd, "INTERNAL", "'y' has shape [1, 2], expected [1, 1]")
    failed(asking, "INTERNAL", "'absent' is missing")


def test_with_no_retries_an_error_tells_nothing_of_a_neighbour_s_length(local):
    body = """
    outputs, options = {"y": tb.Output(like="x")}, tb.Options(max_retries=0)
    def predict(self, batch): return {"y": batch["x"][:, :512]}
    """
    short, _ = local("x FP32 [-1]", "y FP32 [-1]", body).execute([{"x": [1]}, {"x": [1] * 600}])
    failed(short, "INTERNAL", "on a batch")
    assert "600" not in short.message.partition(";")[0]


def test_a_wrong_shape_without_batching_is_shown_without_a_row_axis(local):
    body = "def predict(self, batch): return {'y': batch['x']}"
    (result,) = local("x FP32 [3]", "y FP32 [2]", body, max_batch_size=0).execute([{"x": [1] * 3}])
    failed(result, "INTERNAL", "has shape [3], expected [2]")


VALUES = [[1], ["n/a"], [0.5], [True], [2**53 + 1], [None], [1, "n/a"], [[1, 2]], [[0.5, 1.5]]]


def test_a_list_with_no_configured_type_keeps_each_request_s_types(tmp_path):
    functions = """
    def input_fn(body, kind): return np.array([json.dumps(row) for row in json.loads(body)])
    def predict_fn(rows, model): return [json.loads(row) for row in rows]
    def output_fn(rows, accept): return json.dumps(rows)
    """
    with LocalModel(script(tmp_path, functions)) as model:
        for first in VALUES:
            for second in VALUES:
                texts = [json.dumps(each) for each in (first, second)]
                results = model.execute([{"x": text} for text in texts])
                assert [result["y"].item().decode() for result in results] == texts


@pytest.mark.parametrize("declared", [tb.Output(), tb.Output(like="x"), tb.Output(lengths="n")])
def test_the_same_holds_for_split(declared):
    batch = tb.collate([{"x": [[0]]}, {"x": [[0]]}, {"x": [[0]]}])
    parts = tb.split(batch, {"y": [[2**53 + 1], [0.5], [True]], "n": [1] * 3}, {"y": declared})
    assert [repr(part["y"].item()) for part in parts] == ["9007199254740993", "0.5", "True"]


def test_a_response_cache_is_refused_where_parameters_group_the_rows(local):
    body = "options = tb.Options(group_by='scale')\ndef predict(self, b): pass"
    with pytest.raises(ValueError, match=r"group_by makes.*Remove from the config: response_cache"):
        local("x FP32 [1]", "y FP32 [1]", body, extra=CACHE)


@pytest.mark.parametrize("function", ["input_fn(body, kind)", "output_fn(rows, accept)"])
def test_so_it_is_for_a_script_that_reads_content_types(tmp_path, function):
    with pytest.raises(ValueError, match="response_cache"):
        LocalModel(script(tmp_path, f"def {function}: pass", extra=CACHE))


def png(side):
    file = io.BytesIO()
    Image.new("RGB", (side, side), (7,) * 3).save(file, "PNG")
    return file.getvalue()


DECODING = """
options = tb.Options(max_bytes=64 << 20, scheduler=%r)
def load(self):
    decode, self.held = %s, 0
    original = type(decode).__call__
    class Counting(type(decode)):
        def __call__(this, items):
            self.held += len(items)
            note({}, held=self.held)
            return original(this, items)
    decode.__class__ = Counting
    self.inputs = {"x": tb.Input(decode=decode)}
def predict(self, batch):
    self.held -= len(batch["x"])
    return {"y": [1] * len(batch["x"])}
"""


@pytest.mark.parametrize("scheduler", ["inline", "preemptive"])
@pytest.mark.parametrize(
    ("decoder", "item", "most"),
    [
        ("tb.decode.image()", lambda: png(2500), 3),
        ("tb.decode.json()", lambda: json.dumps(["a" * 50] * 20_000), 2),
    ],
    ids=["image", "json"],
)
def test_input_that_decodes_to_much_is_decoded_in_parts(local, scheduler, decoder, item, most):
    model = local("x BYTES [1]", "y INT64 [1]", DECODING % (scheduler, decoder))
    item = item()
    many, one = model.execute([{"x": [item] * 7}, {"x": [item]}])
    assert (many["y"].shape, one["y"].shape) == ((7, 1), (1, 1))
    assert max(call["held"] for call in model.calls()) <= most


def test_one_row_that_would_decode_to_too_much_is_refused_undecoded(local):
    model = local("x BYTES [-1]", "y INT64 [1]", DECODING % ("inline", "tb.decode.image()"))
    large, small = model.execute([{"x": [png(2500)] * 4}, {"x": [png(2)] * 4}])
    failed(large, "INVALID_ARG", "'x'", "75000000 bytes, expected at most 67108864")
    same(small["y"], [[1]])
    assert model.calls() == [{"held": 4}]


def test_what_a_hook_makes_is_held_to_the_budget_too(local):
    body = """
    options = tb.Options(max_bytes=64 << 20)
    def preprocess(self, rows):
        note({}, rows=len(rows["x"]))
        return {"x": [np.zeros(20 << 20, np.uint8) for _ in rows["x"]]}
    def predict(self, batch): return {"y": [1] * len(batch["x"])}
    """
    model = local("x FP32 [1]", "y INT64 [1]", body)
    assert model.infer({"x": [1] * 14})["y"].shape == (14, 1)
    assert [call["rows"] for call in model.calls()] == [8, 3, 3]


def test_one_passing_lack_of_memory_is_logged_and_then_forgotten_step_by_step(local):
    body = """
    failures = [MemoryError]
    def predict(self, batch):
        note(batch)
        if self.failures:
            raise self.failures.pop()
        return {"y": batch["x"]}
    """
    model = local("x INT64 [1]", "y INT64 [1]", body)
    model.execute([{"x": [1]}, {"x": [2]}])
    assert "a call of 2 elements ran out of memory. Calls now hold at most 1" in model.log()
    model.calls()
    sizes = []
    for _ in range(5):
        same(model.infer({"x": np.arange(32)})["y"][:, 0], np.arange(32))
        sizes.append(max(call["x"][0] for call in model.calls()))
    assert sizes == [1, 4, 4, 32, 32]
