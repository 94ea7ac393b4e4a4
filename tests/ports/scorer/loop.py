"""Frames that the client has padded become words, of which the config promises only one."""

import numpy as np
from per_request import PerRequest


class TritonPythonModel(PerRequest):
    def answer(self, encoder_out, encoder_out_lens):
        tokens = encoder_out[0, : encoder_out_lens[0]].argmax(1)
        return {"OUTPUT0": np.array([[f"word{each}" for each in tokens if each]], object)}
