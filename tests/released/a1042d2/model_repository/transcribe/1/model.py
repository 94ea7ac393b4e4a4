from transformers import WhisperForConditionalGeneration, WhisperProcessor

import tritonbatch as tb

NAME = "openai/whisper-tiny"
RATE = 16000
WINDOW = 30 * RATE  # Whisper hears 30 seconds at a time.


class TritonPythonModel(tb.Model):
    inputs = {"audio": tb.Input(decode=tb.decode.audio(rate=RATE))}

    def load(self):
        self.net = WhisperForConditionalGeneration.from_pretrained(NAME).to(self.device).eval()
        self.processor = WhisperProcessor.from_pretrained(NAME)

    def fan_out(self, row):
        return {
            "audio": [row["audio"][at : at + WINDOW] for at in range(0, len(row["audio"]), WINDOW)]
        }

    def preprocess(self, rows):
        return {"features": self.processor(rows["audio"], sampling_rate=RATE).input_features}

    def predict(self, batch):
        tokens = self.net.generate(batch["features"], language="en", task="transcribe")
        return {"text": self.processor.batch_decode(tokens, skip_special_tokens=True)}

    def fan_in(self, results):
        return {"text": ["".join(results["text"][part]).strip() for part in results.rows]}
