import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer

import tritonbatch as tb

NAME = "distilbert/distilbert-base-cased-distilled-squad"
REVISION = "main"
MAX_LENGTH, OVERLAP = 384, 128  # A longer document is read in windows.
LONGEST = 15  # An answer has at most this many tokens.


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModelForQuestionAnswering.from_pretrained(
            NAME, revision=REVISION, dtype="float32"
        )
        self.net = tb.optimized(net.to(self.device))
        tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
        sizes = {"max_length": MAX_LENGTH, "stride": OVERLAP}
        windows = tb.decode.tokens(
            tokenizer, after="question", types="token_type_ids", offsets=True, **sizes
        )
        self.inputs = {"document": tb.Input(decode=windows, mask="attention_mask")}

    def predict(self, batch):
        found = self.net(input_ids=batch.pop("document"), **batch)
        logits = torch.stack([found.start_logits, found.end_logits], 1).float().cpu()
        rows = zip(logits, batch.context, strict=True)
        return {"best": [best_span(each, context["document"]) for each, context in rows]}

    def fan_in(self, results):
        best = [max(results["best"][part], key=lambda span: span["score"]) for part in results.rows]
        return {name: [span[name] for span in best] for name in best[0]}


def best_span(logits, window):
    """Its score is the chance of its start times that of its end."""
    offsets = window["offsets"]
    is_document = torch.as_tensor(offsets[:, 0] >= 0)
    is_possible = is_document.index_fill(0, torch.tensor(0), True)  # The first means "no answer".
    chances = logits[:, : len(offsets)].masked_fill(~is_possible, -torch.inf).softmax(-1)
    spans = torch.outer(*(chances * is_document)).triu().tril(LONGEST - 1)
    first, last = divmod(int(spans.argmax()), len(spans))
    start, end = max(int(offsets[first, 0]), 0), max(int(offsets[last, 1]), 0)
    answer = window["text"][start:end]
    return {"answer": answer, "score": float(spans.max()), "start": start, "end": end}
