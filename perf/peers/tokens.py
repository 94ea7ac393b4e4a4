"""A model.py without tritonbatch. The parameters `net` and `style` choose what it does."""

import json

import numpy as np
import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def load(net):
    """A function from ids, and a mask if they are padded, to embeddings."""
    if net == "minilm":
        from transformers import AutoModel

        model = AutoModel.from_pretrained(NAME).eval()
    else:
        table = torch.randn(30522, 32, generator=torch.Generator().manual_seed(0))

    def embed(ids, mask=None):
        hidden = model(ids, mask).last_hidden_state if net == "minilm" else table[ids]
        return normalize((hidden if mask is None else hidden * mask[..., None]).sum(1))

    return embed


class TritonPythonModel:
    def initialize(self, args):
        import triton_python_backend_utils

        self.server = triton_python_backend_utils
        parameters = json.loads(args["model_config"])["parameters"]
        self.embed = load(parameters["net"]["string_value"])
        self.answer = getattr(self, parameters["style"]["string_value"])

    def execute(self, requests):
        with torch.inference_mode():
            answers = self.answer(requests)
        tensor, response = self.server.Tensor, self.server.InferenceResponse
        return [response([tensor("embedding", answer)]) for answer in answers]

    def ids(self, request):
        return torch.from_numpy(
            self.server.get_input_tensor_by_name(request, "input_ids").as_numpy()
        )

    def loop(self, requests):
        return [self.embed(self.ids(request)).numpy() for request in requests]

    def pad(self, requests):
        inputs = [self.ids(request) for request in requests]
        rows = [row for ids in inputs for row in ids.unbind()]
        lengths = [row.shape[0] for row in rows]
        ids = pad_sequence(rows, batch_first=True)
        mask = None
        if min(lengths) < ids.shape[1]:
            mask = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
        embeddings = self.embed(ids, mask).numpy()
        answers, first = [], 0
        for each in inputs:
            answers.append(embeddings[first : first + each.shape[0]])
            first += each.shape[0]
        return answers

    def empty(self, requests):
        return [np.zeros((1, 32), np.float32)] * len(requests)
