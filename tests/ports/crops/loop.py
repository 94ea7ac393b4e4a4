"""One image becomes a grey crop for each detection, with no axis for the request's own row."""

import numpy as np
from per_request import PerRequest


class TritonPythonModel(PerRequest):
    def answer(self, scores, geometry, image):
        crops = []
        for y, x in np.argwhere(scores[0, ..., 0] > 0.8):
            gain = geometry[0, y, x, 4]
            crops.append(image[0, 4 * y : 4 * y + 4, 4 * x : 4 * x + 4].mean(-1) * gain)
        return {"crops": np.array(crops, np.float32).reshape(-1, 1, 4, 4)}
