"""An image file, sent as its bytes, becomes the input of an ImageNet classifier."""

import io

import numpy as np
from per_request import PerRequest
from PIL import Image


class TritonPythonModel(PerRequest):
    def answer(self, INPUT_0):
        image = Image.open(io.BytesIO(INPUT_0.tobytes())).convert("RGB")
        pixels = np.asarray(image.resize((224, 224), Image.Resampling.BILINEAR)) / 255
        scaled = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        return {"OUTPUT_0": scaled.transpose(2, 0, 1)[None].astype(np.float32)}
