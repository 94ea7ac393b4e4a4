"""Small networks with random weights, batches for them, and the comparison with each row alone."""

import os
import warnings

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from tritonbatch._networks.optimize import optimized

SIZES = {
    "vocab_size": 99,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    # Large weights make attention sharp, so that a token in the wrong place changes the answer.
    "initializer_range": 0.2,
}
ARCHITECTURES = {
    "bert": {},
    "distilbert": {"hidden_dim": 48},
    "roberta": {},
    "xlm-roberta": {},
    "electra": {"embedding_size": 16},
    "albert": {"embedding_size": 16},
    "modernbert": {"local_attention": 4, "cls_token_id": 0, "sep_token_id": 2},
    "gpt2": {},
    "llama": {"num_key_value_heads": 2},
    "mistral": {"num_key_value_heads": 1, "sliding_window": 3},
}
DECODERS = ("gpt2", "llama", "mistral")
HEADS = ("", "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
MASKS = {
    "right": ["111110000", "111111111", "100000000", "111110000", "110000000"],
    "left": ["000011111", "111111111", "000000001", "000011111"],
    "holes": ["101101110", "011111100", "000010000", "000000000"],
    "one padded row": ["001111110"],
    "one column": ["1", "0"],
}


def build(kind, head="", **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SIZES | ARCHITECTURES.get(kind, {}) | settings
    )
    with warnings.catch_warnings():
        # transformers applies torch.jit.script, which is deprecated, when it imports DeBERTa.
        warnings.simplefilter("ignore", DeprecationWarning)
        return getattr(transformers, f"AutoModel{head}").from_config(config).eval()


def batch(rows=MASKS["right"], vocabulary=99):
    mask = torch.tensor([list(map(int, row)) for row in rows])
    ids = torch.randint(3, vocabulary, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids, "attention_mask": mask}


def of_lengths(lengths, vocabulary=99):
    return batch([("1" * length).ljust(max(lengths), "0") for length in lengths], vocabulary)


def tensors(output):
    return {
        (name, index): item
        for name, value in output.items()
        for index, item in enumerate(value if isinstance(value, tuple) else [value])
        if isinstance(item, torch.Tensor)
    }


def assert_equals_alone(net, wrapped, inputs, atol=1e-4, **settings):
    mask = inputs["attention_mask"].bool()
    together = tensors(wrapped(**inputs, **settings))
    assert all(each.isfinite().all() for each in together.values())
    for row, real in enumerate(mask):
        if not real.any():
            continue
        alone = {n: v.expand(len(mask), *v.shape[1:])[row][real][None] for n, v in inputs.items()}
        expected = tensors(net(**alone, **settings))
        assert together.keys() == expected.keys()
        for key, found in together.items():
            per_token = found.ndim == 3 or key[0] in ("start_logits", "end_logits")
            found = found[row][real] if per_token else found[row]
            torch.testing.assert_close(found, expected[key][0], atol=atol, rtol=atol)


def method_of(wrapped):
    return wrapped._tb_operator.verdicts.method({})


def fix_races(monkeypatch, first=False):
    """The last and least plain way wins every race, or else the `first`."""

    def race(ways, *_):
        return {name: 1 + n if first else 1 / (1 + n) for n, name in enumerate(ways)}

    monkeypatch.setattr(optimized, "race", race)
    monkeypatch.setenv("TRITONBATCH_CACHE", os.devnull)


def distort(layer, change):
    """Gives a layer a fault that no hook reveals."""
    forward = type(layer).forward
    members = {"forward": lambda self, *args: change(forward(self, *args))}
    layer.__class__ = type("Distorted", (type(layer),), members)


def operations(net, inputs):
    with FlopCounterMode(display=False) as counter:
        net(**inputs)
    return counter.get_total_flops()
