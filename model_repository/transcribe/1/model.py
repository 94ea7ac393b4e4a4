import json

import numpy as np
from transformers import AutoModelForSpeechSeq2Seq, AutoProcessor

import tritonbatch as tb

NAME = "openai/whisper-tiny"
REVISION = "main"
RATE = 16000
WINDOW, FRAME = 30 * RATE, RATE // 5  # Whisper hears 30 seconds at a time.


class TritonPythonModel(tb.Generator):
    def load(self):
        net = AutoModelForSpeechSeq2Seq.from_pretrained(NAME, revision=REVISION, dtype="float32")
        self.net = net.to(self.device)
        self.tokenizer = AutoProcessor.from_pretrained(NAME, revision=REVISION)

    def fan_out(self, row):
        heard = list(windows(row["audio"]))
        # With these, Whisper drops a window that it takes for silence, and breaks out of loops.
        limits = {"no_speech_threshold": 0.6, "compression_ratio_threshold": 2.4}
        return {"audio": heard} | {name: [limit] * len(heard) for name, limit in limits.items()}

    def fan_in(self, results):
        names = ("text_output", "segments", "spoken_language", "duration")
        rows = [joined(*(results[name].ravel()[part] for name in names)) for part in results.rows]
        return {name: [row[name] for row in rows] for name in rows[0]}


def windows(sound):
    """Ends each window in the quietest moment of its last ten seconds, and so between words."""
    while len(sound) > WINDOW:
        frames = sound[WINDOW - 10 * RATE : WINDOW].reshape(-1, FRAME)
        end = WINDOW - FRAME * int(np.square(frames).sum(1)[::-1].argmin()) - FRAME // 2
        yield sound[:end]
        sound = sound[end:]
    yield sound


def joined(texts, segments, languages, durations):
    """Makes one transcript of a recording's windows, with times from the recording's start."""
    starts = np.cumsum([0, *durations], dtype=float).tolist()
    shifted = [
        each | {edge: round(start + each[edge], 3) for edge in ("start", "end")}
        for start, listed in zip(starts, segments, strict=False)
        for each in json.loads(listed)
    ]
    spoken = (language for language, text in zip(languages, texts, strict=True) if text)
    return {
        "text": "".join(texts).strip(),
        "segments": json.dumps(shifted),
        "spoken_language": next(spoken, ""),
        "duration": starts[-1],
    }
