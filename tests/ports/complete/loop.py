"""A prompt comes back with its continuation. Each request brings its own settings as tensors."""

import numpy as np
from per_request import PerRequest


class TritonPythonModel(PerRequest):
    def answer(self, input_ids, input_lengths, request_output_len, runtime_top_k=(1,)):
        ids = input_ids[0, : input_lengths[0]].tolist()
        for _ in range(request_output_len[0, 0]):
            ids.append((sum(ids) + runtime_top_k[0]) % 97)
        return {
            "output_ids": np.array([[ids]], np.int32),
            "sequence_length": np.array([[len(ids)]], np.int32),
        }
