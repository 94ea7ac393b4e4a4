import numpy as np
from transformers import WhisperForConditionalGeneration, WhisperProcessor

import tritonbatch as tb

NAME = "openai/whisper-tiny"
RATE = 16000
WINDOW, FRAME = 30 * RATE, RATE // 5  # Whisper hears 30 seconds at a time.
SILENCE = 3e-4  # No sample of a window that is left out is louder than this, which is -70 dB.


class TritonPythonModel(tb.Generator):
    def load(self):
        net = WhisperForConditionalGeneration.from_pretrained(NAME, dtype="float32")
        self.net = net.to(self.device)
        self.tokenizer = WhisperProcessor.from_pretrained(NAME)

    def fan_out(self, row):
        heard = [each for each in windows(row["audio"]) if np.abs(each).max(initial=0) > SILENCE]
        # With these, Whisper drops a window that it takes for silence, and breaks out of loops.
        limits = {"no_speech_threshold": 0.6, "compression_ratio_threshold": 2.4}
        return {"audio": heard} | {name: [limit] * len(heard) for name, limit in limits.items()}

    def fan_in(self, results):
        texts = results["text_output"].ravel()
        return {"text": ["".join(texts[part]).strip() for part in results.rows]}


def windows(sound):
    """Ends each window in the quietest moment of its last ten seconds, and so between words."""
    while len(sound) > WINDOW:
        frames = sound[WINDOW - 10 * RATE : WINDOW].reshape(-1, FRAME)
        end = WINDOW - FRAME * int(np.square(frames).sum(1)[::-1].argmin()) - FRAME // 2
        yield sound[:end]
        sound = sound[end:]
    yield sound
