"""A model.py with hand-written batching. The parameters `net` and `style` choose what it does.

With the parameter `optimized` it runs the same network as our model, so that only batching differs.
"""

import json

import numpy as np
import torch
from torch.nn.functional import normalize
from torch.nn.utils.rnn import pad_sequence

NAMES = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "roberta-base": "FacebookAI/roberta-base",
    "distilgpt2": "distilbert/distilgpt2",
}


def load_onnx():
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(file, options)

    def embed(ids, mask=None):
        ids = ids.numpy()
        mask = np.ones_like(ids) if mask is None else mask.numpy().astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (hidden,) = session.run(None, inputs)
        return normalize(torch.from_numpy((mask[:, None].astype(np.float32) @ hidden)[:, 0]))

    return embed


def load(net, optimized=False):
    """A function from ids, and a mask if they are padded, to embeddings."""
    if net == "onnx":
        return load_onnx()
    if net == "tiny":
        table = torch.randn(30522, 32, generator=torch.Generator().manual_seed(0))

        def embed(ids, mask=None):
            return normalize((table[ids] if mask is None else table[ids] * mask[..., None]).sum(1))

        return embed

    from transformers import AutoModel

    model = AutoModel.from_pretrained(NAMES[net]).eval()
    model.config.use_cache = False
    if optimized:
        import tritonbatch

        model = tritonbatch.optimized(model)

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
        self.embed = load(parameters["net"]["string_value"], "optimized" in parameters)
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
