import torch
from transformers import AutoModel

import tritonbatch as tb

NAME = "sentence-transformers/all-MiniLM-L6-v2"  # your model goes here, as a name or a folder


class TritonPythonModel(tb.Model):
    def load(self):
        self.net = tb.unpadded(AutoModel.from_pretrained(NAME).to(self.device).eval())
        tokens = tb.decode.tokens(NAME, max_length=256, truncate=True)
        self.inputs = {"text": tb.Input(decode=tokens, mask="mask")}

    def predict(self, batch):
        hidden = self.net(input_ids=batch["text"], attention_mask=batch["mask"]).last_hidden_state
        total = batch["mask"][:, None].float() @ hidden  # the sum of each row's real tokens
        return {"embedding": torch.nn.functional.normalize(total[:, 0])}
