import numpy as np

import tritonbatch as tb

MEAN, SPREAD = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))


class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy")
    inputs = {"INPUT_0": tb.Input(decode=tb.decode.image(size=(224, 224)))}

    def predict(self, batch):
        return {"OUTPUT_0": (batch["INPUT_0"] / 255 - MEAN) / SPREAD}
