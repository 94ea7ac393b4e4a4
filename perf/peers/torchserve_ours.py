"""The same model through tritonbatch's TorchServe handler."""

from tokens import load

import tritonbatch as tb
from tritonbatch.hosts.torchserve import handler

inputs = {"input_ids": tb.Input(mask="mask", bounds=(0, 30521))}
outputs = {"embedding": tb.Output()}


def model_fn(model_dir):
    return load("minilm")


def batch_predict_fn(batch, model):
    return {"embedding": model(batch["input_ids"], batch["mask"])}


handle = handler(globals())
