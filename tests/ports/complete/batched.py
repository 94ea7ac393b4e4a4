import numpy as np

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy", until="done")
    inputs = {
        "input_ids": tb.Input(trim="input_lengths"),
        "request_output_len": tb.Input(),
        "runtime_top_k": tb.Input(default=1),
    }
    outputs = {"token": tb.Output(dims=(-1,))}
    state = {"made": tb.State(dims=(-1,), dtype="INT32", side="left", lengths="count")}

    def predict(self, batch):
        total = batch["input_ids"].sum(1) + batch["made"].sum(1) + batch["runtime_top_k"]
        token, count = (total[:, None] % 97).astype(np.int32), batch["count"] + 1
        return {
            "token": token,
            "made": np.hstack([batch["made"], token]),
            "count": count,
            "done": count >= batch["request_output_len"][:, 0],
        }

    def fan_in(self, results):
        prompt = results.inputs["input_ids"][:, : results.inputs["input_lengths"][0]]
        ids = np.hstack([prompt, results["token"]])
        return {"output_ids": ids[:, None], "sequence_length": [[ids.shape[1]]]}
