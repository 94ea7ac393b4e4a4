import numpy as np
from transformers import AutoModelForTokenClassification, AutoTokenizer

import tritonbatch as tb

NAME = "dslim/bert-base-NER"


class TritonPythonModel(tb.Model):
    outputs = {"tokens": tb.Output(like="text"), "labels": tb.Output(like="text")}

    def load(self):
        net = AutoModelForTokenClassification.from_pretrained(NAME)
        self.net = tb.unpadded(net.to(self.device).eval())
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.inputs = {"text": tb.Input(decode=tb.decode.tokens(tokenizer), mask="mask")}
        self.words = np.array(tokenizer.convert_ids_to_tokens(list(range(len(tokenizer)))))
        self.labels = np.array([label for _, label in sorted(self.net.config.id2label.items())])

    def predict(self, batch):
        return self.net(batch["text"], batch["mask"]).logits.argmax(-1)

    def postprocess(self, best, batch):
        ids = batch["text"].cpu().numpy()
        return {"tokens": self.words[ids], "labels": self.labels[best.cpu().numpy()]}
