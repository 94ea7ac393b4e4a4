import tritonbatch as tb


class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy")
    inputs = {"encoder_out": tb.Input(trim="encoder_out_lens")}
    outputs = {"OUTPUT0": tb.Output(dims=(-1,))}

    def predict(self, batch):
        tokens = batch["encoder_out"].argmax(2)  # Padding gives 0, which is the blank.
        return {"OUTPUT0": [[f"word{each}" for each in row if each] for row in tokens]}
