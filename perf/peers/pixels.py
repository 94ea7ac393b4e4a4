"""Pixels to logits. The parameter `net` is an ONNX file or a Hugging Face name, and `style` is
"loop" or "batch"."""

import json

import numpy as np
import triton_python_backend_utils as pb_utils


def load(net):
    if net.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(net, options)
        return lambda pixels: session.run(None, {"pixels": pixels})[0]

    import torch
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(net).eval()
    return torch.inference_mode()(lambda pixels: model(torch.from_numpy(pixels)).logits.numpy())


class TritonPythonModel:
    def initialize(self, args):
        parameters = json.loads(args["model_config"])["parameters"]
        self.classify = load(parameters["net"]["string_value"])
        self.batches = parameters["style"]["string_value"] == "batch"

    def execute(self, requests):
        images = [request.inputs()[0].as_numpy() for request in requests]
        if self.batches:
            ends = np.cumsum([len(each) for each in images])[:-1]
            answers = np.split(self.classify(np.concatenate(images)), ends)
        else:
            answers = map(self.classify, images)
        return [pb_utils.InferenceResponse([pb_utils.Tensor("logits", each)]) for each in answers]
