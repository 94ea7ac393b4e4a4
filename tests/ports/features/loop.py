"""Each chunk of sound gives a window of frames, which begins with the last two frames before it."""

import numpy as np
from per_request import PerRequest


class TritonPythonModel(PerRequest):
    def initialize(self, args):
        self.earlier = {}

    def answer(self, wav, wav_lens, START, READY, END, CORRID):
        if START.item():
            self.earlier[CORRID.item()] = np.zeros((2, 2), np.float32)
        chunk = np.zeros(32, np.float32)
        chunk[: wav_lens.item()] = wav[0, : wav_lens.item()]
        frames = chunk.reshape(4, 8)
        new = np.stack([frames.mean(1), frames.max(1)], 1)
        window = np.concatenate([self.earlier.pop(CORRID.item()), new])
        if not END.item():
            self.earlier[CORRID.item()] = window[-2:]
        return {"speech": window[None], "speech_lengths": np.array([[6]], np.int32)}
