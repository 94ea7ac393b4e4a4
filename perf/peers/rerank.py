"""Scores one request at a time, with all of that request's passages in one padded call."""

import torch
import triton_python_backend_utils as pb_utils
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"


class TritonPythonModel:
    def initialize(self, args):
        self.net = AutoModelForSequenceClassification.from_pretrained(NAME).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)

    @torch.inference_mode()
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        (query,), passages = (
            [
                each.decode()
                for each in pb_utils.get_input_tensor_by_name(request, name).as_numpy()[0]
            ]
            for name in ("query", "passages")
        )
        pairs = self.tokenizer(
            [query] * len(passages), passages, padding=True, truncation=True, return_tensors="pt"
        )
        scores = self.net(**pairs).logits.T.numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("scores", scores)])
