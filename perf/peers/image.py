"""JPEG to class, one request at a time."""

import io

import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from PIL import Image
from transformers import AutoModelForImageClassification

MEAN, SPREAD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


class TritonPythonModel:
    def initialize(self, args):
        net = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
        self.net = net.to(memory_format=torch.channels_last).eval()

    @torch.inference_mode()
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        images = [
            Image.open(io.BytesIO(file))
            .convert("RGB")
            .resize((224, 224), Image.Resampling.BILINEAR)
            for file in request.inputs()[0].as_numpy().flat
        ]
        pixels = (torch.from_numpy(np.stack(images)) / 255 - MEAN) / SPREAD
        probability, best = self.net(pixels.permute(0, 3, 1, 2)).logits.softmax(-1).max(-1)
        labels = np.array([[self.net.config.id2label[index]] for index in best.tolist()], object)
        return pb_utils.InferenceResponse(
            [
                pb_utils.Tensor("label", labels),
                pb_utils.Tensor("probability", probability[:, None].numpy()),
            ]
        )
