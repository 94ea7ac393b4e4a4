"""JPEG to class, one request at a time or, with the parameter `style`, a list at a time.

Files are decoded ahead, on a thread for each core.
"""

import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from PIL import Image
from transformers import AutoModelForImageClassification

MEAN, SPREAD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def decode(files):
    arrays = []
    for file in files:
        image = Image.open(io.BytesIO(file))
        image.draft("RGB", (224, 224))
        arrays.append(image.convert("RGB").resize((224, 224), Image.Resampling.BILINEAR))
    return np.stack(arrays)


class TritonPythonModel:
    def initialize(self, args):
        net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        self.net = net.to(memory_format=torch.channels_last).eval()
        parameters = json.loads(args["model_config"])["parameters"]
        if "optimized" in parameters:
            import tritonbatch

            self.net = tritonbatch.optimized(net)
        self.batches = "style" in parameters
        self.pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))

    @torch.inference_mode()
    def execute(self, requests):
        files = [request.inputs()[0].as_numpy().flatten() for request in requests]
        images = self.pool.map(decode, files)
        if not self.batches:
            return [self.response(*self.classify(each)) for each in images]
        ends = np.cumsum([len(each) for each in files])[:-1]
        labels, probabilities = self.classify(np.concatenate(list(images)))
        return list(map(self.response, np.split(labels, ends), np.split(probabilities, ends)))

    def classify(self, images):
        pixels = (torch.from_numpy(images) / 255 - MEAN) / SPREAD
        probability, best = self.net(pixels.permute(0, 3, 1, 2)).logits.softmax(-1).max(-1)
        labels = np.array([[self.net.config.id2label[index]] for index in best.tolist()], object)
        return labels, probability[:, None].numpy()

    def response(self, labels, probabilities):
        tensors = [pb_utils.Tensor("label", labels), pb_utils.Tensor("probability", probabilities)]
        return pb_utils.InferenceResponse(tensors)
