import tritonbatch as tb


class TritonPythonModel(tb.Model):
    """Counts down from each row's start. Your own step goes into predict."""

    inputs = {"start": tb.Input(bounds=(1, 100))}
    state = {"taken": tb.State(dims=(1,), dtype="INT64", initial=0)}
    options = tb.Options(until="done", max_steps=100)

    def predict(self, batch):
        value = batch["start"] - batch["taken"]
        return {"value": value, "taken": batch["taken"] + 1, "done": value[:, 0] <= 1}
