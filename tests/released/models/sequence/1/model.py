import tritonbatch as tb


class TritonPythonModel(tb.Model):
    """Adds up all the chunks of a sequence so far. Your own step goes into predict."""

    state = {"total": tb.State(dims=(1,), dtype="FP32", initial=0)}

    def predict(self, batch):
        # Chunks are padded with zeros, which add nothing. "total" is both the state and the output.
        return {"total": batch["total"] + batch["chunk"].sum(1, keepdim=True)}
