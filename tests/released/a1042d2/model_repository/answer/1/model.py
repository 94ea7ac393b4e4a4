import numpy as np
from transformers import AutoModelForQuestionAnswering

import tritonbatch as tb

NAME = "distilbert/distilbert-base-cased-distilled-squad"
LONGEST = 15  # An answer has at most this many tokens.


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModelForQuestionAnswering.from_pretrained(NAME)
        self.net = tb.unpadded(net.to(self.device).eval())
        windows = tb.decode.tokens(NAME, after="question", max_length=384, stride=128, offsets=True)
        self.inputs = {"document": tb.Input(decode=windows, mask="mask")}

    def predict(self, batch):
        found = self.net(batch["document"], batch["mask"])
        rows = zip(found.start_logits.cpu().numpy(), found.end_logits.cpu().numpy(), strict=True)
        return {
            "best": [
                best_span(*row, each["document"])
                for row, each in zip(rows, batch.context, strict=True)
            ]
        }

    def fan_in(self, results):
        best = [max(results["best"][part], key=lambda span: span["score"]) for part in results.rows]
        return {"answer": [span["text"] for span in best]}


def best_span(starts, ends, window):
    places = np.flatnonzero(window["offsets"][:, 0] >= 0)  # These tokens are the document's.
    spans = [(a, b) for at, a in enumerate(places) for b in places[at : at + LONGEST]]
    first, last = max(spans, key=lambda span: starts[span[0]] + ends[span[1]], default=(0, 0))
    text = window["text"][window["offsets"][first, 0] : window["offsets"][last, 1]]
    return {"score": starts[first] + ends[last], "text": text}
