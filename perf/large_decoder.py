"""A Llama of 1.0 billion random weights, so that nothing is tuned to a model that is only small."""

from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

from . import decoders, engines
from .generator import CHAT
from .rounds import Figure, sized

# These are the layers of Llama 3.2 1B, with SmolLM2's vocabulary.
SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "head_dim": 64}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8}


def checkpoint() -> Path:
    layers = sized(16, 1)
    if not (folder := engines.PEERS / "models" / f"llama-{layers}").exists():
        config = transformers.AutoConfig.from_pretrained(CHAT, num_hidden_layers=layers, **SIZES)
        with torch.device("meta"):
            net = transformers.LlamaForCausalLM(config).bfloat16()
        net.to_empty(device="cpu").tie_weights()
        pattern = 0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))
        for weight in net.parameters():
            values = pattern.bfloat16().repeat(weight.numel() // len(pattern) + 1)
            weight.data = values[: weight.numel()].view(weight.shape) + (weight.ndim == 1)
        net.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(CHAT).save_pretrained(folder)
    return folder


def run() -> Iterator[Figure]:
    folder = checkpoint()
    with decoders.contenders(folder, folder.name, 2, has_openvino=False) as all_of:
        for work, rounds in (("one caller", 2), ("16 short", 1)):
            yield from decoders.race("1B Llama, 2 threads", all_of, work, rounds, {})
