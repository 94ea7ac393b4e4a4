import numpy as np

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy", allowed_lengths=(32,))
    inputs = {"wav": tb.Input(trim="wav_lens")}
    state = {"earlier": tb.State(dims=(2, 2), dtype="FP32")}

    def predict(self, batch):
        frames = batch["wav"].reshape(-1, 4, 8)
        window = np.hstack([batch["earlier"], np.stack([frames.mean(2), frames.max(2)], 2)])
        return {"speech": window, "speech_lengths": [6] * len(window), "earlier": window[:, -2:]}
