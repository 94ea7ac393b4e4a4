import json

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy", join="stack")
    inputs = {"sizes": tb.Input(pad=999)}
    outputs = {"output": tb.Output(dims=())}

    def preprocess(self, rows):
        for texts, context in zip(rows["CONTEXT"], rows.context, strict=True):
            context["words"] = texts[0].decode().split()
        return {
            "sizes": [list(map(len, context["words"])) for context in rows.context],
            "asked": [len(texts[0].decode()) for texts in rows["QUESTION"]],
        }

    def predict(self, batch):
        best = abs(batch["sizes"] - batch["asked"][:, None]).argmin(1)
        found = zip(batch.context, best, strict=True)
        return {"output": [json.dumps({"answer": row["words"][at]}) for row, at in found]}
