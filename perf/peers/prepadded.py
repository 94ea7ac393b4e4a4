"""Embeds one request at a time, with the padding and the mask that its client sent."""

import torch
import triton_python_backend_utils as pb_utils
from transformers import AutoModel


class TritonPythonModel:
    def initialize(self, args):
        self.net = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2").eval()

    @torch.inference_mode()
    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        batch = {each.name(): torch.from_numpy(each.as_numpy()) for each in request.inputs()}
        total = batch["attention_mask"][:, None].float() @ self.net(**batch).last_hidden_state
        embedding = torch.nn.functional.normalize(total[:, 0]).numpy()
        return pb_utils.InferenceResponse([pb_utils.Tensor("embedding", embedding)])
