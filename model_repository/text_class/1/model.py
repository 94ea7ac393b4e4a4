from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tritonbatch as tb

NAME = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVISION = "main"
MAX_LENGTH = 512  # A longer text is cut.


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModelForSequenceClassification.from_pretrained(
            NAME, revision=REVISION, dtype="float32"
        )
        self.net = tb.optimized(net.to(self.device))
        tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
        tokens = tb.decode.tokens(tokenizer, max_length=MAX_LENGTH, truncate=True)
        pad, ids = net.config.pad_token_id or 0, (0, net.config.vocab_size - 1)
        self.inputs = {"text": tb.Input(decode=tokens, mask="mask", pad=pad, bounds=ids)}

    def predict(self, batch):
        logits = self.net(input_ids=batch["text"], attention_mask=batch["mask"]).logits
        score, best = logits.softmax(-1).max(-1)
        return {"label": [self.net.config.id2label[n] for n in best.tolist()], "score": score}
