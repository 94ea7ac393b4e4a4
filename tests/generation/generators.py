"""Small networks that generate, a tokenizer of single bytes, and model folders that serve them."""

import json

import torch
import transformers
from harness import ROOT, write_model
from small_networks import build
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<s>", "<pad>", "</s>", "<unk>"]
COMMON = {"vocab_size": 260, "max_position_embeddings": 160}
DECODERS = {
    "gpt2": {},
    "llama": {},
    "qwen2": {"num_key_value_heads": 2},
    "mistral": {"sliding_window": 20},
}
TWO_PARTS = {
    "decoder_layers": 2,
    "decoder_attention_heads": 4,
    "decoder_ffn_dim": 48,
    "encoder_ffn_dim": 48,
    "decoder_start_token_id": 0,
    "init_std": 0.3,
}
TRANSLATORS = {
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 2, "decoder_start_token_id": 1},
    "bart": TWO_PARTS,
}
BLOCK_BYTES = 16 * 2 * 2 * 2 * 8 * 4  # One block of the small Llama's cache.
CHAT = "{% for each in messages %}[{{ each.role }}]{{ each.content }}{% endfor %}[assistant]"
TIDYING = {
    "clean_up_tokenization_spaces": True,
    "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output": True,
}
SOURCE = """
import json
from pathlib import Path

import transformers

import tritonbatch as tb

HERE = Path(__file__).parent


class TritonPythonModel(tb.Generator):
    options = tb.Options({options})

    def load(self):
        self.net = transformers.{kind}.from_pretrained(HERE)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(HERE)
{more}
"""


def byte_tokenizer():
    symbols = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({each: n for n, each in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT)


TOKENIZER = byte_tokenizer()


def network(kind, **settings):
    if kind in TRANSLATORS:
        return build(kind, "ForSeq2SeqLM", **COMMON | TRANSLATORS[kind] | settings)
    return build(kind, "ForCausalLM", **COMMON | DECODERS.get(kind, {}) | settings)


def write_generator(directory, net, options="", more="", config=None):
    """By default, with the config of the chat template."""
    config = config or (ROOT / "configs" / "chat" / "config.pbtxt").read_text()
    write_model(
        directory, config, SOURCE.format(kind=type(net).__name__, options=options, more=more)
    )
    net.save_pretrained(directory / "1")
    TOKENIZER.save_pretrained(directory / "1")
    return directory


def ask(prompt, **settings):
    settings = json.dumps({"max_tokens": 12} | settings)
    return {
        "text_input": [prompt],
        "sampling_parameters": [settings],
        "exclude_input_in_output": [True],
    }


def text_of(answer):
    return answer["text_output"].item().decode()


def new_tokens(net, prompt, max_tokens=12, **arguments):
    ids = torch.tensor([TOKENIZER.encode(prompt)])
    mask = torch.ones_like(ids)
    found = net.generate(ids, attention_mask=mask, max_new_tokens=max_tokens, **arguments)[0]
    return found[1 if net.config.is_encoder_decoder else ids.shape[1] :].tolist()


def generated(net, prompt, max_tokens=12, **arguments):
    """What `generate()` gives for this prompt alone."""
    tokens = new_tokens(net, prompt, max_tokens, **arguments)
    return TOKENIZER.decode(tokens, skip_special_tokens=True)
