"""Text to embedding, one request at a time."""

import torch
import triton_python_backend_utils as pb_utils
from transformers import AutoModel, AutoTokenizer

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class TritonPythonModel:
    def initialize(self, args):
        self.net = AutoModel.from_pretrained(NAME).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)

    @torch.inference_mode()
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        texts = [each.decode() for each in request.inputs()[0].as_numpy().flat]
        batch = self.tokenizer(
            texts, padding=True, truncation=True, max_length=256, return_tensors="pt"
        )
        total = (self.net(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
        embedding = torch.nn.functional.normalize(total).numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)])
