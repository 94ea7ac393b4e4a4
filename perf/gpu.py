"""The GPU benchmarks, one section in each process: `python -m perf.gpu SECTION [cpu]`.

They need no network, since their weights are random. The figures are printed as JSON, for
`perf.card`. With `cpu` a section only tries its own logic out, at small sizes.
"""

import copy
import dataclasses
import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.functional import normalize

import tritonbatch as tb

from .direct import Direct, DirectGenerator, tensor
from .kernel import numpy_loop
from .rounds import Figure, mixed_lengths, rates, ratio

DEVICE = torch.device("cpu" if "cpu" in sys.argv else "cuda:0")
IS_REAL = DEVICE.type == "cuda"
HALF = torch.bfloat16 if IS_REAL else torch.float32
SMALL = {"hidden_size": 64, "num_hidden_layers": 1, "intermediate_size": 64}
ENCODERS = {
    "MiniLM": {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536},
    "BERT-large": {"hidden_size": 1024, "num_hidden_layers": 24, "intermediate_size": 4096},
}
# These are the sizes of Llama 3.2 1B.
LLAMA = {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192}
LLAMA |= {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}


def race(rounds: int, **functions: Callable[[], Any]) -> dict[str, list[float]]:
    def finished(function: Callable[[], Any]) -> None:
        function()
        if IS_REAL:
            torch.cuda.synchronize(DEVICE)

    waited = {name: functools.partial(finished, each) for name, each in functions.items()}
    return rates(waited, rounds, 0.2) if IS_REAL else rates(waited, 1, 1e-3)


def collating() -> Iterator[Figure]:
    lengths = np.random.default_rng(0).integers(1400, 1501, 64)
    hosted = [{"x": np.ones((1, n, 512 if IS_REAL else 8), np.float32)} for n in lengths]
    # On the device the rows are wider, so that bandwidth and not Python limits the rate.
    resident = [{"x": torch.from_numpy(each["x"]).to(DEVICE).repeat(1, 1, 8)} for each in hosted]
    source, small = (tb.collate(each, device=DEVICE)["x"] for each in (resident, hosted))
    pinned = small.cpu().pin_memory() if IS_REAL else small.clone()
    target = torch.empty_like(source)

    def ten(function: Callable[[], Any]) -> Callable[[], None]:
        """They run back to back, as batches come on a busy server."""

        def repeated() -> None:
            for _ in range(10):
                function()

        return repeated

    found = race(
        7,
        ours=ten(lambda: tb.collate(hosted, device=DEVICE)),
        pinned=ten(lambda: small.copy_(pinned, non_blocking=True)),
        kernel=ten(lambda: tb.collate(resident, device=DEVICE)),
        device=ten(lambda: target.copy_(source)),
    )
    yield ratio("collate from the host, against a pinned copy", found["ours"], found["pinned"], 0.9)
    yield ratio(
        "collate on the device, against a copy there", found["kernel"], found["device"], 0.9
    )


def pooled(net: Any, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    hidden = net(input_ids=ids, attention_mask=mask).last_hidden_state
    return normalize((mask[:, None].to(hidden.dtype) @ hidden)[:, 0].float())


def encoder(name: str) -> Iterator[Figure]:
    """Both go from token ids on the host to embeddings on the host."""
    sizes = ENCODERS[name] if IS_REAL else SMALL
    heads = 12 if sizes["hidden_size"] == 384 else 16
    with DEVICE:
        config = transformers.BertConfig(**sizes, num_attention_heads=heads)
        net = transformers.BertModel(config).to(HALF).eval()

    class Embedder(tb.Model):
        inputs = {"x": tb.Input(mask="mask")}

        def load(self) -> None:
            self.net = tb.optimized(net)

        def predict(self, batch: tb.Batch) -> Any:
            return {"y": pooled(self.net, batch["x"], batch["mask"])}

    tensors = {
        "input": [tensor("x", "INT64", -1)],
        "output": [tensor("y", "FP32", config.hidden_size)],
    }
    model = Direct(Embedder(), {"max_batch_size": 256} | tensors, DEVICE)

    def ours(rows: list[np.ndarray]) -> np.ndarray:
        return np.concatenate([each["y"] for each in model.execute([{"x": r[None]} for r in rows])])

    @torch.inference_mode()
    def padded(rows: list[np.ndarray]) -> np.ndarray:
        return pooled(net, *(each.to(DEVICE) for each in numpy_loop(rows))).cpu().numpy()

    # Small batches are bound by the host's launches, and large ones by the device.
    for count in (32, 256) if IS_REAL else (4,):
        rows = [np.random.default_rng(n).integers(1000, 30000, n) for n in mixed_lengths(count)]
        for _ in range(20):  # The planner learns the cost.
            answers = ours(rows)
        assert (answers * padded(rows)).sum(1).min() > 0.99, "the embeddings differ"
        found = race(7, ours=lambda rows=rows: ours(rows), peer=lambda rows=rows: padded(rows))
        work = f"{name} in BF16, {count} rows of mixed lengths, against padded transformers"
        yield ratio(work, found["ours"], found["peer"], 2)


def decoder() -> Iterator[Figure]:
    sizes = LLAMA if IS_REAL else SMALL | {"vocab_size": 99, "num_attention_heads": 4}
    with DEVICE:
        config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, eos_token_id=None)
        net = transformers.LlamaForCausalLM(config).to(HALF).eval()
    count, new = (64, 64) if IS_REAL else (3, 4)
    random = np.random.default_rng(0)
    prompts = [random.integers(3, config.vocab_size, n).tolist() for n in mixed_lengths(count)]
    settings = transformers.GenerationConfig(max_new_tokens=new, pad_token_id=0)
    # On a CPU, a generator would take the weights away from the peers.
    model = DirectGenerator(net if IS_REAL else copy.deepcopy(net))

    def ours(prompts: list[list[int]]) -> list[list[int]]:
        return model.generate([(each, {"max_tokens": new}) for each in prompts])

    def plain(prompts: list[list[int]]) -> list[list[int]]:
        ids, mask = (t.flip(1).to(DEVICE) for t in numpy_loop([np.array(p[::-1]) for p in prompts]))
        return net.generate(ids, settings, attention_mask=mask)[:, -new:].tolist()

    def against(name: str, peer: Any, prompts: list[list[int]], target: float | None) -> Figure:
        pairs = list(zip(ours(prompts), peer(prompts), strict=True))
        assert all(len(a) == len(b) == new for a, b in pairs), "a text has ended early"
        found = race(3, ours=lambda: ours(prompts), peer=lambda: peer(prompts))
        tokens = ([rate * new * len(prompts) for rate in found[k]] for k in ("ours", "peer"))
        work = f"1B Llama in BF16, {len(prompts)} prompts, against {name}"
        figure = ratio(work, *tokens, target, "tokens/s")
        # Random weights leave many near ties, so whole texts need not agree.
        figure.detail += f"; {sum(a[0] == b[0] for a, b in pairs)} first tokens are the same"
        return figure

    yield against("generate()", plain, prompts[:1], None)
    yield against("generate()", plain, prompts, None)
    # It changes the network's attention, so it gets a copy, and it keeps its cache and its graphs.
    room = {} if IS_REAL else {"num_blocks": 16, "max_batch_tokens": 256}
    batching = transformers.ContinuousBatchingConfig(**room)
    with copy.deepcopy(net).continuous_batching_context_manager(
        settings, continuous_batching_config=batching
    ) as manager:

        def continuous(prompts: list[list[int]]) -> list[list[int]]:
            names = [manager.add_request(each, max_new_tokens=new) for each in prompts]
            results = (manager.get_result(timeout=60) for _ in names)
            made = {each.request_id: each.generated_tokens for each in results}
            return [made[name] for name in names]

        yield against("transformers' continuous batching", continuous, prompts, 2)


SECTIONS: dict[str, Callable[[], Iterator[Figure]]] = {
    "collate": collating,
    **{name: functools.partial(encoder, name) for name in ENCODERS},
    "Llama": decoder,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for made in SECTIONS[sys.argv[1]]():
        print(json.dumps(dataclasses.asdict(made)), flush=True)
