"""A detector's candidates become its confident boxes. No reply has the dims of the config."""

import numpy as np
from per_request import PerRequest


class TritonPythonModel(PerRequest):
    def answer(self, INPUT_0):
        kept = [each for each in INPUT_0[0].T if each[4:].max() > 0.9]
        kept = np.array(kept, np.float32).reshape(-1, INPUT_0.shape[1])
        return {
            "num_detections": np.array(len(kept), np.int32),
            "detection_boxes": kept[:, :4],
            "detection_scores": kept[:, 4:].max(1),
            "detection_classes": kept[:, 4:].argmax(1).astype(np.int32),
        }
