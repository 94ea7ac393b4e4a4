import io
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import urllib3
from harness import calls_in, ramp
from pages import HOST_PAGE, write_files

from perf.servers import torchserve

JSON, NPY = "application/json", "application/x-npy"
HEAD = """
import json, traceback
import torch
import tritonbatch as tb
from tritonbatch.hosts.torchserve import handler

def note(x):
    if {{"_rerun", "_passes"}} & {{each.name for each in traceback.extract_stack()}}:
        return
    with open({calls!r}, "a") as file:
        print(json.dumps(list(x.shape)), file=file)
"""
SCRIPTS = {
    "rows": """
options = tb.Options(max_rows=64)  # model.yaml wins
def model_fn(model_dir):
    return lambda x: x * 2
def batch_predict_fn(batch, model):
    x = batch["input"]
    note(x)
    if (x == -400).any():
        raise tb.RequestError("no -400, please")
    assert not (x == -500).any(), __file__
    return model(x)
""",
    "text": """
inputs, outputs = {"ids": tb.Input()}, {"codes": tb.Output(like="ids")}
def model_fn(model_dir):
    return None
def batch_input_fn(rows):
    return {"ids": [list(text.encode()) for text in rows["input"]]}
def batch_predict_fn(batch, model):
    note(batch["ids"])
    return batch["ids"]
def batch_output_fn(ids, batch):
    return {"codes": ids}
""",
    "reusing": """
BUFFER = torch.zeros(100, 1)
def model_fn(model_dir):
    return lambda x: x
def output_fn(prediction, accept):
    return BUFFER[: len(prediction)].copy_(prediction)
""",
    "unmasked": """
inputs = {"input": tb.Input(dims=(-1,), dtype="FP32")}
def model_fn(model_dir):
    return lambda x: x.mean(1)
""",
    "legacy": """
def model_fn(model_dir):
    return torch.nn.ReLU()
def input_fn(body, content_type):
    return torch.tensor(json.loads(body)["instances"])
def predict_fn(data, model):
    note(data)
    return model(data)
def output_fn(prediction, accept):
    return json.dumps({"predictions": prediction.tolist()}), "application/vnd.mine+json"
""",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    home = tmp_path_factory.mktemp("torchserve")
    write_files(HOST_PAGE, home / "page")
    models = {"docs": [home / "page" / "handler.py"]}
    for name, script in SCRIPTS.items():
        models[name] = [home / f"{name}.py"]
        head = HEAD.format(calls=str(home / "calls"))
        models[name][0].write_text(f"{head}{script}handle = handler(globals())\n")
    settings = "batchSize: 16\nmaxBatchDelay: 300\ntritonbatch:\n  max_rows: 100"
    with torchserve(home, models, settings) as url:
        yield home, url


@pytest.fixture
def post(server):
    home, url = server
    calls_in(home)

    def one(model, body, content_type=JSON, accept="*/*"):
        data = body if isinstance(body, bytes) else json.dumps(body)
        headers = {"Content-Type": content_type, "Accept": accept}
        return urllib3.PoolManager().request(
            "POST", url + model, body=data, headers=headers, timeout=60
        )

    def run(model, *requests):
        with ThreadPoolExecutor(16) as pool:
            return list(pool.map(lambda request: one(model, *request), requests)), calls_in(home)

    return run


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def test_fifty_rows_of_json_and_thirty_of_npy_run_as_eighty(post):
    a, b = ramp(50, 4), np.asfortranarray(ramp(30, 4, start=1000))
    (first, second), calls = post("rows", [a.tolist()], [npy(b), NPY, f"{NPY}, */*;q=0.1"])
    assert first.json() == {"output": (a * 2).tolist()}
    assert second.headers["content-type"] == NPY
    np.testing.assert_array_equal(np.load(io.BytesIO(second.data)), b * 2)
    assert calls == [[80, 4]]


def test_a_script_that_reads_its_padding_gets_the_answers_alone(post):
    answers, _ = post("unmasked", [[[2]]], [[[4, 5, 6]]], [[[6, 8]]])
    assert [each.json()["output"] for each in answers] == [[2], [5], [7]]


def test_output_fn_may_reuse_a_buffer(post):
    replies, _ = post("reusing", [[[1.0]]], [[[2.0]]], [[[3.0]]])
    assert [reply.json()["output"] for reply in replies] == [[[1]], [[2]], [[3]]]


def test_calls_stay_within_max_rows(post):
    (reply,), calls = post("rows", [npy(ramp(250, 2)), NPY])
    assert reply.json()["output"] == (ramp(250, 2) * 2).tolist()
    assert calls == [[100, 2], [100, 2], [50, 2]]


def test_a_bad_request_gets_its_own_400(post):
    huge = npy(ramp(1, 2)).replace(b"(1, 2), }         ", b"(9999999999, 2), }")
    bad = {
        "expected JSON": [b"[[1, 2"],
        "pickles are never read": [npy(np.array([{}], object)), NPY],
        "bytes of data": [huge, NPY],
        "damaged header": [b"\x93NUMPY junk", NPY],
        "could not be read": [npy(ramp(1, 2)).replace(b"(1, 2), }   ", b"(True, 2), }"), NPY],
        "no rows": [[]],
        "expected a list of rows": [{"input": 5}],
        "different shapes": [[[[1], [2, 3]]]],
        "no -400, please": [[[-400.0, 0.0]]],
    }
    (good, raised, *refused), _ = post(
        "rows", [[[1, 2.5], [3, 4]]], [[[-500.0, 0.0]]], *bad.values()
    )
    assert (good.status, good.json()) == (200, {"output": [[2, 5], [6, 8]]})
    assert (raised.status, "rows.py" in raised.data.decode()) == (500, False)
    for reply, words in zip(refused, bad, strict=True):
        assert (reply.status, reply.json()["code"]) == (400, "INVALID_ARG")
        assert words in reply.json()["error"]


def test_shapes_that_are_not_declared_ragged_are_never_padded(post):
    replies, calls = post("rows", [[[1, 2]]], [[[1, 2, 3]]])
    assert [reply.json()["output"] for reply in replies] == [[[2, 4]], [[2, 4, 6]]]
    assert sorted(calls) == [[1, 2], [1, 3]]


def test_hooks_pad_and_trim(post):
    (listed, plain), calls = post("text", [["a", "bcd"]], [b"hello", "text/plain"])
    assert listed.json() == {"codes": [[97, 0, 0], [98, 99, 100]]}
    assert plain.json() == {"codes": [list(b"hello")]}
    assert calls == [[3, 5]]


def test_an_existing_per_request_script_gets_one_call(post):
    (a, b, bad), calls = post(
        "legacy", [{"instances": [[1, -1]] * 3}], [{"instances": [[-2, 2]]}], [b"{"]
    )
    assert (a.json(), b.json()) == ({"predictions": [[1, 0]] * 3}, {"predictions": [[0, 2]]})
    assert (bad.status, a.headers["content-type"]) == (400, "application/vnd.mine+json")
    assert calls == [[4, 2]]


def test_the_example_in_the_docs(post):
    (a, b, misnamed), _ = post("docs", [{"x": [[1, 2], [3]]}], [[[4, 5, 6]]], [{"y": [[1]]}])
    assert (misnamed.status, "'x' is missing" in misnamed.json()["error"]) == (400, True)
    assert (a.json(), b.json()) == ({"total": [3, 3]}, {"total": [15]})
