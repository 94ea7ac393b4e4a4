from torch.nn import functional
from transformers import AutoModel, AutoTokenizer

import tritonbatch as tb

NAME = "sentence-transformers/all-MiniLM-L6-v2"
REVISION = "main"
MAX_LENGTH = 256  # A longer text is cut.


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModel.from_pretrained(NAME, revision=REVISION, dtype="float32")
        self.net = tb.optimized(net.to(self.device))
        ids = (0, net.config.vocab_size - 1)
        tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
        tokens = tb.decode.tokens(tokenizer, max_length=MAX_LENGTH, truncate=True)
        self.inputs = {"text": tb.Input(decode=tokens, mask="mask", bounds=ids)}

    def predict(self, batch):
        hidden = self.net(input_ids=batch["text"], attention_mask=batch["mask"]).last_hidden_state
        mask = batch["mask"][..., None]
        vectors = (hidden * mask).sum(1) / mask.sum(1)
        vectors = functional.normalize(vectors)
        return {"embedding": vectors, "num_input_tokens": mask.sum(1)}
