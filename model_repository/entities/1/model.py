import json
import statistics

from transformers import AutoModelForTokenClassification, AutoTokenizer

import tritonbatch as tb

NAME = "dslim/bert-base-NER"
REVISION = "main"
MAX_LENGTH = 512  # A longer text is refused.


class TritonPythonModel(tb.Model):
    def load(self):
        net = AutoModelForTokenClassification.from_pretrained(
            NAME, revision=REVISION, dtype="float32"
        )
        self.net = tb.optimized(net.to(self.device))
        self.tokenizer = AutoTokenizer.from_pretrained(NAME, revision=REVISION)
        tokens = tb.decode.tokens(self.tokenizer, max_length=MAX_LENGTH, offsets=True)
        ids = (0, net.config.vocab_size - 1)
        self.inputs = {"text": tb.Input(decode=tokens, mask="mask", bounds=ids)}

    def predict(self, batch):
        logits = self.net(input_ids=batch["text"], attention_mask=batch["mask"]).logits
        scores, best = logits.softmax(-1).max(-1)
        rows = zip(
            batch.context, batch["text"].tolist(), best.tolist(), scores.tolist(), strict=True
        )
        return {"entities": [json.dumps(self.entities(note["text"], *row)) for note, *row in rows]}

    def entities(self, note, ids, best, scores):
        """Neighbouring tokens with one tag are one entity, unless a label says that one begins."""
        groups, last_tag = [], None
        tokens = zip(note["offsets"].tolist(), ids, best, scores, strict=False)
        for (start, end), token_id, number, score in tokens:
            if start < 0:  # A special token.
                continue
            label = self.net.config.id2label[number]
            tag = label[2:] if label[:2] in ("B-", "I-") else label
            if tag != last_tag or label.startswith("B-"):
                groups.append([])
            word = self.tokenizer.convert_ids_to_tokens(token_id)
            if token_id == self.tokenizer.unk_token_id:
                word = note["text"][start:end]
            groups[-1].append((label, score, word, start, end))
            last_tag = tag
        found = [self.entity(*zip(*group, strict=True)) for group in groups]
        return [each for each in found if each["entity_group"] != "O"]

    def entity(self, labels, scores, words, starts, ends):
        return {
            "entity_group": labels[0].split("-", 1)[-1],
            "score": statistics.fmean(scores),
            "word": self.tokenizer.convert_tokens_to_string(list(words)),
            "start": starts[0],
            "end": ends[-1],
        }
