import torch
from transformers import AutoModel

import tritonbatch as tb

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class TritonPythonModel(tb.Model):
    inputs = {
        "input_ids": tb.Input(
            pad=0, mask="attention_mask", bounds=(0, 30521), min_length=1, max_length=512
        )
    }

    def load(self):
        self.net = tb.unpadded(AutoModel.from_pretrained(NAME).to(self.device).eval())

    def predict(self, batch):
        hidden = self.net(**batch).last_hidden_state
        total = batch["attention_mask"][:, None].float() @ hidden  # sums the real tokens
        return {"embedding": torch.nn.functional.normalize(total[:, 0])}
