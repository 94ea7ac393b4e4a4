"""User code may change what it is given and reuse what it returns, at no cost to any answer."""

import json
import textwrap

import numpy as np
import pytest
from harness import failed, model_files, same, write_model

from tritonbatch.testing import LocalModel, Request

PRELUDE = """
buffer = np.zeros((100, 1), np.float32)
def refuse(self, values):
    if min(values) < 0:
        raise tb.RequestError("negative")
def into_buffer(self, values):
    self.refuse(values)
    self.buffer[: len(values), 0] = values
    return self.buffer[: len(values)]
def arrays(self, items):
    return [np.float32([float(item)]) for item in items]
"""
# Each doubles the number in a text, and raises on a batch that holds a negative one.
MODELS = {
    "preprocess reuses a buffer": """
        def preprocess(self, rows): return {"x": self.into_buffer([*map(float, rows["x"])])}
        def predict(self, batch): return {"y": batch["x"] * 2}
        """,
    "context refers to a buffer": """
        def preprocess(self, rows):
            for context, row in zip(rows.context, self.into_buffer([*map(float, rows["x"])])):
                context["row"] = row
            return {"x": [0] * len(rows.context)}
        def predict(self, batch): return {"y": [each["row"] * 2 for each in batch.context]}
        """,
    "a decoder reuses a buffer": """
        def decode(self, items): return self.into_buffer([*map(float, items)])
        def load(self): self.inputs = {"x": tb.Input(decode=self.decode)}
        def predict(self, batch): return {"y": batch["x"] * 2}
        """,
    "preprocess changes decoded arrays": """
        def load(self): self.inputs = {"x": tb.Input(decode=self.arrays)}
        def preprocess(self, rows):
            for row in rows["x"]:
                row *= 2
            self.refuse(rows["x"])
            return rows
        def predict(self, batch): return {"y": batch["x"]}
        """,
    "preprocess changes decoded objects": """
        inputs = {"x": tb.Input(decode=lambda items: [{"v": [float(item)]} for item in items])}
        def preprocess(self, rows):
            values = [row["v"].pop() for row in rows["x"]]
            self.refuse(values)
            return {"x": values}
        def predict(self, batch): return {"y": batch["x"] * 2}
        """,
    "predict changes decoded objects": """
        inputs = {"x": tb.Input(decode=tb.decode.json(backend=lambda item: {"v": float(item)}))}
        def predict(self, batch):
            for row in batch["x"].flat:
                row["v"] *= 2
            self.refuse([row["v"] for row in batch["x"].flat])
            return {"y": [row["v"] for row in batch["x"].flat]}
        """,
    "predict changes the context": """
        def preprocess(self, rows):
            for context, text in zip(rows.context, rows["x"]):
                context["stack"], context["cycle"] = [float(text)], [context]
            return {"x": [0] * len(rows.context)}
        def predict(self, batch):
            values = [each["cycle"][0]["stack"].pop() * 2 for each in batch.context]
            self.refuse(values)
            return {"y": values}
        """,
}


@pytest.mark.parametrize(
    "options", ["", "allowed_rows=[8]", "group_by='k'", "scheduler='preemptive'"]
)
@pytest.mark.parametrize("kind", MODELS)
def test_answers_survive_retries_filler_and_waiting(local, kind, options):
    body = f"{PRELUDE}options = tb.Options({options}){textwrap.dedent(MODELS[kind])}"
    model = local("x BYTES [1]", "y FP32 [1]", body, max_batch_size=4)
    values = [1, 2, -3, 4, 5, 6, 7]
    results = model.execute([Request({"x": str(n)}, parameters={"k": n % 2}) for n in values])
    failed(results.pop(2), "INVALID_ARG", "negative")
    same(np.concatenate([each["y"] for each in results]), [[2], [4], [8], [10], [12], [14]])


SCRIPTS = {
    "input_fn reuses a buffer": """
        buffer = torch.zeros(2, 1)
        def input_fn(body, content_type): return buffer.copy_(torch.tensor(json.loads(body)))
        def predict_fn(data, model): return data * 2
        def output_fn(rows, accept): return json.dumps(rows.tolist())
        """,
    "predict reuses its rows": """
        options, row = tb.Options(max_rows=1), [0]
        def predict_fn(data, model):
            row[0] = data.item() * 2
            return [{"v": row}]
        def output_fn(rows, accept): return json.dumps([each["v"] for each in rows])
        """,
    "output_fn changes what the model keeps": """
        kept = torch.ones(4, 1)
        def predict_fn(data, model): return data, kept[: len(data)]
        def output_fn(pair, accept): return json.dumps((pair[0] * pair[1].mul_(2)).tolist())
        """,
}


@pytest.mark.parametrize("kind", SCRIPTS)
def test_per_request_functions_may_do_the_same(tmp_path, kind):
    config, source = model_files("x BYTES [1]", "y BYTES [1]", "pass", arrays="torch")
    source += "import torch\ndef model_fn(model_dir): pass\n"
    source += "def input_fn(body, kind): return json.loads(body)"
    source += f"{textwrap.dedent(SCRIPTS[kind])}TritonPythonModel = tb.script(globals())"
    with LocalModel(write_model(tmp_path / "m", config, source)) as model:
        for _ in range(2):
            results = model.execute([{"x": "[[1], [2]]"}, {"x": "[[3], [4]]"}])
            assert [json.loads(each["y"].item()) for each in results] == [[[2], [4]], [[6], [8]]]


def test_parameters_that_a_hook_sets_reach_no_other_request(deploy):
    body = """
    def check(self, request):
        note({}, seen=request.parameters.setdefault("first", request["x"].item()))
    def predict(self, batch):
        return {"y": batch["x"] * 0 + batch.parameters.setdefault("first", batch["x"].item())}
    """
    model = deploy("x INT64 [1]", "y INT64 [1]", body, batching="")
    assert [model.infer({"x": [value]})["y"].item() for value in (7, 8)] == [7, 8]
    assert [call["seen"] for call in model.calls()] == [7, 8]
