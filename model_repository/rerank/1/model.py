from transformers import AutoModelForSequenceClassification, AutoTokenizer

import tritonbatch as tb

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"
REVISION = "main"
MAX_LENGTH = 512  # A longer pair is cut.


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModelForSequenceClassification.from_pretrained(
            NAME, revision=REVISION, dtype="float32"
        )
        self.net = tb.optimized(net.to(self.device))
        tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
        pairs = tb.decode.tokens(
            tokenizer, after="query", types="token_type_ids", max_length=MAX_LENGTH, truncate=True
        )
        pad, ids = net.config.pad_token_id or 0, (0, net.config.vocab_size - 1)
        self.inputs = {
            "passage": tb.Input(decode=pairs, mask="attention_mask", pad=pad, bounds=ids)
        }

    def fan_out(self, row):
        return {"query": [row["query"]] * len(row["passages"]), "passage": row["passages"]}

    def predict(self, batch):
        logits = self.net(input_ids=batch.pop("passage"), **batch).logits
        return {"score": logits[:, 0], "tokens": batch["attention_mask"].sum(1)}

    def fan_in(self, results):
        return {
            "scores": [results["score"][part] for part in results.rows],
            "num_input_tokens": [int(results["tokens"][part].sum()) for part in results.rows],
        }
