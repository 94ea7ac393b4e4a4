import numpy as np

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    options = tb.Options(arrays="numpy")
    outputs = {"crops": tb.Output(counts="found", flat=True, dims=(-1, 1, 4, 4))}

    def predict(self, batch):
        found = batch["scores"][..., 0] > 0.8
        rows, height, width = found.shape
        cells = batch["image"].mean(-1).reshape(rows, height, 4, width, 4).swapaxes(2, 3)
        crops = cells[found] * batch["geometry"][found][:, 4, None, None]
        return {"crops": crops[:, np.newaxis], "found": found.sum((1, 2))}
