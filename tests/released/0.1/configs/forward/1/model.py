import tritonbatch as tb


class TritonPythonModel(tb.Model):
    inputs = {"input_ids": tb.Input(pad=0, mask="attention_mask")}
    outputs = {"tokens": tb.Output(like="input_ids")}
    # Everything in the batch goes to that model under the same name.
    predict = tb.forward("forward_engine", dtypes={"attention_mask": "INT64"})
