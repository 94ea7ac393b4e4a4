"""Streams greedy tokens with a key-value cache: for each request in turn, or for a whole list."""

import json

import numpy as np
import torch
import triton_python_backend_utils as pb_utils
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"


def value(request, name):
    return pb_utils.get_input_tensor_by_name(request, name).as_numpy().item()


class TritonPythonModel:
    def initialize(self, args):
        self.net = AutoModelForCausalLM.from_pretrained(NAME).eval()
        self.tokenizer = AutoTokenizer.from_pretrained(NAME, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.style = json.loads(args["model_config"])["parameters"]["style"]["string_value"]

    @torch.inference_mode()
    def execute(self, requests):
        for batch in [[each] for each in requests] if self.style == "loop" else [requests]:
            self.generate(batch)

    def generate(self, requests):
        """The batch stays as it is until its last row has finished, as in `generate()`."""
        prompts = [value(request, "prompt").decode() for request in requests]
        left = [value(request, "max_tokens") for request in requests]
        encoded = self.tokenizer(prompts, padding=True, return_tensors="pt")
        ids, mask, cache = encoded["input_ids"], encoded["attention_mask"], None
        while any(left):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            step = self.net(
                ids, cache, attention_mask=mask, position_ids=positions, logits_to_keep=1
            )
            ids, cache = step.logits.argmax(-1), step.past_key_values
            mask = torch.cat([mask, torch.ones_like(ids)], 1)
            for row, token in enumerate(ids[:, 0].tolist()):
                if left[row]:
                    left[row] = 0 if token == self.tokenizer.eos_token_id else left[row] - 1
                    self.send(requests[row], token, is_last=not left[row])

    def send(self, request, token, is_last):
        text = np.array([[self.tokenizer.decode(token)]], object)
        tensors = [pb_utils.Tensor("token", np.array([[token]])), pb_utils.Tensor("text", text)]
        flags = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL if is_last else 0
        request.get_response_sender().send(pb_utils.InferenceResponse(tensors), flags)
