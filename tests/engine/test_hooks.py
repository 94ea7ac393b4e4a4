import gc
import io
import json
import textwrap
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from harness import Served, calls_in, failed, model_files, same, until, write_model
from PIL import Image

from tritonbatch._engine import records
from tritonbatch.testing import LocalModel, Request

HOOKED = """
inputs = {"text": tb.Input(decode=tb.decode.text()), "ids": tb.Input(mask="m", bounds=(0, 127))}
outputs = {"codes": tb.Output(like="ids", pad=-1)}
options = tb.Options(max_rows=4, plan="single")
def check(self, request):
    if request.parameters.get("key") == "wrong":
        raise tb.RequestError("wrong key")
def preprocess(self, rows):
    note({}, texts=len(rows["text"]))
    for text, context in zip(rows["text"], rows.context):
        assert "text" not in context, "a retry starts afresh"
        context["text"] = text
        if text == "pre":
            raise tb.RequestError("refused early")
    return {"ids": [[ord(letter) for letter in text] for text in rows["text"]]}
def predict(self, batch):
    note(batch)
    assert not (batch["ids"] == ord("!")).any()
    return batch["ids"]
def postprocess(self, ids, batch):
    texts = [context["text"] for context in batch.context]
    assert "post" not in texts
    return {"codes": ids, "upper": [text.upper() for text in texts]}
"""


def test_hooks_see_many_rows_and_context_follows_each_row(deploy):
    model = deploy("text BYTES [1]", "codes INT32 [-1]; upper BYTES [1]", HOOKED)
    first, second = model.execute(
        [{"text": ["long text", "a", "bc"]}, {"text": ["d", "very long", "e"]}]
    )
    assert first["upper"].tolist() == [[b"LONG TEXT"], [b"A"], [b"BC"]]
    assert second["upper"].tolist() == [[b"D"], [b"VERY LONG"], [b"E"]]
    same(first["codes"], [list(b"long text"), [97] + [-1] * 8, [98, 99] + [-1] * 7])
    hook, *calls = model.calls()
    assert hook == {"texts": 6}
    assert sorted(call["ids"] for call in calls) == [[2, 9], [4, 2]]


def test_a_failure_in_any_hook_costs_only_its_request(deploy):
    model = deploy("text BYTES [1]", "codes INT32 [-1]; upper BYTES [1]", HOOKED)
    texts = (
        ["ok"],
        ["a", b"\xff\xfe", "b"],
        ["x", "pre"],
        ["!"],
        ["post"],
        ["y", "é"],
        ["fine", "z"],
    )
    requests = [
        *({"text": text} for text in texts),
        Request({"text": "k"}, parameters={"key": "wrong"}),
    ]
    ok, undecodable, pre, raised, post, outside, fine, unchecked = model.execute(requests)
    assert (ok["upper"].tolist(), fine["upper"].tolist()) == ([[b"OK"]], [[b"FINE"], [b"Z"]])
    failed(undecodable, "INVALID_ARG", "'text', row 1", "0xFF", "UTF-8")
    failed(pre, "INVALID_ARG", "refused early")
    failed(raised, "INTERNAL", "AssertionError")
    failed(post, "INTERNAL", "AssertionError")
    failed(outside, "INVALID_ARG", "row 1", "holds 233")
    failed(unchecked, "INVALID_ARG", "wrong key")
    assert all(result.code == "INVALID_ARG" for result in model.execute([{"text": "pre"}] * 3))
    assert model.infer({"text": "next"})["upper"].item() == b"NEXT"


def png(width, height, colour):
    file = io.BytesIO()
    Image.new("RGB", (width, height), (colour,) * 3).save(file, "PNG")
    return file.getvalue()


def test_the_output_hook_gets_each_image_s_first_size(deploy):
    body = """
    inputs = {"image": tb.Input(decode=tb.decode.image((32, 32)))}
    options = tb.Options(allowed_rows=[2])
    def predict(self, batch):
        note(batch)
        return batch["image"][:, 0, 0, 0]
    def postprocess(self, shade, batch):
        return {"shade": shade, "size": [each["image"]["size"] for each in batch.context]}
    """
    model = deploy("image BYTES [1]", "shade UINT8 [1]; size INT32 [2]", body)
    requests = [
        {"image": [png(40, 30, 1), png(90, 60, 2)]},
        {"image": [b"junk"]},
        {"image": [png(5, 7, 3)]},
    ]
    first, junk, last = model.execute(requests)
    assert (first["size"].tolist(), first["shade"].tolist()) == ([[30, 40], [60, 90]], [[1], [2]])
    assert (last["size"].tolist(), last["shade"].tolist()) == ([[7, 5]], [[3]])
    failed(junk, "INVALID_ARG", "'image', row 0", "such as JPEG or PNG")
    assert model.calls() == [{"image": [2, 3, 32, 32]}] * 2


def test_images_without_a_size_are_padded(local):
    body = """
    inputs = {"image": tb.Input(decode=tb.decode.image(), mask="m")}
    outputs = {"red": tb.Output(like="image")}
    def predict(self, batch):
        note(batch)
        return {"red": batch["image"][:, 0]}
    """
    model = local("image BYTES [1]", "red UINT8 [-1, -1]", body)
    wide, tall = model.execute([{"image": [png(9, 2, 5)]}, {"image": [png(3, 4, 6)]}])
    same(wide["red"], np.full((1, 2, 9), 5))
    same(tall["red"], np.full((1, 4, 3), 6))
    assert model.calls() == [{"image": [2, 3, 4, 9], "m": [2, 4, 9]}]


def test_decoded_objects_keep_their_shape_beside_other_inputs(local):
    body = """
    inputs = {"doc": tb.Input(decode=tb.decode.json()),
              "words": tb.Input(decode=tb.decode.text(), lengths="n")}
    def predict(self, batch):
        note(batch)
        joined = ["+".join(row[:n]) for row, n in zip(batch["words"], batch["n"])]
        rows = zip(batch["doc"][:, 0], joined, batch["x"].tolist())
        return {"y": [f"{doc} {text} {x}" for doc, text, x in rows]}
    """
    model = local("doc BYTES [1]; words BYTES [-1]; x INT8 [2]", "y BYTES [1]", body)
    requests = [
        {"doc": "[1, 2]", "words": ["a", "b"], "x": [1, 2]},
        {"doc": '{"k": null}', "words": ["c"], "x": [3, 4]},
    ]
    assert [r["y"].item() for r in model.execute(requests)] == [
        b"[1, 2] a+b [1, 2]",
        b"{'k': None} c [3, 4]",
    ]
    assert model.calls() == [{"doc": [2, 1], "words": [2, 2], "n": [2], "x": [2, 2]}]


def test_a_decoder_of_one_s_own_that_raises_has_its_row_named(local):
    body = """
    def numbers(items):
        if b"bad" in items:
            raise tb.RequestError("expected numbers")
        return [np.array(item.split(), np.float32) for item in items]
    inputs = {"x": tb.Input(decode=numbers)}
    def predict(self, batch):
        return {"y": batch["x"].sum(1)}
    """
    good, bad = local("x BYTES [1]", "y FP32 [1]", body).execute(
        [{"x": ["1 2", "4"]}, {"x": ["1", "2", "bad"]}]
    )
    same(good["y"], [[3], [4]])
    failed(bad, "INVALID_ARG", "row 2: expected numbers")


def test_an_input_hook_that_loses_rows_fails_their_requests(local):
    body = "def predict(self, batch): return {'y': batch['x']}\ndef preprocess(self, rows): return "
    requests = [{"x": [1]}, {"x": [2, -3]}]
    for result in local("x FP32 [1]", "y FP32 [1]", f"{body}None").execute(requests):
        failed(result, "INTERNAL", "NoneType")
    dropping = body + "{'x': [row for row in rows['x'] if row > 0]}"
    kept, lost = local("x FP32 [1]", "y FP32 [1]", dropping).execute(requests)
    same(kept["y"], [[1]])
    failed(lost, "INTERNAL", "1 rows for 'x', expected 2")


SCRIPTS = {
    "batch": """
        def batch_input_fn(rows):
            return {"x": [json.loads(body) for body in rows["body"]]}
        def batch_predict_fn(batch, model):
            note(batch)
            return model(batch["x"])
        def batch_output_fn(result, batch):
            return [json.dumps(row) for row in result.tolist()]
        """,
    "per request": """
        def input_fn(body, content_type):
            assert content_type == "application/json"
            return torch.tensor([json.loads(body)])
        def predict_fn(data, model):
            note({"x": data})
            return model(data)
        def output_fn(prediction, accept):
            return json.dumps(prediction[0].tolist())
        """,
    "transform": """
        def batch_transform_fn(model, rows):
            x = torch.tensor([json.loads(body) for body in rows["body"]])
            note({"x": x})
            return [json.dumps(row) for row in model(x).tolist()]
        """,
}


def script_files(functions):
    config, source = model_files("body BYTES [1]", "answer BYTES [1]", "pass")
    loader = """
        import torch
        def model_fn(model_dir):
            assert Path(model_dir, "model.py").exists()
            return lambda x: x * 2
        """
    source += textwrap.dedent(loader) + textwrap.dedent(functions)
    return config, f"{source}\nTritonPythonModel = tb.script(globals())"


@pytest.mark.parametrize("form", SCRIPTS)
def test_a_script_of_plain_functions(triton, form):
    model = Served(triton, triton.load(*script_files(SCRIPTS[form])))
    results = model.execute([{"body": "[1, 2]"}, {"body": "[3, 4]"}])
    assert [json.loads(result["answer"].item()) for result in results] == [[2, 4], [6, 8]]
    assert model.calls() == [{"x": [2, 2]}]
    good, bad = model.execute([{"body": "[5, 6]"}, {"body": "{"}])
    assert (good["answer"].item(), type(bad).__name__) == (b"[10, 12]", "InferenceError")
    triton.control.unload_model(model.name)


def test_a_per_request_input_function_may_unpack_many_rows(tmp_path):
    functions = (
        SCRIPTS["per request"]
        .replace("[json.loads(body)]", "json.loads(body)")
        .replace("prediction[0]", "prediction")
    )
    with LocalModel(write_model(tmp_path / "m", *script_files(functions))) as model:
        results = model.execute([{"body": "[[1], [2], [3]]"}, {"body": "[[4]]"}])
    assert [json.loads(result["answer"].item()) for result in results] == [[[2], [4], [6]], [[8]]]
    assert calls_in(tmp_path / "m") == [{"x": [4, 1]}]


ENGINE = """
def initialize(self, args):
    import onnxruntime
    from onnx import TensorProto as T, helper as h
    tensors = [h.make_tensor_value_info(name, T.INT64, ["rows", "length"]) for name in "xmy"]
    nodes = [h.make_node("ReduceSum", ["m", "axis"], ["n"]), h.make_node("Mul", ["x", "n"], ["y"])]
    axis = h.make_tensor("axis", T.INT64, [1], [1])
    graph = h.make_graph(nodes, "g", tensors[:2], tensors[2:], [axis])
    model = h.make_model(graph, opset_imports=[h.make_opsetid("", 17)], ir_version=8)
    self.session = onnxruntime.InferenceSession(model.SerializeToString())
def execute(self, requests):
    import triton_python_backend_utils as pb
    feed = {tensor.name(): tensor.as_numpy() for tensor in requests[0].inputs()}
    note(feed)
    for value, code in ((400, "INVALID_ARG"), (503, "UNAVAILABLE"), (500, "INTERNAL")):
        if (feed["x"] == value).any():
            text = f"{code}: saw {feed['x'].tolist()}"
            error = pb.TritonError(text, getattr(pb.TritonError, code))
            return [pb.InferenceResponse(error=error)]
    return [pb.InferenceResponse([pb.Tensor("y", self.session.run(None, feed)[0])])]
"""


def test_padding_in_front_of_onnx_runtime_keeps_its_error_codes(deploy):
    fixed = "INT64 [-1] allow_ragged_batch: false"
    engine = deploy(f"x {fixed}; m {fixed}", "y INT64 [-1]", ENGINE, base="", batching=None)
    body = f"""
    inputs, outputs = {{"x": tb.Input(mask="m")}}, {{"y": tb.Output(like="x")}}
    predict = tb.forward("{engine.directory.name}", dtypes={{"m": "INT64"}})
    """
    model = deploy("x INT64 [-1]", "y INT64 [-1]", body)
    short, long = model.execute([{"x": np.ones((1, 15), int)}, {"x": np.ones((3, 20), int)}])
    same(short["y"], np.full((1, 15), 15))
    same(long["y"], np.full((3, 20), 20))
    assert engine.calls()[0] == {"x": [4, 20], "m": [4, 20]}  # The rest check it against lone runs.
    good, refused, broken = model.execute([{"x": [value]} for value in (7, 400, 500)])
    same(good["y"], [[7]])
    failed(refused, "INVALID_ARG", "saw [[400]]")
    failed(broken, "INTERNAL", "answered INTERNAL")
    engine.calls()
    for result in model.execute([{"x": [7]}, {"x": [503]}]):
        failed(result, "UNAVAILABLE")
        assert "saw" not in result.message
    assert len(engine.calls()) == 1


def test_a_full_queue_behind_is_unavailable(served):
    body = """
    def predict(self, batch):
        note(batch)
        wait_for("go")
        return {"y": batch["x"]}
    """
    queue = "default_queue_policy { max_queue_size: 1 }"
    engine = served("x FP32 [1]", "y FP32 [1]", body, batching=queue, max_batch_size=1)
    model = served(
        "x FP32 [1]", "y FP32 [1]", f"predict = tb.forward('{engine.name}')", max_batch_size=1
    )

    def is_turned_away():
        return wait([pool.submit(engine.execute, [{"x": [1]}])], timeout=0.2).done

    with ThreadPoolExecutor() as pool:
        pool.submit(engine.execute, [{"x": [1]}])
        until(engine.calls)
        # Triton may move one more request out of its queue while the model is busy.
        until(lambda: all(is_turned_away() for _ in range(10)))
        (result,) = model.execute([{"x": [2]}])
        (engine.directory / "go").touch()
    failed(result, "UNAVAILABLE", engine.name)


def test_a_server_that_passes_codes_on_needs_no_help_from_the_text(local):
    body = "def predict(self, batch): raise tb.RequestError('no')"
    local("x FP32 [1]", "y FP32 [1]", body, name="engine")
    model = local("x FP32 [1]", "y FP32 [1]", "predict = tb.forward('engine')")
    failed(model.execute([{"x": [1]}])[0], "INVALID_ARG", "'engine' refused the input: no")


@pytest.mark.parametrize(
    ("read", "predict", "write", "expected"),
    [
        (
            "torch.tensor([[n]])",
            "(data * 2, data * 3)",
            "[t.item() for t in p]",
            lambda n: [2 * n, 3 * n],
        ),
        ("{'x': torch.tensor([n])}", "{'y': data['x']}", "p['y'].tolist()", lambda n: [n]),
        ("f'no. {n}'", "[{'text': text} for text in data]", "p", lambda n: [{"text": f"no. {n}"}]),
        ("[n]", "data.tolist()", "p", lambda n: [n]),
    ],
)
def test_per_request_functions_get_back_the_forms_they_made(
    tmp_path, read, predict, write, expected
):
    functions = f"""
        def input_fn(body, content_type):
            n = int(body)
            return {read}
        def predict_fn(data, model): return {predict}
        def output_fn(p, accept): return json.dumps({write})
        """
    with LocalModel(write_model(tmp_path / "m", *script_files(functions))) as model:
        results = model.execute([{"body": "1"}, {"body": "70"}])
    assert [json.loads(result["answer"].item()) for result in results] == [
        expected(1),
        expected(70),
    ]


@pytest.mark.parametrize(
    "function", ["transform_fn(model, body, content_type, accept)", "input_fn(body, kind, context)"]
)
def test_a_function_that_cannot_be_served_is_refused_at_load(tmp_path, function):
    with pytest.raises(ValueError, match="Write: def"):
        LocalModel(write_model(tmp_path / "m", *script_files(f"def {function}: pass")))


def test_undecodable_input_leaves_no_request_to_the_garbage_collector(local):
    model = local("text BYTES [1]", "codes INT32 [-1]; upper BYTES [1]", HOOKED)

    def requests():
        return sum(type(each) is records.Request for each in gc.get_objects())

    gc.collect()
    gc.disable()
    before = requests()
    try:
        model.execute([{"text": [b"\xff"]}, {"text": ["ok"]}])
        assert requests() == before
    finally:
        gc.enable()


def test_what_input_fn_makes_is_padded_only_if_declared(tmp_path):
    functions = """
        def input_fn(body, content_type): return torch.tensor(json.loads(body))
        def predict_fn(data, model):
            note({"x": data})
            return [str(row) for row in data.tolist()]
        """
    bodies = [{"body": "[[1]]"}, {"body": "[[2, 3]]"}, {"body": "[[4]]"}]
    with LocalModel(write_model(tmp_path / "a", *script_files(functions))) as model:
        assert [r["answer"].item() for r in model.execute(bodies)] == [b"[1]", b"[2, 3]", b"[4]"]
        assert calls_in(tmp_path / "a") == [{"x": [2, 1]}, {"x": [1, 2]}]
        failed(model.execute([{"body": ["[[1]]"] * 2}])[0], "INVALID_ARG", "'body' has 2 rows")
    functions += "inputs, options = {'input': tb.Input()}, tb.Options(max_retries=0)"
    with LocalModel(write_model(tmp_path / "b", *script_files(functions))) as model:
        assert model.execute(bodies)[0]["answer"].item() == b"[1, 0]"


def test_a_check_that_returns_false_does_not_let_the_request_pass(local):
    body = "def check(self, request): return False\ndef predict(self, b): return {'y': b['x']}"
    (result,) = local("x FP32 [1]", "y FP32 [1]", body).execute([{"x": [1]}])
    failed(result, "INTERNAL", "check returned a bool", "tb.RequestError")


@pytest.mark.parametrize(
    "read", ["body.split(',')", "body.decode().split(',')", "body.split(b',')"]
)
def test_a_script_gets_text_in_the_form_it_was_written_for(tmp_path, read):
    functions = f"""
        steps = []
        def pre_model_fn(model_dir): steps.append("before")
        def model_warmup_fn(model_dir, model): steps.append(model(2))
        def input_fn(body, content_type): return torch.tensor([list(map(int, {read}))])
        def output_fn(prediction, accept): return json.dumps([steps, prediction.tolist()])
        """
    with LocalModel(write_model(tmp_path / "m", *script_files(functions))) as model:
        csv = {"content_type": "text/csv"}
        good, bad = model.execute(
            [Request({"body": each}, parameters=csv) for each in ("1,2", "x")]
        )
    assert json.loads(good["answer"].item()) == [["before", 4], [[2, 4]]]
    failed(bad, "INVALID_ARG", "ValueError")
