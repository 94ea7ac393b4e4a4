"""MiniLM in FP16 on a GPU, from token ids on the host to embeddings on the host.

The network has MiniLM's shape and random weights, so nothing is downloaded.
"""

import importlib.util
from collections.abc import Iterator

import numpy as np
import torch
from torch.nn.functional import normalize

import tritonbatch as tb

from .peers.tokens import embed_padded
from .rounds import Figure, mixed_lengths, progress, rates, ratio


def minilm(device: torch.device) -> Iterator[Figure]:
    """On the CPU this is a dry run at a small size, which measures nothing."""
    if importlib.util.find_spec("transformers") is None:
        progress("MiniLM is left out, because transformers is not installed.")
        return
    from transformers import BertConfig, BertModel

    real = device.type == "cuda"
    torch.manual_seed(0)
    config = BertConfig(hidden_size=384, num_hidden_layers=6 if real else 1, intermediate_size=1536)
    net = BertModel(config).to(device, torch.float16 if real else torch.float32).eval()
    wrapped = tb.optimized(net)

    @torch.inference_mode()
    def embed(network: BertModel, ids: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
        mask = None if mask is None else mask.to(device)
        hidden = network(ids.to(device), mask).last_hidden_state
        total = hidden.sum(1) if mask is None else (mask[:, None].to(hidden.dtype) @ hidden)[:, 0]
        return normalize(total.float()).cpu()

    def race(rows: list[torch.Tensor]) -> dict[str, list[float]]:
        contenders = {
            "ours": lambda: embed_padded(lambda *batch: embed(wrapped, *batch), rows),
            "pad": lambda: embed_padded(lambda *batch: embed(net, *batch), rows),
            "loop": lambda: torch.cat([embed(net, row[None], None) for row in rows]).numpy(),
        }
        for peer in ("pad", "loop"):
            np.testing.assert_allclose(contenders["ours"](), contenders[peer](), atol=5e-3)
        return rates(contenders, 11, 0.2) if real else rates(contenders, 2, 0.01)

    # Small batches are bound by the host's launches, and large ones by the device.
    for count in (32, 256) if real else (4,):
        found = race([torch.randint(1000, 30000, (n,)) for n in mixed_lengths(count)])
        work = f"MiniLM in FP16, {count} rows of mixed lengths, optimized, against"
        yield ratio(f"{work} the loop", found["ours"], found["loop"])
        yield ratio(f"{work} pad-to-longest", found["ours"], found["pad"])
