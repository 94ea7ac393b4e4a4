import json
import statistics

from transformers import AutoModelForTokenClassification, AutoTokenizer

import tritonbatch as tb

NAME = "dslim/bert-base-NER"
MAX_LENGTH = 512  # A longer text is refused.


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModelForTokenClassification.from_pretrained(NAME, dtype="float32")
        self.net = tb.optimized(net.to(self.device))
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        tokens = tb.decode.tokens(tokenizer, max_length=MAX_LENGTH, offsets=True)
        ids = (0, net.config.vocab_size - 1)
        self.inputs = {"text": tb.Input(decode=tokens, mask="mask", bounds=ids)}

    def predict(self, batch):
        logits = self.net(input_ids=batch["text"], attention_mask=batch["mask"]).logits
        scores, best = logits.softmax(-1).max(-1)
        rows = zip(batch.context, best.tolist(), scores.tolist(), strict=True)
        return {"entities": [json.dumps(self.merged(note["text"], *row)) for note, *row in rows]}

    def merged(self, note, best, scores):
        """Neighbouring tokens with one tag are one entity, unless a label says that one begins."""
        found = []
        for (start, end), number, score in zip(
            note["offsets"].tolist(), best, scores, strict=False
        ):
            label = self.net.config.id2label[number]
            tag = label[2:] if label[:2] in ("B-", "I-") else label
            if start < 0:  # A special token.
                continue
            if not found or found[-1]["entity_group"] != tag or label.startswith("B-"):
                found.append({"entity_group": tag, "score": [], "start": start})
            found[-1] |= {"end": end, "word": note["text"][found[-1]["start"] : end]}
            found[-1]["score"].append(score)
        named = [each for each in found if each["entity_group"] != "O"]
        return [each | {"score": statistics.fmean(each["score"])} for each in named]
