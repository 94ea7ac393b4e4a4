import torch
from transformers import AutoModel

import tritonbatch as tb

NAME = "sentence-transformers/all-MiniLM-L6-v2"


class TritonPythonModel(tb.Model):
    def load(self):
        self.net = tb.unpadded(AutoModel.from_pretrained(NAME).to(self.device).eval())
        tokens = tb.decode.tokens(NAME, max_length=256, truncate=True)
        self.inputs = {"text": tb.Input(decode=tokens, mask="mask")}

    def predict(self, batch):
        hidden = self.net(batch["text"], batch["mask"]).last_hidden_state
        total = batch["mask"][:, None].float() @ hidden  # sums the real tokens
        return {"embedding": torch.nn.functional.normalize(total[:, 0])}
