"""MiniLM on rows laid end to end. Only attention and pooling need to know where a row ends."""

import itertools

import torch
from torch.nn import functional
from transformers import AutoModel

import tritonbatch as tb

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def attend(attention, hidden, runs):
    """Self-attention within each row. Neighbouring rows of one length share a call."""
    parts = (attention.query(hidden), attention.key(hidden), attention.value(hidden))
    results = []
    for first, rows, length in runs:
        shape = (rows, length, attention.num_attention_heads, -1)
        heads = (part[first : first + rows * length].view(shape).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(*heads)
        results.append(mixed.transpose(1, 2).reshape(rows * length, -1))
    return torch.cat(results)


def encode(net, input_ids, offsets):
    """One embedding for each row of the packed `input_ids`."""
    lengths = offsets.diff().long()
    row = torch.repeat_interleave(lengths)
    position = torch.arange(len(input_ids), device=row.device) - offsets[row]
    runs, first = [], 0
    for length, run in itertools.groupby(lengths.tolist()):
        rows = len(list(run))
        runs.append((first, rows, length))
        first += rows * length

    tables = net.embeddings
    hidden = tables.word_embeddings(input_ids) + tables.position_embeddings(position)
    hidden = tables.LayerNorm(hidden + tables.token_type_embeddings.weight[0])
    for layer in net.encoder.layer:
        hidden = layer.attention.output(attend(layer.attention.self, hidden, runs), hidden)
        hidden = layer.output(layer.intermediate(hidden), hidden)
    total = hidden.new_zeros(len(lengths), hidden.shape[1]).index_add_(0, row, hidden)
    return functional.normalize(total)


class TritonPythonModel(tb.Model):
    inputs = {"input_ids": tb.Input(packed="offsets", bounds=(0, 30521))}

    def load(self):
        self.net = AutoModel.from_pretrained(NAME).to(self.device).eval()

    def check(self, request):
        length = request["input_ids"].shape[1]
        if not 1 <= length <= 512:
            raise tb.RequestError(f"input 'input_ids' has {length} tokens, expected 1 to 512")

    def predict(self, batch):
        return {"embedding": encode(self.net, **batch)}
