"""A TorchServe handler that calls MiniLM once for each request."""

import json

import torch
from tokens import load

embed = load("minilm")


@torch.inference_mode()
def handle(data, context):
    if data is None:
        return None
    rows = (torch.tensor(request["body"]["input_ids"]) for request in data)
    return [json.dumps({"embedding": embed(ids).tolist()}) for ids in rows]
