import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tritonbatch as tb

NAME = "distilbert/distilgpt2"
BYTE_OF = {letter: byte for byte, letter in bytes_to_unicode().items()}


class TritonPythonModel(tb.Model):
    options = tb.Options(until="done", max_steps=512)
    # The first step gets the whole prompt, and each later one the token that came before it.
    state = {
        "prompt": tb.State(dims=(-1,), dtype="INT64", side="left", mask="new"),
        "max_tokens": tb.State(dims=(1,), dtype="INT32"),
        "cache": tb.State(dims=(6, 2, 12, -1, 64), dtype="FP32", side="left", mask="seen"),
    }

    def load(self):
        self.net = AutoModelForCausalLM.from_pretrained(NAME).to(self.device).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME)
        tokens = tb.decode.tokens(self.tokenizer, max_length=512)
        self.inputs = {
            "prompt": tb.Input(decode=tokens, side="left", mask="new", min_length=1),
            "max_tokens": tb.Input(default=16, bounds=(1, 512)),
        }

    def predict(self, batch):
        seen = torch.cat([batch["seen"], batch["new"]], 1)
        positions = (seen.cumsum(1) - 1).clamp(min=0)[:, -batch["new"].shape[1] :]
        cache = DynamicCache([tuple(layer.unbind(1)) for layer in batch["cache"].unbind(1)])
        token = self.net(
            batch["prompt"], cache, attention_mask=seen, position_ids=positions, logits_to_keep=1
        ).logits.argmax(-1)
        layers = [each for layer in cache.layers for each in (layer.keys, layer.values)]
        left = batch["max_tokens"] - 1
        # A token may end inside a character, so the text is sent as bytes for the client to join.
        pieces = self.tokenizer.convert_ids_to_tokens(token[:, 0].tolist())
        return {
            "token": token,
            "text": [bytes(map(BYTE_OF.get, piece)) for piece in pieces],
            "done": (left == 0) | (token == self.tokenizer.eos_token_id),
            "prompt": token,
            "new": torch.ones_like(token),
            "max_tokens": left,
            "cache": torch.stack(layers, 1).unflatten(1, (-1, 2)),
            "seen": seen,
        }
