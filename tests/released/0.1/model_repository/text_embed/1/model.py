import torch
from transformers import AutoModel

import tritonbatch as tb

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class TritonPythonModel(tb.Model):
    def load(self):
        self.net = AutoModel.from_pretrained(NAME).to(self.device).eval()
        tokens = tb.decode.tokens(NAME, max_length=256, truncate=True)
        self.inputs = {"text": tb.Input(decode=tokens, mask="mask")}

    def predict(self, batch):
        hidden = self.net(batch["text"], batch["mask"]).last_hidden_state
        total = (hidden * batch["mask"][..., None]).sum(1)
        return {"embedding": torch.nn.functional.normalize(total)}
