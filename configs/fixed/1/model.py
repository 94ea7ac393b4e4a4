import torch

import tritonbatch as tb


class TritonPythonModel(tb.Model):
    def load(self):
        torch.manual_seed(0)
        net = torch.nn.Linear(16, 4)  # your model goes here
        self.net = tb.optimized(net.to(self.device).eval())

    def predict(self, batch):
        return {"scores": self.net(batch["features"])}
