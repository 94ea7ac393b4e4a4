"""Serves MiniLM and the tiny model on PyTriton: pytriton_server.py HTTP_PORT GRPC_PORT TOKEN."""

import sys

import numpy as np
import torch
from pytriton.decorators import batch
from pytriton.model_config import ModelConfig, Tensor
from pytriton.triton import Triton, TritonConfig, TritonSecurityConfig
from tokens import load

import tritonbatch as tb
from tritonbatch.hosts.pytriton import batched

minilm, tiny = load("minilm"), load("tiny")
ids = [Tensor(name="input_ids", dtype=np.int64, shape=(-1,))]
wide, narrow = ([Tensor(name="embedding", dtype=np.float32, shape=(n,))] for n in (384, 32))


@torch.inference_mode()
def per_request(requests):
    return [{"embedding": minilm(torch.tensor(each["input_ids"])).numpy()} for each in requests]


@batch
def stacked(input_ids):
    with torch.inference_mode():
        return {"embedding": tiny(torch.tensor(input_ids)).numpy()}


http, grpc, token = sys.argv[1:]
config = TritonConfig(
    http_address="127.0.0.1",
    http_port=int(http),
    grpc_address="127.0.0.1",
    grpc_port=int(grpc),
    allow_metrics=False,
)
with Triton(config=config, security_config=TritonSecurityConfig(access_token=token)) as triton:
    ours = batched(
        lambda rows: {"embedding": minilm(rows["input_ids"], rows["mask"])},
        ids,
        wide,
        ModelConfig(max_batch_size=32),
        inputs={"input_ids": tb.Input(mask="mask", bounds=(0, 30521))},
    )
    triton.bind("ours", **ours)
    triton.bind("loop", per_request, ids, wide, config=ModelConfig(max_batch_size=32))
    triton.bind("stacked", stacked, ids, narrow, config=ModelConfig(max_batch_size=128))
    ours_tiny = batched(
        lambda rows: {"embedding": tiny(rows["input_ids"], rows["mask"])},
        ids,
        narrow,
        ModelConfig(max_batch_size=128),
        inputs={"input_ids": tb.Input(mask="mask", bounds=(0, 30521))},
    )
    triton.bind("ours_tiny", **ours_tiny)
    triton.serve()
