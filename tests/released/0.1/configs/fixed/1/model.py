import torch

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    def load(self):
        torch.manual_seed(0)
        self.net = torch.nn.Linear(16, 4).to(self.device).eval()  # your model goes here

    def predict(self, batch):
        return {"scores": self.net(batch["features"])}
