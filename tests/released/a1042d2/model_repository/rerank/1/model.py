from transformers import AutoModelForSequenceClassification

import tritonbatch as tb

NAME = "cross-encoder/ms-marco-MiniLM-L6-v2"


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModelForSequenceClassification.from_pretrained(NAME)
        self.net = tb.unpadded(net.to(self.device).eval())
        pairs = tb.decode.tokens(NAME, after="query", types="types", truncate=True)
        self.inputs = {"passage": tb.Input(decode=pairs, mask="mask")}

    def fan_out(self, row):
        return {"query": [row["query"]] * len(row["passages"]), "passage": row["passages"]}

    def predict(self, batch):
        logits = self.net(batch["passage"], batch["mask"], token_type_ids=batch["types"]).logits
        return {"score": logits[:, 0]}

    def fan_in(self, results):
        return {"scores": [results["score"][part] for part in results.rows]}
