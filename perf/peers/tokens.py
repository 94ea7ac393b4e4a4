"""A model.py without tritonbatch. The parameters `net` and `style` choose what it does."""

import json

import numpy as np
import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "roberta-base": "FacebookAI/roberta-base",
    "distilgpt2": "distilbert/distilgpt2",
}


def load(net):
    """A function from ids, and a mask if they are padded, to embeddings."""
    if net == "tiny":
        table = torch.randn(30522, 32, generator=torch.Generator().manual_seed(0))

        def embed(ids, mask=None):
            return normalize((table[ids] if mask is None else table[ids] * mask[..., None]).sum(1))

        return embed

    from transformers import AutoModel

    model = AutoModel.from_pretrained(NAMES[net], use_cache=False).eval()

    def embed(ids, mask=None):
        hidden = model(ids, attention_mask=mask).last_hidden_state
        return normalize(hidden.sum(1) if mask is None else (mask[:, None].float() @ hidden)[:, 0])

    return embed


def embed_padded(embed, rows):
    """Pads the rows to the longest, and embeds them in one call."""
    lengths = [row.shape[0] for row in rows]
    ids = pad_sequence(rows, batch_first=True)
    mask = None
    if min(lengths) < ids.shape[1]:
        mask = torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]
    return embed(ids, mask).numpy()


def embed_chunks(embed, rows, size):
    """Sorts the rows by length, and embeds `size` of them at a time."""
    order = sorted(range(len(rows)), key=lambda index: rows[index].shape[0])
    chunks = [order[first : first + size] for first in range(0, len(rows), size)]
    embeddings = [embed_padded(embed, [rows[index] for index in chunk]) for chunk in chunks]
    return np.concatenate(embeddings)[np.argsort(order)]


class TritonPythonModel:
    def initialize(self, args):
        import triton_python_backend_utils

        self.server = triton_python_backend_utils
        parameters = json.loads(args["model_config"])["parameters"]
        self.embed = load(parameters["net"]["string_value"])
        self.answer = getattr(self, parameters["style"]["string_value"])
        if "chunk_size" in parameters:
            self.chunk_size = int(parameters["chunk_size"]["string_value"])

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
        return self.by_rows(requests, lambda rows: embed_padded(self.embed, rows))

    def chunks(self, requests):
        return self.by_rows(requests, lambda rows: embed_chunks(self.embed, rows, self.chunk_size))

    def by_rows(self, requests, embed_rows):
        inputs = [self.ids(request) for request in requests]
        embeddings = embed_rows([row for ids in inputs for row in ids.unbind()])
        answers, first = [], 0
        for each in inputs:
            answers.append(embeddings[first : first + each.shape[0]])
            first += each.shape[0]
        return answers

    def empty(self, requests):
        return [np.zeros((1, 32), np.float32)] * len(requests)
